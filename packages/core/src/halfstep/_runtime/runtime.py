"""The Runtime: what a training loop calls. Each method hands over to the folder that does it."""

import builtins
import logging
import math
import numbers
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._arguments import flag, local_path, plain, whole
from halfstep._data.metrics import gather_for_metrics
from halfstep._job import Job
from halfstep._loop import clips
from halfstep._loop.adapter import Accumulate, LoopAdapter
from halfstep._loop.in_backward import backward_and_update, updates_in_backward
from halfstep._precision import parse_precision
from halfstep._protocols import Backend, ReduceOp, Scaler, optional
from halfstep._ranks import operations
from halfstep._ranks.gather import Gather
from halfstep._ranks.layout import Layout
from halfstep._runtime.model import unwrap
from halfstep._runtime.optimizer import PreparedOptimizer
from halfstep._runtime.prepare import ModelOptions, Preparer
from halfstep._runtime.scaler import CurrentScaler
from halfstep._runtime.weights import check_precision, parse_weights, refuse_narrow_average
from halfstep._speed.options import parse_speed
from halfstep._step.average import Average
from halfstep._text import suggest
from halfstep._tree import tensors_in
from halfstep.backends._registry import get_backend, option_names, resolve
from halfstep.backends._shard_options import parse_shard

if TYPE_CHECKING:
    from halfstep._checkpoint.checkpointer import Checkpointer
    from halfstep._runtime.overloads import Prepare

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)
Tensors = TypeVar("Tensors", bound=Tensor | Sequence[Tensor] | Mapping[Any, Tensor])


def _with_overloads(prepare: Callable[..., Any]) -> "Prepare":
    """Type checkers see one signature for each usual order of objects."""
    return cast("Prepare", prepare)


