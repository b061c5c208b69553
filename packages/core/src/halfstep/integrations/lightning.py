"""A precision plug-in for Lightning's Trainer and Fabric. `docs/guides/trainers.md` is its guide.

Lightning keeps the original model and optimizers, and its strategy reduces the gradients.
"""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from halfstep._loop import clips
from halfstep._loop.scheduler import PreparedScheduler
from halfstep._precision import parse_precision
from halfstep._protocols import Backend, Scaler, optional
from halfstep._runtime.keep_fp32 import HALF_DTYPES, widen
from halfstep._runtime.model import unwrap
from halfstep._runtime.runtime import Runtime
from halfstep._runtime.weights import parse_weights
from halfstep._shards import is_sharded
from halfstep._step.window import Window
from halfstep._tree import map_tensors
from halfstep.backends._registry import option_names, resolve
from halfstep.integrations._driver import OWN_LOOP, Driver
from halfstep.integrations._lightning_averages import keep_averages_wide, load_averages

__all__ = ["HalfstepPrecision"]

_BACKWARD_OPTIONS = ("gradient", "retain_graph", "create_graph", "inputs")
_CLIPPING_HOOKS = ("configure_gradient_clipping", "clip_gradients")
_LIGHTNINGS_OWN = {
    "accumulate": "Pass Trainer(accumulate_grad_batches=...), or step less often in your loop.",
    "compile": "Pass compile='blocks', or hand Lightning a model from torch.compile.",
    "graphs": f"Lightning calls the model itself, so nothing could be replayed: {OWN_LOOP}.",
    "shard": f"Use transformers' Trainer, or {OWN_LOOP}.",
    "ddp": "Pass those options to DDPStrategy.",
}


def _installed(*names: str) -> list[Any]:
    present = (name for name in names if importlib.util.find_spec(name.partition(".")[0]))
    return [importlib.import_module(name) for name in present]


# Lightning ships under three names, and each accepts only subclasses of its own Precision.
_TRAINERS = _installed("lightning.pytorch", "pytorch_lightning")
_PACKAGES = _TRAINERS + _installed("lightning_fabric")
if not _PACKAGES:
    raise ModuleNotFoundError("HalfstepPrecision needs Lightning: pip install lightning.")
_PRECISIONS = [importlib.import_module(f"{each.__name__}.plugins").Precision for each in _PACKAGES]


