"""The prepared optimizer: the user's optimizer, stepped once per window."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.closure import step_with_closure
from halfstep._loop.in_backward import updates_in_backward
from halfstep._step.verdict import StepResult
from halfstep._typing import AnyOptimizer


def _inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class PreparedOptimizer(AnyOptimizer):
    """It has no state of its own, so whatever it does not define, hooks too, is the inner one's."""

    state = _inner("state")
    param_groups = _inner("param_groups")
    defaults = _inner("defaults")

    def __init__(
        self, optimizer: Optimizer, loop: LoopAdapter, on_change: Callable[[], None] | None = None
    ) -> None:
        self._stepper = loop.add_optimizer(optimizer)
        self._loop: LoopAdapter | None = loop
        self._on_change = on_change
        self._updates_in_backward = updates_in_backward(optimizer)

    @property
    def optimizer(self) -> Optimizer:
        """The original, once the last update's verdict has had its effect on it."""
        self._stepper.window.catch_up()
        return self._stepper.window.optimizer

    @property
    def updates(self) -> int:
        """How many updates have been applied."""
        self._stepper.window.catch_up()
        return self._stepper.window.updates

    @property
    def last_step(self) -> StepResult:
        return self._stepper.window.last_step

    @property
    def step_was_skipped(self) -> bool:
        return self.last_step.status == "skipped"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """End one micro-batch, and update if it closes the window."""
        if (loop := self._loop) is None:
            raise HalfstepError(
                "This optimizer was released. Pass it to rt.prepare to use it again."
            )
        if self._updates_in_backward:
            with torch.enable_grad():
                return None if closure is None else closure()
        if closure is not None:
            return step_with_closure(loop, self._stepper, closure)
        if torch.is_autocast_enabled(device_type := loop.engine.numbers.device_type):
            # The loop is inside rt.autocast(), which must not reach the optimizer's arithmetic.
            with torch.autocast(device_type, enabled=False):
                return loop.step(self._stepper)
        return loop.step(self._stepper)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, unless a window is open."""
        self._stepper.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        if self._on_change is not None:
            self._on_change()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self._stepper.other_schedulers.forget()

    def train(self) -> None:
        getattr(self._stepper.window.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self._stepper.window.optimizer, "eval", lambda: None)()

    def _release(self) -> None:
        if self._loop is not None:
            self._loop.remove_optimizer(self._stepper)
        self._loop = self._on_change = None

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

        def __getattr__(self, name: str) -> Any:
            if name in ("_stepper", "optimizer") or name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        engine = self._stepper.engine
        accumulate = engine.settings.size if self._loop is None else self._loop.accumulate
        own = engine.settings
        settings = accumulate, own.max_grad_norm, own.guard, own.bf16_weights, engine.layout
        return _detached, (self.optimizer, engine.backend, engine.scaler, *settings)

    def __repr__(self) -> str:
        return f"Prepared({self.optimizer!r})"


def _detached(optimizer: Optimizer, *arguments: Any) -> PreparedOptimizer:
    """A copy steps by itself, and joins a job through `rt.prepare`."""
    return PreparedOptimizer(optimizer, LoopAdapter(*arguments))