class Runtime:
    """Runs a plain PyTorch loop on a backend. `docs/api.md` describes the arguments."""

    def __init__(
        self,
        backend: str | Backend | None = None,
        *,
        precision: object = None,
        weights: object = "fp32",
        accumulate: Accumulate = 1,
        max_grad_norm: float | None = None,
        scaler: Mapping[str, float] | None = None,
        skip_nonfinite: bool | None = None,
        keep_fp32: str | Iterable[str] = (),
        compile: bool | Literal["blocks"] | Mapping[str, Any] = False,
        shard: bool | Mapping[str, Any] = False,
        upcast_outputs: bool = True,
        recompute: Any = False,
        fuse_loss: bool = False,
        channels_last: bool = False,
        graphs: bool | int = False,
        **backend_options: Any,
    ) -> None:
        accumulate, kept_as = _parse_accumulate(accumulate), parse_weights(weights)
        if max_grad_norm is not None:
            _require("max_grad_norm", max_grad_norm, numbers.Real, "a positive number or None")
        if not isinstance(scaler, (Mapping, type(None))):
            raise TypeError(
                f"scaler must be a mapping such as {{'init_scale': 1024}}, not {scaler!r}."
            )
        guard = skip_nonfinite is None or flag("skip_nonfinite", skip_nonfinite)
        sharding = parse_shard(shard := plain("shard", shard))
        speed = parse_speed(
            plain("compile", compile),
            plain("recompute", recompute),
            fuse_loss,
            channels_last,
            graphs,
        )
        upcast_outputs = flag("upcast_outputs", upcast_outputs)

        self._backend = _backend_from(backend, precision, backend_options, bool(shard))
        optional(self._backend, "check_shard")(shard)
        check_precision(kept_as, self._backend.precision)
        self._scaler = self._backend.make_scaler(**plain("scaler", scaler or {}))
        scaling = self._scaler.is_enabled()
        if scaling and not guard:
            raise ValueError("fp16 finds its loss scale by skipping. Leave skip_nonfinite unset.")
        limit = None if max_grad_norm is None else float(max_grad_norm)
        layout = sharding.layout(self.world_size) if shard else Layout(replicate=self.world_size)
        self._loop = LoopAdapter(
            self._backend, self._scaler, accumulate, limit, guard, kept_as == "bf16", layout
        )
        self._streams = self._loop.engine.streams
        if scaling and self._loop.engine.numbers.asynchronous:
            self._scaler = CurrentScaler(self._loop.engine)
        self._job = Job(self._backend, self._loop)
        options = ModelOptions(
            keep_fp32=(keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32),
            speed=speed,
            shard=shard,
            weights=kept_as,
            upcast_outputs=upcast_outputs,
        )
        self._preparer = Preparer(self._job, options, guard_was_asked=bool(skip_nonfinite))
        self._checkpoints: Checkpointer | None = None
        if self.is_main and (caveat := self._backend.caveat()):
            logging.getLogger("halfstep").warning(caveat)

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @property
    def scaler(self) -> Scaler:
        return self._scaler

    @property
    def accumulate(self) -> Accumulate:
        """Micro-batches per update, or "manual". It can be set between windows."""
        return self._loop.accumulate

    @accumulate.setter
    def accumulate(self, value: Accumulate) -> None:
        if (value := _parse_accumulate(value)) != self._loop.accumulate:
            self._preparer.check_optimizers(value)
            self._loop.require_closed_windows()
            self._loop.resize(value)

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

        def __setattr__(self, name: str, value: Any) -> None:
            """A setting that is assigned would be silently ignored. Other names are the user's."""
            if not name.startswith("_") and name != "accumulate":
                backend_class = type(vars(self).get("_backend"))
                if name in option_names(Runtime) | option_names(backend_class):
                    raise AttributeError(
                        f"{name} is fixed when the Runtime is made: pass Runtime({name}=...). Only "
                        "accumulate can be set later."
                    )
                if hint := suggest(name, ["accumulate"], cutoff=0.85):
                    raise AttributeError(f"A Runtime has no setting {name!r}.{hint}")
            super().__setattr__(name, value)

    @_with_overloads
    def prepare(
        self, *objects: Any, close_window: bool | None = None, split: bool | None = None
    ) -> Any:
        """Prepare models, optimizers, schedulers and loaders, and return them in their order.

        With `close_window=False`, windows run on across the epochs of this call's loaders. With
        `split=False`, each of them already holds this rank's share of the data.
        """
        prepared = self._preparer.prepare(objects, close_window, split)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def release(self, *objects: Any) -> None:
        """Forget prepared objects, so that their memory can go and checkpoints leave them out."""
        self._preparer.release(objects)

    def unwrap(self, model: Model) -> Model:
        """The module inside a prepared model."""
        return unwrap(model)

    def autocast(self) -> AbstractContextManager[Any]:
        self._loop.engine.gathers.expect_a_loss()
        return self._backend.autocast()

    def checkpoint(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run `function` without keeping its activations, and recompute them in backward."""
        return self._backend.checkpoint(function, *args, **kwargs)

    def seed(self, seed: int, *, per_rank: bool = False) -> None:
        """Seed Python, NumPy, torch and the device. `per_rank` adds `data_rank` to the seed."""
        import numpy

        seed = whole("seed", seed) + self.data_rank * flag("per_rank", per_rank)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        self._backend.seed(seed)
        torch.manual_seed(seed)

    def average(self, model: nn.Module, decay: float = 0.999) -> Average:
        """An fp32 moving average of the weights, which follows each update and is saved."""
        if (
            isinstance(decay, bool)
            or not isinstance(decay, numbers.Real)
            or not 0 <= float(decay) <= 1
        ):
            raise ValueError(f"decay must be a number from 0 to 1, such as 0.999, not {decay!r}.")
        return self._preparer.add_average(unwrap(model), float(decay))

    # The step

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, last: bool = False, **options: Any
    ) -> None:
        """In place of `loss.backward(**options)`. `weight` is how many items the loss averages.

        With `accumulate="manual"`, `last` says that `step` follows, so the ranks may reduce now.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward takes the loss as a tensor, not {type(loss).__name__}.")
        if loss.numel() != 1 and "gradient" not in options:
            raise ValueError(f"The loss has shape {tuple(loss.shape)}. Take its mean first.")
        loop, tracker = self._loop, self._preparer.tracker
        if self._checkpoints is not None:
            self._checkpoints.refuse_latecomers()
        if last and flag("last", last) and not loop.manual:
            raise ValueError(
                f"last=True needs Runtime(accumulate='manual'). With accumulate={loop.accumulate}, "
                "call rt.close_window() to close a window early."
            )
        windows = loop.engine.windows
        if torch.is_autocast_enabled(device_type := loop.engine.numbers.device_type):
            with torch.autocast(device_type, enabled=False):
                self.backward(loss, weight, last, **options)
        elif windows and updates_in_backward(windows[0].optimizer):
            backward_and_update(loop.engine, windows[0], loss, weight, options)
        elif tracker.missed_a_change():
            # This graph belongs to the model as it was, so the change waits until it has run.
            loop.backward(loss, weight, False, options)
            tracker.join()
        else:
            loop.backward(loss, weight, bool(last) if loop.manual else None, options)

    @property
    def sync_gradients(self) -> bool:
        """Whether the current micro-batch closes the window."""
        return self._loop.closes_window()

    def close_window(self) -> None:
        """Apply every partial window now."""
        self._loop.close_early(self._loop.steppers)

    def unscale_gradients(self, optimizer: Optimizer | None = None) -> None:
        """On a window's last micro-batch, make `.grad` the true gradient ahead of `step`."""
        if optimizer is not None and not isinstance(optimizer, PreparedOptimizer):
            raise TypeError("Pass the optimizer that rt.prepare returned.")
        steppers = self._loop.steppers if optimizer is None else [optimizer._stepper]
        self._loop.unscale([stepper for stepper in steppers if stepper.micro_batch.backwards])

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor | None:
        """Clip the window's true gradients and return their norm, or None until it closes."""
        return self._loop.clip(clips.by_norm(parameters, max_norm, float(norm_type)))

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        self._loop.clip(clips.by_value(parameters, clip_value))

    # Ranks

    @property
    def rank(self) -> int:
        return self._backend.collectives.rank

    @property
    def local_rank(self) -> int:
        return self._backend.collectives.local_rank

    @property
    def world_size(self) -> int:
        return self._backend.collectives.world_size

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank reads. Only tensor parallelism sets it apart."""
        return self._streams.rank

    @property
    def data_world_size(self) -> int:
        return self._streams.world_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print(self, *values: object, **options: Any) -> None:
        """Print on the main rank only."""
        if self.is_main:
            builtins.print(*values, **options)

    def barrier(self) -> None:
        self._backend.collectives.barrier()

    def main_first(self) -> AbstractContextManager[None]:
        """The main rank runs the block, and then the others do."""
        return operations.main_first(self._backend.collectives)

    @overload
    def reduce(self, value: Tensors, op: ReduceOp = "mean") -> Tensors: ...
    @overload
    def reduce(self, value: int, op: Literal["sum", "min", "max"]) -> int: ...
    @overload
    def reduce(self, value: float, op: ReduceOp = "mean") -> float: ...
    @overload
    def reduce(self, value: object, op: ReduceOp = "mean") -> Any: ...
    def reduce(self, value: Any, op: ReduceOp = "mean") -> Any:
        # Peers count once. Their extremes are safe to include, and a flag may be set on just one.
        ranks = self._backend.collectives if op in ("min", "max") else self._streams
        return operations.reduce(ranks, self.device, value, op)

    @overload
    def gather(
        self, value: Tensors, *, grad: bool | None = ..., pad: float | None = ...
    ) -> Tensors: ...
    @overload
    def gather(
        self, value: float, *, grad: bool | None = ..., pad: float | None = ...
    ) -> Tensor: ...
    @overload
    def gather(self, value: object, *, grad: bool | None = ..., pad: float | None = ...) -> Any: ...
    def gather(self, value: Any, *, grad: bool | None = None, pad: float | None = None) -> Any:
        """Concatenate the ranks' tensors, whose lengths may differ.

        With `grad=True`, gradients flow back to every rank's part. `pad` is the value that fills
        up the other dimensions to a common shape.
        """
        gathers = self._loop.engine.gathers
        if grad is not None and flag("grad", grad):
            return gathers.gather(value, pad, self._loop.is_filler(tensors_in(value)))
        gathered = Gather(self._streams, self.device, pad).run(value)
        return gathers.kept_out_of_losses(gathered, value) if grad is None else gathered

    def gather_objects(self, value: T) -> list[T]:
        return operations.gather_objects(self._backend.collectives, value)

    @overload
    def broadcast(self, value: None, source: int = 0) -> Any: ...
    @overload
    def broadcast(self, value: T | None, source: int = 0) -> T: ...
    def broadcast(self, value: Any, source: int = 0) -> Any:
        return operations.broadcast(
            self._backend.collectives, self.device, value, whole("source", source)
        )

    @overload
    def gather_for_metrics(self, value: Tensors, *, pad: float | None = None) -> Tensors: ...
    @overload
    def gather_for_metrics(self, value: object, *, pad: float | None = None) -> Any: ...
    def gather_for_metrics(self, value: Any, *, pad: float | None = None) -> Any:
        """Like `gather`, without the repeats that even out a prepared loader's last round."""
        return gather_for_metrics(self._loop.draws, self._streams, self.device, value, pad)

    # Checkpoints

    def register(self, name: str, stateful: Any) -> None:
        """Save and load a generator, or an object with `state_dict` and `load_state_dict`."""
        methods = [getattr(stateful, method, None) for method in ("state_dict", "load_state_dict")]
        if not isinstance(name, str):
            raise TypeError(f"register takes a name and then the object, not {name!r}.")
        if not (all(map(callable, methods)) or isinstance(stateful, torch.Generator)):
            raise TypeError(
                f"{name!r} needs state_dict and load_state_dict. Pass plain values to save(extra=)."
            )
        refuse_narrow_average(stateful)
        if self._job.registered.setdefault(name, stateful) is not stateful:
            raise ValueError(f"Another object is registered as {name!r}. Choose a new name.")

    def save(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = None,
        extra: Any = None,
        *,
        background: bool = False,
        frozen: bool = True,
    ) -> Path:
        """Write a checkpoint of the whole job under `directory`. Every rank calls it.

        `frozen=False` leaves out the frozen parameters that the run has not changed.
        """
        path, keep = local_path(directory), None if keep is None else whole("keep", keep, 1)
        with self._checkpointer() as checkpointer:
            return checkpointer.save(
                path, keep, extra, flag("background", background), flag("frozen", frozen)
            )

    def load(self, directory: str | os.PathLike[str], missing_ok: bool = False) -> Any:
        """Resume from the newest whole checkpoint. Return its `extra`, or None if there is none."""
        with self._checkpointer() as checkpointer:
            return checkpointer.load(local_path(directory), flag("missing_ok", missing_ok))

    def export(self, model: nn.Module, path: str | os.PathLike[str], dtype: object = None) -> None:
        """Write the weights as one safetensors file that the unprepared model loads."""
        from halfstep._weights.calls import export

        with self._checkpointer():
            export(self._job, unwrap(model), local_path(path), dtype)

    def load_weights(
        self, model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True
    ) -> list[str]:
        """Fill a model from safetensors files or a checkpoint. Each rank reads its own part.

        With `strict=False`, what the files lack or have in another shape keeps its values. Returns
        the keys that did.
        """
        from halfstep._weights.calls import load_weights

        with self._checkpointer() as checkpointer:
            checkpointer.wait()
            return load_weights(
                self._job,
                checkpointer.base,
                unwrap(model),
                local_path(path),
                flag("strict", strict),
            )

    def close(self) -> None:
        """Finish a background save and leave the other ranks. Exiting does so too."""
        try:
            self._loop.engine.catch_up()
            if self._checkpoints is not None:
                self._checkpoints.wait()
        finally:
            self._loop.others.track([], narrow=False, reduced=False)
            optional(self._backend, "close")()
            self._backend.collectives.close()

    @contextmanager
    def _checkpointer(self) -> Iterator["Checkpointer"]:
        from halfstep._checkpoint.checkpointer import Checkpointer

        refresh = self._preparer.tracker.refresh
        with torch.inference_mode(False):  # what these make has to train afterwards
            self._loop.engine.catch_up()
            refresh()
        self._checkpoints = self._checkpoints or Checkpointer(
            self._job, self._preparer.as_prepared, refresh
        )
        with optional(self._backend, "during_checkpoint")():
            yield self._checkpoints


def _parse_accumulate(value: Any) -> Accumulate:
    if isinstance(value, str) and value == "manual":
        return "manual"
    _require("accumulate", value, numbers.Integral, "a whole number from 1 up, or 'manual'")
    return int(value)


def _require(name: str, value: Any, kind: type, wanted: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {value!r}.")
    if not 0 < value <= math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def _backend_from(
    backend: object, precision: object, options: dict[str, Any], shard: bool
) -> Backend:
    if backend is None or isinstance(backend, str):
        name, backend_class = resolve(backend, precision)
        defaults = optional(backend_class, "shard_options") if shard else {}
        return get_backend(name, precision=precision, **{**defaults, **options})
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}.")
    if options:
        raise TypeError(f"This backend is already made. Pass {sorted(options)} to get_backend.")
    if precision is not None and parse_precision(precision) != backend.precision:
        raise ValueError(f"This backend was made for {backend.precision}, not {precision}.")
    return backend
