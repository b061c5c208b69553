"""What is found when a window closes, and how the user is told."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from halfstep._errors import HalfstepError
from halfstep._gradients import Number
from halfstep._step.numbers import Truth, both, where

NONFINITE = "non-finite gradients"
ZERO_WEIGHT = "zero total weight"
FAILED_BACKWARD = "a backward failed"

# The weights of a spoiled window. In a sum over the ranks, the first outweighs the second.
FAILED, DROPPED = -math.inf, -(2.0**100)

Status = Literal["applied", "accumulating", "skipped"]


class Verdict(NamedTuple):
    """Equal on all ranks. Its fields are 0-d tensors until they are read, and floats after."""

    multiplier: Number
    """What turns the gradients, as they stand, into the true ones."""
    norm: Any
    """Of the true gradients, or None if neither the guard nor a clip needs it."""
    unclipped_norm: Any
    """The same before any clip by hand, which could hide an overflow."""
    weight: Number
    loss: Number
    """The sum of each loss times its weight."""

    def applies(self, guard: bool) -> Truth:
        if not guard:
            return self.weight > 0
        finite = self.norm < math.inf
        if self.unclipped_norm is not self.norm:
            finite = both(finite, self.unclipped_norm < math.inf)
        return both(self.weight > 0, finite)

    def reason_to_skip(self, guard: bool) -> str | None:
        """Only for a verdict that has been read."""
        if self.applies(guard):
            return None
        if self.weight < 0:
            return FAILED_BACKWARD
        return ZERO_WEIGHT if self.weight == 0 else NONFINITE

    def may_be_overflow(self) -> bool:
        """Whether a lower loss scale could have helped. It has no part in the loss itself."""
        return math.isfinite(self.loss)

    def factor(self, max_norm: float | None) -> Number:
        """Scale, weight and clip in one."""
        if max_norm is None:
            return self.multiplier
        return self.multiplier * clip_coefficient(self.norm, max_norm)


def dropped_backward() -> HalfstepError:
    return HalfstepError(
        "zero_grad() came after a backward in the middle of a window, and cannot take that one "
        "batch out of it. To leave a batch out, decide before rt.backward, and pass it weight=0."
    )


def clip_coefficient(norm: Number, limit: float) -> Number:
    ratio = limit / (norm + 1e-6)
    return where(ratio > 1.0, 1.0, ratio)


class StepResult:
    """How one `optimizer.step()` ended. Reading it may wait for the device, never for a rank."""

    __slots__ = ("_grad_norm", "_loss_sum", "_reason", "_status", "_wait", "_weight", "scale")

    def __init__(self, scale: float, wait: Callable[[], None] | None = None) -> None:
        """It says "accumulating" until `_fill` is called, which `wait` must bring about."""
        self.scale, self._wait = scale, wait
        self._status: Status = "accumulating"
        self._reason: str | None = None
        self._grad_norm: Number | None = None
        self._weight: Number | None = None
        self._loss_sum: Number = math.nan

    def _fill(self, verdict: Verdict, reason: str | None) -> "StepResult":
        self._status, self._reason, self._wait = "skipped" if reason else "applied", reason, None
        self._grad_norm = verdict.unclipped_norm if reason in (None, NONFINITE) else None
        self._weight = 0.0 if reason == FAILED_BACKWARD else verdict.weight
        self._loss_sum = verdict.loss
        return self

    def _arrived(self) -> "StepResult":
        if self._wait is not None:
            self._wait()
        return self

    @property
    def status(self) -> Status:
        return self._arrived()._status

    @property
    def reason(self) -> str | None:
        return self._arrived()._reason

    @property
    def grad_norm(self) -> float | None:
        """The true norm before clipping, or None if none was taken."""
        norm = self._arrived()._grad_norm
        return None if norm is None else float(norm)

    @property
    def weight(self) -> float | None:
        """The closed window's total weight over all ranks, or None while it is open."""
        weight = self._arrived()._weight
        return None if weight is None else float(weight)

    @property
    def loss(self) -> float | None:
        """The closed window's weighted mean loss over all ranks, or None while it is open."""
        if (weight := self.weight) is None:
            return None
        return float(self._loss_sum) / weight if weight else math.nan

    def _state(self) -> dict[str, Any]:
        names = ("status", "reason", "grad_norm", "weight", "scale")
        return {name: getattr(self, name) for name in names} | {"loss_sum": float(self._loss_sum)}

    def __reduce__(self) -> tuple[Any, ...]:
        return restored_result, (self._state(),)

    def __repr__(self) -> str:
        names = ("status", "reason", "grad_norm", "scale", "loss", "weight")
        return f"StepResult({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def restored_result(state: dict[str, Any]) -> StepResult:
    result = StepResult(state["scale"])
    result._status, result._reason = state["status"], state["reason"]
    result._grad_norm, result._weight = state["grad_norm"], state["weight"]
    result._loss_sum = state["loss_sum"]
    return result
