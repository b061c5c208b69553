"""One optimizer's accumulation window: what it has gathered, and how its last step ended."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from halfstep._gradients import Gradients, Number
from halfstep._protocols import GradientSlot, Reducer


class StepResult:
    """How one `optimizer.step()` ended."""

    __slots__ = ("_grad_norm", "reason", "scale", "status")

    def __init__(
        self,
        status: Literal["applied", "accumulating", "skipped"],
        scale: float,
        grad_norm: Number | None = None,
        reason: str | None = None,
    ) -> None:
        self.status = status
        self.reason = reason
        self.scale = scale
        self._grad_norm = grad_norm

    @property
    def grad_norm(self) -> float | None:
        """The true norm before clipping, or None if none was taken. It may read the device."""
        return None if self._grad_norm is None else float(self._grad_norm)

    def __repr__(self) -> str:
        names = ("status", "reason", "grad_norm", "scale")
        return f"StepResult({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class Mark(NamedTuple):
    """What a prepared loader said about the batch that it yielded."""

    last: bool
    filler: bool


class Settled(NamedTuple):
    """Gradients that were reduced and divided ahead of `step`, for the user to work on."""

    norm: Number
    total_weight: Number
    multiplier: Number


@dataclass(eq=False)
class Held:
    """A gradient out of reach of backward."""

    grad: Tensor | None


@dataclass(eq=False)
class Window:
    optimizer: Optimizer
    size: int
    last_step: StepResult
    updates: int = 0
    """Applied so far, which is what schedulers follow."""
    steps: int = 0

    # The micro-batches that `step` has ended.
    count: int = 0
    weight: Number = 0.0

    # The micro-batch in progress.
    backwards: int = 0
    latest_weight: Number = 0.0
    reached: list[Number] = field(default_factory=list)
    """The weights of those backwards that reached this optimizer's parameters."""
    marks: dict[Hashable, Mark] = field(default_factory=dict)
    settled: Settled | None = None
    clips: list[Callable[[], object]] = field(default_factory=list)
    """Clips by hand that were put off, for `close_window` to apply."""

    # What tells the loop's other doings apart from `rt.backward`.
    stale: bool = False
    """Whether `step` has been called, and `zero_grad` not yet."""
    set_aside: dict[GradientSlot, Held] = field(default_factory=dict)
    stamp: int = 0
    weights_stamp: int = 0
    edited: bool = False
    closed_early: bool = False
    passes: set[Hashable] = field(default_factory=set)
    """The running passes over loaders that it has stepped on."""
    lags: dict[Hashable, int] = field(default_factory=dict)
    """For each running pass, its batches less the steps since it began."""

    # What the rest of the job means for this optimizer. `prepare` fills these.
    reducers: list[Reducer] = field(default_factory=list)
    hidden: Mapping[Tensor, GradientSlot] = field(default_factory=dict)
    rivals: list["Window"] = field(default_factory=list)

    @property
    def closing(self) -> bool:
        """Whether the micro-batch in progress is the last."""
        return self.count + 1 >= self.size or any(mark.last for mark in self.marks.values())

    @property
    def holds_gradients(self) -> bool:
        return bool(self.count or self.reached)

    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def slots(self) -> list[GradientSlot]:
        return [*self.parameters(), *self.hidden.values()]

    def gradients(self) -> Gradients:
        return Gradients(self.parameters())

    def take_stamp(self) -> int:
        """A number that changes whenever a gradient does, and is 0 if there are none."""
        gradients = [slot.grad for slot in self.slots()]
        return sum([id(g) + g._version for g in gradients if g is not None])

    def drop_gradients(self) -> None:
        clear(self.slots(), set_to_none=True)
        self.stamp = 0

    def zero_gradients(self, set_to_none: bool) -> None:
        """Through the optimizer's own `zero_grad` if it has one, which may lack the argument."""
        zero_grad = self.optimizer.zero_grad
        kept = {} if set_to_none else {p: p.grad for p in self.parameters()}
        if getattr(zero_grad, "__func__", None) is not Optimizer.zero_grad:
            if "set_to_none" in inspect.signature(zero_grad).parameters:
                zero_grad(set_to_none=set_to_none)
            else:
                zero_grad()
        self.drop_gradients()
        for parameter, gradient in kept.items():
            parameter.grad = None if gradient is None else gradient.detach().zero_()

    def reopen(self) -> None:
        self.count, self.weight, self.settled, self.edited = 0, 0.0, None, False
        self.clips = []

    def forget_micro_batch(self) -> None:
        self.backwards, self.latest_weight = 0, 0.0
        self.reached = []

    def put_aside(self) -> None:
        """Keep the window's gradients apart from those of a backward that may be a stray."""
        for slot in self.slots():
            if (gradient := slot.grad) is not None:
                # Its memory may be a DDP bucket's, which will be written again.
                self.set_aside[slot] = Held(gradient.clone())
        self.drop_gradients()

    def take_back(self, keep_new: bool) -> None:
        if not keep_new:
            self.drop_gradients()
            self.forget_micro_batch()
        for slot, held in self.set_aside.items():
            new = slot.grad
            slot.grad = held.grad if new is None or held.grad is None else held.grad + new
        self.set_aside = {}
        self.stamp = self.take_stamp()


def clear(slots: Iterable[GradientSlot], set_to_none: bool) -> None:
    for slot in slots:
        if (gradient := slot.grad) is not None:
            slot.grad = None if set_to_none else gradient.detach().zero_()
