"""One model at one precision: its step, its gradient and its memory."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from halfstep._protocols import Backend
from halfstep._runtime.runtime import Runtime
from halfstep._tree import tensors_in

Run = Callable[[nn.Module], Tensor]


class Trial:
    def __init__(
        self, backend: Backend, model: nn.Module, run: Run, weights: str, compile: bool = False
    ) -> None:
        self.rt = Runtime(backend, weights=weights, compile=compile)
        self._run, self.weights = run, weights
        model = copy.deepcopy(model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # The rate is too small to move a weight, so every step meets the same model.
        optimizer = torch.optim.AdamW(trainable, lr=1e-20)
        self.model, self.optimizer = self.rt.prepare(model, optimizer)

    def step(self) -> None:
        self.rt.backward(self._loss())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def gradient(self) -> Tensor:
        """The first that is finite, once the loss scale has settled."""
        while True:
            self.rt.seed(0)
            self.rt.backward(self._loss())
            self.rt.unscale_gradients()
            gradient = flat_gradient(self.model)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if not self.optimizer.step_was_skipped:
                return gradient

    def peak_bytes(self) -> int | None:
        """Weights, optimizer state and the most that a step adds; None where torch cannot see."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        changes = [
            (event.start_ns(), event.nbytes())
            for event in profile.kineto_results.events()
            if event.name() == "[memory]"
            and event.device_type().name.lower() == self.rt.device.type
        ]
        if not changes:
            return None
        held = tensors_in([list(self.model.parameters()), list(self.optimizer.state.values())])
        added = torch.tensor([size for _, size in sorted(changes)]).cumsum(0).max()
        return sum(tensor.nbytes for tensor in held) + int(added)

    def _loss(self) -> Tensor:
        with self.rt.autocast():  # for a `run` that calls parts of the model
            loss = self._run(self.model)
        if not loss.requires_grad:
            raise ValueError("The loss has no gradient. run(model) must not detach it.")
        return loss


def flat_gradient(model: nn.Module) -> Tensor:
    gradients = [p.grad for _, p in sorted(model.named_parameters()) if p.grad is not None]
    if not gradients:
        raise ValueError("No weight got a gradient. run(model) must use the model it is given.")
    return torch.cat([gradient.to_dense().flatten().cpu().float() for gradient in gradients])
