"""One way to train a model: its step, its gradient and its memory."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._protocols import Backend
from halfstep._runtime.runtime import Runtime
from halfstep._tree import tensors_in
from halfstep.testing._workload import has_fused_optimizers

Run = Callable[[nn.Module], Tensor]

_RATE = 1e-20  # too small to move a weight, so every step meets the same model


class Trial:
    """A loop under a `Runtime`."""

    def __init__(self, backend: Backend, model: nn.Module, run: Run, **options: Any) -> None:
        self.backend, self._run = backend, run
        self._device = torch.get_device_module(backend.device.type) if not backend.lazy else None
        self._others = self._reserved_bytes()
        self._rt = Runtime(backend, **options)
        self._prepare(copy.deepcopy(model))

    def _prepare(self, model: nn.Module) -> None:
        optimizer = torch.optim.AdamW(_trainable(model), _RATE)
        self.model, self.optimizer = self._rt.prepare(model, optimizer)

    def step(self, look: Callable[[], object] | None = None) -> None:
        """`look` is called while the gradients are the true ones."""
        self._rt.backward(self._loss())
        if look is not None:
            self._rt.unscale_gradients()
            look()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def gradient(self, seed: int = 0, quiet: bool = False) -> Tensor:
        """The first that is finite, once the loss scale has settled. `quiet` turns dropout off."""
        found: list[Tensor] = []
        with _without_dropout(self.model if quiet else nn.Module()):
            for _ in range(64):
                self._rt.seed(seed)
                self.step(lambda: found.append(_flat_gradient(self.model)))
                if (gradient := found.pop()).isfinite().all():
                    break
        return gradient

    def peak_bytes(self) -> int | None:
        """Weights, optimizer state and the most that a step adds; None where torch cannot see."""
        if self._reserved_bytes() is not None:  # which, unlike what is in use, counts graphs too
            device: Any = self._device
            device.reset_peak_memory_stats()
            self.step()
            return device.max_memory_reserved() - self._others
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        changes = [
            (event.start_ns(), event.nbytes())
            for event in profile.kineto_results.events()
            if event.name() == "[memory]"
            and event.device_type().name.lower() == self.backend.device.type
        ]
        if not changes:
            return None
        held = tensors_in([list(self.model.parameters()), list(self.optimizer.state.values())])
        added = torch.tensor([size for _, size in sorted(changes)]).cumsum(0).max()
        return sum(tensor.nbytes for tensor in held) + int(added)

    def _reserved_bytes(self) -> int | None:
        device: Any = self._device
        gc.collect()
        if not hasattr(device, "max_memory_reserved"):
            return None
        device.empty_cache()
        return device.memory_reserved()

    def _loss(self) -> Tensor:
        with self.backend.autocast():  # for a `run` that calls parts of the model
            loss = self._run(self.model)
        if not loss.requires_grad:
            raise ValueError("The loss has no gradient. run(model) must not detach it.")
        return loss


class ByHand(Trial):
    """The usual loop of plain PyTorch: autocast over fp32 weights, and fused AdamW."""

    def _prepare(self, model: nn.Module) -> None:
        self.model, self._scaler = self.backend.place(model), self.backend.make_scaler()
        fused = not self.backend.lazy and has_fused_optimizers(self.backend)
        optimizer: Any = torch.optim.AdamW(_trainable(self.model), _RATE, fused=fused or None)
        self.optimizer = optimizer

    def step(self, look: Callable[[], object] | None = None) -> None:
        self._scaler.scale(self._loss()).backward()
        if look is not None:
            self._scaler.unscale_(self.optimizer)
            look()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        self.backend.flush()


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Kernels and compilers each draw their own masks, so only then can gradients be compared.

    Whole models stay in training mode, as `fuse_loss` and `graphs` need, and so do the layers that
    compute otherwise in evaluation.
    """
    staying = (nn.modules.batchnorm._NormBase, nn.RNNBase)
    layers = [m for m in [*model.modules()][1:] if m.training and not isinstance(m, staying)]
    layers = [layer for layer in layers if not hasattr(layer, "get_output_embeddings")]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _flat_gradient(model: nn.Module) -> Tensor:
    gradients = [p.grad for _, p in sorted(model.named_parameters()) if p.grad is not None]
    if not gradients:
        raise ValueError("No weight got a gradient. run(model) must use the model it is given.")
    return torch.cat([gradient.to_dense().flatten().cpu().float() for gradient in gradients])