class HalfstepPrecision(*_PRECISIONS):  # type: ignore[misc]
    """It takes the arguments of `halfstep.Runtime`."""

    def __init__(self, backend: str | Backend | None = None, **arguments: Any) -> None:
        for name, fix in _LIGHTNINGS_OWN.items():
            value = arguments.get(name)
            by_block = value == "blocks" or (isinstance(value, Mapping) and value.get("blocks"))
            if value not in (None, False, "manual") and not by_block:
                raise ValueError(f"{name}= is Lightning's affair, so leave it out here. {fix}")
        self._arguments = {"backend": backend, **arguments}
        self.precision = _lightnings_name(self._arguments)
        self._made: Driver | None = None
        self._module: Any = None
        """The Trainer's LightningModule, or None under Fabric."""
        self._unchecked: list[nn.Module] = []
        self._widened: list[str] = []
        """The parameters that had 16 bits until `convert_module`."""
        self.step_was_skipped = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank, or a copy of a model, gets a Runtime of its own."""
        return vars(self) | {"_made": None}

    @property
    def _driver(self) -> Driver:
        """Made late, since Lightning starts the ranks and joins them after it has its plug-ins."""
        self._made = self._made or Driver(
            _on_lightnings_device(self._arguments, self._module), reduces=False
        )
        return self._made

    @property
    def runtime(self) -> Runtime:
        return self._driver.runtime

    @property
    def scaler(self) -> Scaler | None:
        return self.runtime.scaler if self.runtime.scaler.is_enabled() else None

    # Setting up

    def convert_module(self, module: nn.Module) -> nn.Module:
        trainer: Any = getattr(module, "_trainer", None)
        in_trainer = trainer is not None and trainer.precision_plugin is self
        trains = not in_trainer or trainer.state.fn == "fit"
        self._module = module if in_trainer else None
        if in_trainer and trains:
            _check_trainer(trainer, module, self._driver)
            keep_averages_wide(trainer, _package_of(module).Callback)
        narrow = {name for name, p in module.named_parameters() if p.dtype in HALF_DTYPES}
        # Where no DDP needs the dtypes first, the optimizers can say what trains in bf16.
        waits = in_trainer and trainer.world_size == 1 and self.precision == "bf16-true"
        module = unwrap(self._driver.prepare_model(module, trains and not waits))
        wide = (name for name, p in module.named_parameters() if p.dtype not in HALF_DTYPES)
        self._widened = [name for name in wide if name in narrow]
        self._unchecked.append(module)
        return module

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        self._driver.release_all_but(self._module, *optimizers)
        for optimizer in optimizers:
            self._driver.prepare_optimizer(optimizer)
        for config in lr_schedulers:
            # A plateau is about a metric, and loops tell these schedulers apart by their type.
            if not isinstance(config.scheduler, (ReduceLROnPlateau, _HeldScheduler)):
                window = self._driver.window(config.scheduler.optimizer)
                config.scheduler = _HeldScheduler(config.scheduler, window)
        return model, optimizers, lr_schedulers

    # The step

    def forward_context(self) -> AbstractContextManager[Any]:
        while self._unchecked:  # only now has Lightning moved and wrapped it
            _check_placement(self._unchecked[-1], self._driver)
            self._unchecked.pop()
        return self._driver.forward()

    def convert_output(self, data: Any) -> Any:
        return map_tensors(widen, data) if self._arguments.get("upcast_outputs", True) else data

    def pre_backward(self, tensor: Tensor, module: Any) -> Any:
        return tensor if self._module is None else super().pre_backward(tensor, module)

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        args = args if self._module is None else args[1:]  # a Trainer passes the optimizer first
        options = dict(zip(_BACKWARD_OPTIONS, args, strict=False))
        self._driver.backward(tensor, False, options | kwargs)

    def post_backward(self, tensor: Tensor, module: Any) -> Any:
        return tensor if self._module is None else super().post_backward(tensor, module)

    def optimizer_step(
        self,
        optimizer: Any,
        model: Any = None,
        closure: Callable[[], Any] | None = None,
        **keywords: Any,
    ) -> Any:
        if not isinstance(optimizer, Optimizer):  # as DeepSpeed's engine, under Fabric
            raise _cannot_combine(type(optimizer).__name__)
        driver = self._driver
        window = driver.window(optimizer)

        def evaluate() -> Any:
            loss = None if closure is None else closure()
            if model is not None:
                driver.unscale(window)
                self._after_closure(model, optimizer)
            return loss

        try:
            if closure is not None and _needs_closure(optimizer):
                return driver.step_with_closure(window, evaluate, **keywords)
            loss = evaluate()
            driver.step(window, **keywords)
            return loss
        finally:
            driver.clip_in_update(driver.max_grad_norm)
            self.step_was_skipped = window.last_step.status == "skipped"

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._driver.unscale(self._driver.window(optimizer))

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._driver.clip(clips.by_norm(self.main_params(optimizer), clip_val, 2.0))

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._driver.clip(clips.by_value(self.main_params(optimizer), clip_val))

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """The last thing before the update, which can take the Trainer's own clip along."""
        hooked = any(_overrides(model, hook) for hook in _CLIPPING_HOOKS)
        if (limit := _norm_limit(model.trainer)) and not hooked:
            self._driver.clip_in_update(limit)
        else:  # Each package's own method would pass over the other's LightningModule.
            _package_of(model).plugins.Precision._clip_gradients(self, model, *args, **kwargs)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._driver.load_state_dict(state_dict)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """The Trainer loaded these weights while they had 16 bits, which rounded them."""
        load_averages(self._module.trainer, checkpoint)
        saved = checkpoint.get("current_model_state", checkpoint["state_dict"])
        for name in saved.keys() & self._widened:
            self._module.get_parameter(name).data.copy_(saved[name])


