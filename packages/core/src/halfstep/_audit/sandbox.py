"""Runs the user's batch again and again, alike each time, and leaves no trace."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from halfstep._audit import fp8
from halfstep._audit.full_fp32 import full_fp32
from halfstep._audit.kernels import Kernels
from halfstep._audit.summaries import Sketch, relative_error
from halfstep._checkpoint import generators
from halfstep._precision import AUTOCAST_DTYPES, Precision
from halfstep._runtime.keep_fp32 import HALF_DTYPES, run_in_fp32, widen
from halfstep._shards import is_sharded
from halfstep._step.backward_hooks import nodes_behind
from halfstep._tree import map_tensors, tensors_in
from halfstep.backends._cpu_fp16 import complete_autocast

Run = Callable[[Any], Tensor]


class Observer(Protocol):
    def add(self, model: nn.Module) -> None: ...
    def loss(self, loss: Tensor) -> None: ...
    def close(self) -> None: ...


@dataclass
class Outcome:
    loss: float
    gradients: dict[int, Sketch]
    """Unscaled, by the id of the parameter."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and all(g.finite for g in self.gradients.values())


class Generators:
    """The state of every random generator that a forward on `device` may use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._host = generators.capture()
        own = hasattr(self._module, "get_rng_state")
        self._own = self._module.get_rng_state(device) if own else None

    def restore(self) -> None:
        if self._own is not None:
            self._module.set_rng_state(self._own, self._device)
        generators.restore(self._host)


class Sandbox:
    def __init__(self, model: nn.Module, run: Run, precision: Precision) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        if any(is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            raise ValueError("The model has weights without values. Load them, or run it once.")
        if any(map(is_sharded, tensors)):
            raise ValueError("The model is sharded. Audit it before rt.prepare, in one process.")
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise ValueError("The audit cannot look into TorchScript. Pass the unscripted model.")
        self.model = model
        self.precision = precision
        self.device = tensors[0].device if tensors else torch.get_default_device()
        self.fp8_layers = {
            name: module
            for name, module in model.named_modules()
            if precision == "fp8" and fp8.is_eligible(module)
        }
        self.casts_to_fp8_itself = False
        self._run = run
        self._batch: list[Sketch] | None = None

    def step(
        self,
        observer: Observer,
        *,
        exact: bool = False,
        keep: Collection[str] = (),
        scale: float | None = 1.0,
    ) -> Outcome:
        """One forward, in fp32 if `exact`, and one backward unless `scale` is None."""
        with contextlib.ExitStack() as stack:
            stack.callback(Generators(self.device).restore)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(full_fp32())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # The fused path of torch's transformer layers would skip their children.
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            kernels = Kernels(self.model.parameters())
            stack.callback(kernels.restore)
            stand_ins = stack.enter_context(self._stand_ins(exact))
            batch: list[Sketch] = []
            for handle in (
                *run_in_fp32(self.model, keep, self.device.type),
                *self._edges(batch, exact),
            ):
                stack.enter_context(handle)
            stack.callback(observer.close)
            observer.add(self.model)
            with kernels:
                loss = self._forward(exact)
                self._check_batch(batch)
                observer.loss(loss)
                if scale is not None and loss.requires_grad:
                    _backward(loss.float() * scale, stand_ins.values())
            self.casts_to_fp8_itself |= exact and kernels.saw_fp8
            gradients = {
                key: Sketch(stand_in.grad, scale or 1.0)
                for key, stand_in in stand_ins.items()
                if stand_in.grad is not None and stand_in.is_floating_point() and stand_in.numel()
            }
            return Outcome(float(loss.detach()), gradients)

    def _forward(self, exact: bool) -> Tensor:
        dtype = AUTOCAST_DTYPES[self.precision]
        if self.device.type == "cpu" and dtype is torch.float16:
            complete_autocast()  # as a backend does for training
        with torch.autocast(self.device.type, dtype, enabled=not exact, cache_enabled=False):
            return require_loss(self._run(self.model))

    @contextlib.contextmanager
    def _stand_ins(self, exact: bool) -> Iterator[dict[int, Tensor]]:
        """Give the model fp32 aliases of its weights and copies of its buffers, for one pass.

        Gradients and gradient hooks belong to the real parameters, so those are not touched.
        """
        narrow = set() if exact else {id(layer.weight) for layer in self.fp8_layers.values()}
        weights: dict[int, Tensor] = {
            id(weight): (fp8.Fp8Weight if id(weight) in narrow else nn.Parameter)(
                widen(weight.data), weight.requires_grad
            )
            for weight in self.model.parameters()
            if weight.requires_grad or weight.dtype in HALF_DTYPES or id(weight) in narrow
        }
        buffers = {id(buffer): widen(buffer.detach()).clone() for buffer in self.model.buffers()}
        tables: list[dict[str, Any]] = [
            table for m in self.model.modules() for table in (vars(m), m._parameters, m._buffers)
        ]
        originals = [dict(table) for table in tables]
        swaps = weights | buffers
        try:
            for table in tables:
                table.update(
                    {key: swaps[id(old)] for key, old in table.items() if id(old) in swaps}
                )
            yield weights
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.clear()
                table.update(original)

    def _edges(self, batch: list[Sketch], exact: bool) -> list[Any]:
        """Hooks that note the batch, and widen what enters and leaves, as a prepared model does."""

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if exact and torch.is_autocast_enabled(self.device.type):
                raise ValueError(
                    "run(model) entered autocast, so there is no fp32 run to compare with. "
                    "Let it call the model that it is given, and leave the precision to the audit."
                )
            if not batch:
                tensors = tensors_in((args, kwargs))
                usable = (t for t in tensors if t.numel() and not (t.is_complex() or t.is_nested))
                batch.extend(Sketch(tensor.float(), masks=True) for tensor in usable)
            return map_tensors(widen, args), map_tensors(widen, kwargs)

        return [
            self.model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            self.model.register_forward_hook(lambda _, __, output: map_tensors(widen, output)),
        ]

    def _check_batch(self, batch: list[Sketch]) -> None:
        self._batch = batch if self._batch is None else self._batch
        for now, first in zip(batch, self._batch, strict=False):
            # Work that `run` does before the model may round, but not by this much.
            if now.shape != first.shape or 0.1 < (relative_error([(now, first)]) or 0) < math.inf:
                raise ValueError(
                    "run(model) gave the model a different batch this time. The audit calls it "
                    "several times, so fetch one batch beforehand and use that."
                )


def require_loss(loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"run(model) must return the loss as a float tensor, not {found}.")
    if loss.numel() != 1:
        shape = tuple(loss.shape)
        raise ValueError(f"run(model) must return one number, not shape {shape}. Use .mean().")
    return loss


def _backward(loss: Tensor, own: Collection[Tensor]) -> None:
    """Backward, after which tensors from outside the model have the gradients that they had."""
    known = {id(tensor) for tensor in own}
    outsiders = []
    for node in nodes_behind([loss]):
        if hasattr(node, "variable") and id(node.variable) not in known:
            outsiders.append((node.variable, node.variable.grad))
            node.variable.grad = None
    try:
        loss.backward()
    finally:
        for tensor, gradient in outsiders:
            tensor.grad = gradient
