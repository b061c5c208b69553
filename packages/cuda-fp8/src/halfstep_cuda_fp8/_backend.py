"""The cuda-fp8 backend."""

import functools
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import metadata
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

import halfstep
from halfstep import BackendNotFoundError, BackendUnavailableError, HalfstepError
from halfstep.backends import Reducer
from halfstep_cuda import CudaBackend
from halfstep_cuda_fp8 import _layers, _shards
from halfstep_cuda_fp8._engine_choice import load_engine
from halfstep_cuda_fp8._engines import TORCHAO, TRANSFORMER_ENGINE
from halfstep_cuda_fp8._models import PlacedModels
from halfstep_cuda_fp8._policy import Policy, Report, Selector, summarize

logger = logging.getLogger("halfstep")
T = TypeVar("T")

_EMULATE = "emulate=True tries fp8's numerics on any device."


class CudaFp8Backend(CudaBackend):
    """Runs the matmuls of large Linear layers in fp8, and the rest of the model in bf16.

    `engine` is "auto", "transformer-engine" or "torchao". `recipe` is "current", "delayed",
    "block", "mxfp8" or "nvfp4" on the first, and "tensorwise" or "rowwise" on the second. `emulate`
    computes fp8's numerics without its instructions, on the CPU if there is no GPU. `fallback`
    trains in 16 bits on a card that cannot run the recipe. `gather_fp8` lets a sharded model's
    weights travel in fp8. The options from `min_features` on choose the layers, and those from
    `fp8_format` on go to Transformer Engine.
    """

    name = "cuda-fp8"
    precisions = ("fp8",)
    priority = -1
    toy_options: ClassVar[Mapping[str, Any]] = {"min_features": 16}

    def __init__(
        self,
        precision: object = None,
        *,
        engine: str = "auto",
        recipe: str | None = None,
        emulate: bool = False,
        fallback: bool = False,
        gather_fp8: bool = True,
        min_features: int | None = None,
        keep_first_last: bool = True,
        include: Selector | None = None,
        exclude: Selector | None = None,
        convert_linear: bool = True,
        convert_layernorm: bool = True,
        require_conversion: bool = True,
        fp8_format: str | None = None,
        margin: int | None = None,
        amax_history_len: int | None = None,
        amax_compute_algo: str | Callable[..., Any] | None = None,
        reduce_amax: bool | None = None,
        amax_reduction_group: Any = None,
        **options: Any,
    ) -> None:
        switches = {
            "keep_first_last": keep_first_last,
            "convert_linear": convert_linear,
            "convert_layernorm": convert_layernorm,
        }
        _check_switches(
            emulate=emulate,
            fallback=fallback,
            gather_fp8=gather_fp8,
            require_conversion=require_conversion,
            **switches,
        )
        self._emulate, self._fallback, self._gather_fp8 = emulate, fallback, gather_fp8
        self._require_conversion = require_conversion
        self._policy = Policy(
            min_features=min_features, include=include, exclude=exclude, **switches
        )
        self._engine = load_engine(
            engine,
            recipe,
            emulate,
            fp8_format=fp8_format,
            margin=margin,
            amax_history_len=amax_history_len,
            amax_compute_algo=amax_compute_algo,
            reduce_amax=reduce_amax,
            amax_reduction_group=amax_reduction_group,
        )
        self.engine, self.recipe = self._engine.name, self._engine.recipe
        self._models = PlacedModels()
        self._fell_back: str | None = None
        self._judged_speed = False
        self._tensor_ranks = 1
        self._cpu_backend: halfstep.Backend | None = None
        super().__init__(precision, **options)
        if emulate and self.device.type == "cpu":
            # It knows how to make bf16 fast on this CPU.
            with suppress(BackendNotFoundError, BackendUnavailableError):
                self._cpu_backend = halfstep.get_backend("cpu-bf16", precision="bf16")

    @classmethod
    def unavailable(cls) -> str | None:
        if reason := cls.unavailable_with({}):
            return reason
        if all(
            torch.cuda.get_device_capability(i) < (8, 9) for i in range(torch.cuda.device_count())
        ):
            return f"fp8 needs compute capability 8.9 or higher, unlike {_card(0)}. {_EMULATE}"
        return None

    @classmethod
    def unavailable_with(cls, options: Mapping[str, Any]) -> str | None:
        """Like `unavailable`, for these options. The constructor judges the card and the recipe."""
        reason = None if options.get("emulate") else super().unavailable()
        return reason and f"{reason} {_EMULATE}"

    @classmethod
    def describe(cls) -> dict[str, str]:
        facts = super().describe()
        for library in TORCHAO, TRANSFORMER_ENGINE:
            try:
                facts[library] = metadata.version(library)
            except metadata.PackageNotFoundError:
                facts[library] = "not installed"
        return facts

    def select_device(self) -> torch.device:
        wanted = self._requested_device
        if self._emulate and (
            not torch.cuda.is_available() if wanted is None else str(wanted) == "cpu"
        ):
            self.device_type, self.process_group = "cpu", "gloo"
            return torch.device("cpu")
        device = super().select_device()
        if need := self._engine.unmet_need(device):
            problem = f"{_card(device)} cannot run the {self.recipe} recipe. {need.rstrip('.')}."
            if not self._fallback:
                raise BackendUnavailableError(
                    f"{problem} fallback=True trains in 16 bits instead, and {_EMULATE}"
                )
            self.precision = (
                "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
            )
            self._fell_back = f"{problem} Training falls back to {self.precision}."
            warnings.warn(self._fell_back, stacklevel=2)
        return device

    def caveat(self) -> str | None:
        if self._emulate:
            return (
                "fp8 is emulated: its rounding is real, but it is slower than bf16. For speed, "
                "leave emulate out on a GPU with fp8, and pass compile=True."
            )
        return self._fell_back

    def autocast(self) -> AbstractContextManager[Any]:
        outer = self._cpu_backend.autocast() if self._cpu_backend else super().autocast()
        if self._fell_back:
            return outer
        inner = _without_fused_attention() if self._emulate else self._engine.autocast()
        return _nested(outer, inner)

    def during_backward(self) -> AbstractContextManager[Any]:
        if not self._judged_speed:  # Only now is it known whether the forward was compiled.
            self._judged_speed = True
            if self.collectives.rank == 0 and not self._emulate and (why := self._why_slow()):
                logger.warning("fp8 is expected to be slower than bf16 here. %s", why)
        outer = getattr(self._cpu_backend, "during_backward", nullcontext)()
        return _nested(outer, self._engine.during_backward())

    def place(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> nn.Module:
        self._convert(module, keep_fp32)
        return super().place(module, keep_fp32)

    def convert(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> None:
        self._convert(module, keep_fp32)

    def _convert(self, module: nn.Module, keep_fp32: Collection[str]) -> None:
        """Apart from `convert`, which a subclass loses if it overrides `place` alone."""
        report = self._policy.decide(module, self._engine, keep_fp32, self._tensor_ranks)
        if self._fell_back:
            report = Report(dict.fromkeys(report.layers, f"fell back to {self.precision}"))
        elif self._require_conversion:
            self._check_something_converts(module, report)
        for name, reason in report.layers.items():
            if reason is None:
                _layers.convert(module.get_submodule(name), self._engine)
            else:
                _layers.restore(module.get_submodule(name))
        self._models.record(module, report, keep_fp32)
        logger.info("Converted %d of %d layers.", len(report.converted), len(report.layers))

    def distribute(
        self, module: nn.Module, shard: Any = False, keep_fp32: Collection[str] = ()
    ) -> Reducer:
        cuts = shard.get("tensor", 1) if isinstance(shard, Mapping) and not self._fell_back else 1
        try:
            if cuts > 1 and self.engine != TORCHAO:
                raise ValueError(
                    "Transformer Engine's layers cannot take torch's tensor parallelism. Pass "
                    "engine='torchao', or leave 'tensor' out of shard."
                )
            if cuts != self._tensor_ranks:  # `convert` came first, and could not know.
                self._tensor_ranks = cuts
                self._convert(module, keep_fp32)
        except (ValueError, HalfstepError):
            self.restore(module)
            raise
        reducer = super().distribute(module, shard, keep_fp32)
        self._models.note_reducer(module, reducer)
        return reducer

    def after_sharding(self, module: nn.Module, shards: int) -> None:
        _shards.gather_plainly(module)
        uses = Counter(p for layer in module.modules() for p in layer.parameters(recurse=False))
        for layer in module.modules():
            weight = layer._parameters.get("weight")
            if (
                isinstance(layer, _layers.Converted)
                and weight is not None
                and _shards.is_sharded(weight)
            ):
                layer._engine.note_sharding(layer._kernel)
                # A tied weight has another reader, such as an embedding, that needs it whole.
                if self._gather_fp8 and shards > 1 and uses[weight] == 1:
                    layer._engine.gather_in_fp8(weight)

    def report(self, model: nn.Module) -> Report:
        """Which layers of a placed or prepared model were converted, and why the rest were kept."""
        return self._models.report(model)

    def restore(self, model: nn.Module) -> nn.Module:
        """Turn the model's converted layers back into plain ones, in place, and return it."""
        placed = self._models.find(model)
        layers = dict((model if placed is None else placed).named_modules())
        for name, layer in layers.items():
            if isinstance(layer, _layers.Converted) and _layers.plain_type(layer) is type(layer):
                raise HalfstepError(
                    f"The layer {name!r} has since become a {type(layer).__name__}, so it cannot "
                    "be restored. Load the model's state dict into a plain model instead."
                )
        wrap_anew = None
        if any(map(_shards.has_own_gather, model.parameters())):
            wrap_anew = self._models.rewrapper(model)
        for layer in layers.values():
            _layers.restore(layer)
        if wrap_anew:
            wrap_anew()
        return model

    def compile(self, module: nn.Module, **options: Any) -> Callable[..., Any]:
        if self._engine.has_scales and not self._fell_back:
            raise ValueError("Delayed scaling cannot be compiled. Pass recipe='current'.")
        if not self._fell_back:
            options = self._engine.compile_options(options)
        if self._cpu_backend:
            return self._cpu_backend.compile(module, **options)
        return super().compile(module, **options)

    def checkpoint(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if self._engine.has_scales and not self._fell_back:
            return self._engine.checkpoint(functools.partial(function, **kwargs), *args)
        return super().checkpoint(function, *args, **kwargs)

    def graph_recorder(self) -> Any:
        if self.device.type != "cuda" or (self.engine != TORCHAO and not self._fell_back):
            raise ValueError(
                "In fp8, graphs=True needs a GPU and engine='torchao', since Transformer Engine "
                "keeps state on the host. Choose that engine, or leave graphs out."
            )
        return super().graph_recorder()

    def state_dict(self) -> dict[str, Any]:
        scales = self._models.scales()
        return super().state_dict() | ({"fp8_scales": scales} if scales else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.device.type == "cuda":
            super().load_state_dict(state)
        elif "rng" in state:
            logger.warning("The saved GPU generator has no use on the CPU.")
        self._models.load_scales(state.get("fp8_scales", {}))

    def _why_slow(self) -> str | None:
        reasons = []
        if self._models.all_too_small():
            other = ", or try recipe='tensorwise'" if self.recipe == "rowwise" else ""
            reasons += [
                "No converted Linear is large enough for its matmuls to repay the casts, by "
                f"torchao's measurements on an H100: use the cuda backend{other}."
            ]
        if self._engine.lacks_compiler:
            reasons += [
                "Uncompiled, each of torchao's casts is several kernels: pass compile=True."
            ]
        return " ".join([*reasons, "`halfstep bench` times both."]) if reasons else None

    def _check_something_converts(self, model: nn.Module, report: Report) -> None:
        # A LayerNorm is fused but stays in 16 bits, so it counts only if no more was asked for.
        wanted = nn.Linear if self._policy.convert_linear else nn.LayerNorm
        if not any(isinstance(model.get_submodule(name), wanted) for name in report.converted):
            raise HalfstepError(
                f"No layer of this {type(model).__name__} converts to fp8 "
                f"({summarize(report) or 'it has no Linear'}). Change those options, use the cuda "
                "backend, or pass require_conversion=False to let such a model run in bf16."
            )


def _check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")


def _card(device: torch.device | int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"


@contextmanager
def _nested(
    outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]
) -> Iterator[None]:
    with outer, inner:
        yield


@contextmanager
def _without_fused_attention() -> Iterator[None]:
    """In evaluation, nn.TransformerEncoderLayer bypasses its Linears unless CUDA autocast is on."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
