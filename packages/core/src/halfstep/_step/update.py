"""Runs an optimizer, where it can in such a way that the device decides whether to skip."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._gradients import Gradients, Number
from halfstep._protocols import Backend
from halfstep._step import bare_step
from halfstep._step.numbers import Numbers, is_known


class Updater:
    def __init__(self, backend: Backend, numbers: Numbers) -> None:
        self._backend, self._numbers = backend, numbers

    def step(self, optimizer: Optimizer, gradients: Gradients, factor: Number, *args: Any) -> None:
        """Update with the gradients times `factor`."""
        needless = is_known(factor) and factor in (0.0, 1.0)
        if needless or not self._takes_a_divisor(optimizer):
            gradients.multiply(self._numbers.operand(factor))
            bare_step.step(optimizer, *args)
        else:
            _step_fused(optimizer, grad_scale=self._numbers.tensor(1.0 / factor))

    def can_skip_on_device(self, optimizer: Optimizer) -> bool:
        """A hook, or a step that is not torch's own, would notice an update that is then void."""
        if not self._numbers.asynchronous or bare_step.has_hooks(optimizer):
            return False
        return _is_stock(optimizer) if self._backend.lazy else self._takes_a_divisor(optimizer)

    def step_if(
        self, applies: Tensor, optimizer: Optimizer, gradients: Gradients, factor: Number
    ) -> Callable[[], None]:
        """Update without knowing `applies`. If it turns out false, call the result."""
        states = [state for state in optimizer.state.values() if state]
        on_host: list[tuple[Tensor, Tensor]] = []
        if self._backend.lazy:
            on_host = self._step_and_select(applies, optimizer, gradients, factor)
        else:
            scale = self._numbers.tensor(1.0 / factor)
            _step_fused(optimizer, grad_scale=scale, found_inf=(~applies).float())

        def undo() -> None:
            # State that this step created holds nothing, or for fused SGD whatever memory did.
            older = set(map(id, states))
            for parameter in [p for p, state in optimizer.state.items() if id(state) not in older]:
                del optimizer.state[parameter]
            for tensor, before in on_host:
                tensor.copy_(before)

        return undo

    def _step_and_select(
        self, applies: Tensor, optimizer: Optimizer, gradients: Gradients, factor: Number
    ) -> list[tuple[Tensor, Tensor]]:
        """A graph chooses between old and new values for free. Returns the host's old ones."""
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        state = [value for p in trained for value in optimizer.state.get(p, {}).values()]
        pairs = [(t, t.detach().clone()) for t in (*trained, *state) if isinstance(t, Tensor)]
        self.step(optimizer, gradients, factor)
        with torch.no_grad():
            for tensor, before in pairs:
                if tensor.device == applies.device:
                    tensor.copy_(torch.where(applies, tensor, before))
        return [pair for pair in pairs if pair[0].device != applies.device]

    def _takes_a_divisor(self, optimizer: Optimizer) -> bool:
        on_cpu = self._numbers.device_type == "cpu"
        return (
            not self._backend.lazy
            # What GradScaler asks too. Without it, torch no longer reads `grad_scale`.
            and getattr(optimizer, "_step_supports_amp_scaling", False)
            and _is_stock(optimizer)
            and all(
                group.get("fused") and (not group["params"] or group["params"][0].is_cpu == on_cpu)
                for group in optimizer.param_groups
            )
        )


def has_torchs_step(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _is_stock(optimizer: Optimizer) -> bool:
    """Whether only torch's code sees the gradients."""
    return has_torchs_step(optimizer) and not getattr(optimizer, "_optimizer_step_pre_hooks", True)


def _step_fused(optimizer: Optimizer, **attributes: Tensor) -> None:
    """Through the attributes by which GradScaler, too, talks to fused optimizers."""
    vars(optimizer).update(attributes)
    try:
        bare_step.step(optimizer)
    finally:
        for name in attributes:
            delattr(optimizer, name)
