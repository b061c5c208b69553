"""The prepared optimizer: the user's optimizer, stepped once per window."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from halfstep._protocols import Backend, Scaler
from halfstep._step.closure import step_with_closure
from halfstep._step.in_backward import updates_in_backward
from halfstep._step.stepper import Settings, Stepper
from halfstep._step.window import StepResult


def _inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class PreparedOptimizer(Optimizer):
    """It has no state of its own, so whatever it does not define, hooks too, is the inner one's."""

    state = _inner("state")
    param_groups = _inner("param_groups")
    defaults = _inner("defaults")

    def __init__(
        self, optimizer: Optimizer, stepper: Stepper, on_change: Callable[[], None] | None = None
    ) -> None:
        self.optimizer = optimizer
        self._window = stepper.add_window(optimizer)
        self._stepper = stepper
        self._on_change = on_change
        self._updates_in_backward = updates_in_backward(optimizer)

    @property
    def last_step(self) -> StepResult:
        return self._window.last_step

    @property
    def step_was_skipped(self) -> bool:
        return self._window.last_step.status == "skipped"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """End one micro-batch, and update if it closes the window."""
        if self._updates_in_backward:
            with torch.enable_grad():
                return None if closure is None else closure()
        device_type = self._stepper.backend.device.type
        if closure is not None:
            return step_with_closure(self._stepper, self._window, closure)
        if torch.is_autocast_enabled(device_type):
            # The loop is inside rt.autocast(), which must not reach the optimizer's arithmetic.
            with torch.autocast(device_type, enabled=False):
                return self._stepper.step(self._window)
        return self._stepper.step(self._window)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, unless a window is open."""
        self._stepper.zero_grad(self._window, set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        if self._on_change is not None:
            self._on_change()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def train(self) -> None:
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        stepper = self._stepper
        return _detached, (self.optimizer, stepper.backend, stepper.scaler, stepper.settings)

    def __repr__(self) -> str:
        return f"Prepared({self.optimizer!r})"


def _detached(
    optimizer: Optimizer, backend: Backend, scaler: Scaler, settings: Settings
) -> PreparedOptimizer:
    """A copy steps by itself, and joins a job through `rt.prepare`."""
    return PreparedOptimizer(optimizer, Stepper(backend, scaler, settings))