class _HeldScheduler(PreparedScheduler):
    """It leaves a tick out if every update since the last tick was skipped."""

    _window: Window
    _updates: int

    def __init__(self, scheduler: Any, window: Window) -> None:
        super().__init__(scheduler)
        vars(self).update(_window=window, _updates=window.updates)

    def step(self, *args: Any, **kwargs: Any) -> None:
        window = self._window
        if window.last_step.status != "skipped" or window.updates != self._updates:
            self.scheduler.step(*args, **kwargs)
        vars(self)["_updates"] = window.updates

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        vars(self)["_updates"] = self._window.updates  # which the Trainer has just loaded


def _lightnings_name(arguments: Mapping[str, Any]) -> str:
    """The nearest of Lightning's names for a precision, found without making the backend."""
    backend, precision = arguments["backend"], arguments.get("precision")
    if isinstance(backend, Backend):
        precision = backend.precision
    else:
        served = optional(resolve(backend, precision)[1], "precisions")
        precision = parse_precision(precision or (*served, "bf16")[0])
    if parse_weights(arguments.get("weights", "fp32")) == "bf16":
        return "bf16-true"
    return {"fp32": "32-true", "fp16": "16-mixed"}.get(precision, "bf16-mixed")


def _on_lightnings_device(arguments: dict[str, Any], module: Any) -> dict[str, Any]:
    """With devices=[2, 3], a rank's number on its host is not its device's."""
    if isinstance(arguments["backend"], Backend) or "device" in arguments:
        return arguments
    kind = resolve(arguments["backend"], arguments.get("precision"))[1]
    if "device" not in option_names(kind):
        return arguments
    if module is not None:
        device = module.trainer.strategy.root_device
        return arguments | ({"device": device} if device.type == kind.device_type else {})
    devices = getattr(torch, kind.device_type, None)  # Fabric has made its own the current one.
    return arguments | (
        {"device": devices.current_device()} if devices and devices.is_available() else {}
    )


def _package_of(module: Any) -> Any:
    return next(each for each in _TRAINERS if isinstance(module, each.LightningModule))


def _overrides(module: Any, hook: str) -> bool:
    return getattr(type(module), hook) is not getattr(_package_of(module).LightningModule, hook)


def _norm_limit(trainer: Any) -> float | None:
    by_norm = (trainer.gradient_clip_algorithm or "norm") == "norm"
    return trainer.gradient_clip_val if by_norm and (trainer.gradient_clip_val or 0) > 0 else None


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _cannot_combine(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot go with HalfstepPrecision, which updates whole parameters by itself. Use "
        f"one device or strategy='ddp', or {OWN_LOOP}, whose shard=True splits a model."
    )


def _check_trainer(trainer: Any, module: Any, driver: Driver) -> None:
    strategies = _package_of(module).strategies
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        raise _cannot_combine("DeepSpeed")
    if trainer.world_size != (started := driver.runtime.world_size):
        raise ValueError(
            f"{started} ranks were started, and Lightning trains on {trainer.world_size}. Pass "
            "strategy='ddp', with devices= and num_nodes= to match."
        )
    if _overrides(module, "backward"):
        raise ValueError(
            "halfstep runs the backward, so this LightningModule's own would not be called. Use "
            "on_before_backward or on_after_backward, or pass options to self.manual_backward."
        )
    if len({driver.max_grad_norm, _norm_limit(trainer)} - {None}) > 1:
        raise ValueError(
            f"HalfstepPrecision has max_grad_norm={driver.max_grad_norm}, and the Trainer has "
            f"gradient_clip_val={trainer.gradient_clip_val}. Set it in the Trainer alone."
        )


def _check_placement(module: nn.Module, driver: Driver) -> None:
    runtime = driver.runtime
    for parameter in module.parameters():
        if is_sharded(parameter):
            raise _cannot_combine("A model that Lightning shards")
        if not driver.has_device(parameter.device):
            raise ValueError(
                f"Lightning put the model on {parameter.device}, and the {runtime.backend.name} "
                f"backend runs on {runtime.device}. Choose the backend of that device, or change "
                "Lightning's accelerator= and devices=."
            )
