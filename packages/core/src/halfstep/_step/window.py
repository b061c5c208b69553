"""One optimizer's accumulation window. Only the engine changes it."""

import enum
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._gradients import Gradients, Number
from halfstep._protocols import GradientSlot, Reducer, optional
from halfstep._shards import local_part
from halfstep._step.numbers import larger
from halfstep._step.verdict import StepResult


class Phase(enum.Enum):
    EMPTY = "no backward has reached it"
    OPEN = "its gradients are scaled, and this rank's own"
    UNSCALED = "its gradients are the true ones, for the user to clip or read"
    SPENT = "it has closed, and its gradients wait to be cleared"


class Totals(NamedTuple):
    """What some micro-batches add up to on this rank."""

    micro_batches: int = 0
    weight: Number = 0.0
    share: Number = 0.0
    """What their gradients were multiplied by: the weight, or 1 where there is nothing to weigh."""
    loss: Number = 0.0
    """The sum of each loss times its weight."""

    def plus(self, other: "Totals") -> "Totals":
        if not (self.micro_batches and other.micro_batches):
            return self if self.micro_batches else other
        sums: list[Any] = [mine + theirs for mine, theirs in zip(self, other, strict=True)]
        return Totals(*sums)

    def with_another_loss(self, other: "Totals") -> "Totals":
        """The losses of one micro-batch add up, and its weight counts once."""
        weight, share = larger(self.weight, other.weight), larger(self.share, other.share)
        return Totals(self.micro_batches, weight, share, self.loss + other.loss)


NOTHING = Totals()


class Unscaled(NamedTuple):
    norm: Number
    share: Number
    """Over all ranks."""


@dataclass(eq=False)
class Held:
    """A gradient out of reach of backward."""

    grad: Tensor | None


@dataclass(eq=False)
class Window:
    optimizer: Optimizer
    last_step: StepResult
    updates: int = 0
    awaited: Callable[[], None] | None = None
    """Takes in the last update's verdict, while that is on its way from the device."""
    on_arrival: list[Callable[[], None]] = field(default_factory=list)

    ended: Totals = NOTHING
    current: Totals = NOTHING
    """The micro-batch in progress."""
    reached: bool = False
    """Whether it gave this optimizer a gradient. If not it still counts, as in one large batch."""
    unscaled: Unscaled | None = None
    spent: bool = False
    spoiled: float = 0.0
    """If not 0, the negative weight by which all ranks learn to skip it."""
    set_aside: dict[GradientSlot, Held] | None = None
    unsaved: dict[Tensor, int] = field(default_factory=dict)
    """After a load, the spent gradients that the checkpoint left out, with their `sparse_dim`."""
    fingerprint: int = 0
    """Of the gradients as the engine left them."""

    reducers: list[Reducer] = field(default_factory=list)
    hidden: Mapping[Tensor, GradientSlot] = field(default_factory=dict)
    """Where sharding keeps the gradients that it has not reduced."""

    @property
    def phase(self) -> Phase:
        if self.unscaled is not None:
            return Phase.UNSCALED
        if self.ended.micro_batches or self.reached:
            return Phase.OPEN
        return Phase.SPENT if self.spent else Phase.EMPTY

    def catch_up(self) -> None:
        """Wait for the last update's verdict, and do what had to wait for it."""
        if (arrive := self.awaited) is not None:
            self.awaited, waiting, self.on_arrival = None, self.on_arrival, []
            arrive()
            for action in waiting:
                action()

    def count_from(self, updates: int) -> None:
        """For a run that resumes from another library's checkpoint."""
        self.updates = updates

    def after_verdict(self, action: Callable[[], None]) -> None:
        if self.awaited is None:
            action()
        else:
            self.on_arrival.append(action)

    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def slots(self) -> list[GradientSlot]:
        return [*self.parameters(), *self.hidden.values()]

    def placeholders(self) -> set[Tensor]:
        """The parameters whose `.grad` exists only because the ranks must reduce alike."""
        return set().union(*(optional(each, "placeholders")() for each in self.reducers))

    def gradients(self) -> Gradients:
        return Gradients(self.parameters())

    def take_fingerprint(self) -> int:
        return fingerprint(self.slots())

    def has_gradients(self) -> bool:
        """Other than zeros. It reads from the device."""
        gradients = (slot.grad for slot in self.slots() if slot.grad is not None)
        return any(local_part(each).to_dense().any() for each in gradients)

    def fingerprint_of_used(self) -> int:
        placeholders = self.placeholders()
        return fingerprint([slot for slot in self.slots() if slot not in placeholders])

    def forget_micro_batch(self) -> None:
        self.current, self.reached = NOTHING, False

    def zero_gradients(self, set_to_none: bool) -> None:
        """Through the optimizer's own `zero_grad` if it has one, which may lack the argument."""
        zero_grad = self.optimizer.zero_grad
        kept = {} if set_to_none else {p: p.grad for p in self.parameters() if p.grad is not None}
        if getattr(zero_grad, "__func__", None) is not Optimizer.zero_grad:
            if "set_to_none" in inspect.signature(zero_grad).parameters:
                zero_grad(set_to_none=set_to_none)
            else:
                zero_grad()
        if not set_to_none:
            for parameter, slot in self.hidden.items():
                if slot.grad is not None:
                    kept.setdefault(parameter, torch.empty_like(parameter))
            kept = {p: _blank(p, dimensions) for p, dimensions in self.unsaved.items()} | kept
        for slot in self.slots():
            slot.grad = None
        for parameter, gradient in kept.items():
            parameter.grad = gradient.detach().zero_()
        if self.unsaved:
            self.unsaved = {}


def fingerprint(slots: Iterable[GradientSlot]) -> int:
    """A number that changes whenever a gradient does, and is 0 if there are none."""
    gradients = [slot.grad for slot in slots]
    return sum([id(g) + g._version for g in gradients if g is not None])


def clear(slots: Iterable[GradientSlot], set_to_none: bool) -> None:
    for slot in slots:
        if (gradient := slot.grad) is not None:
            slot.grad = None if set_to_none else gradient.detach().zero_()


def _blank(parameter: Tensor, sparse_dimensions: int) -> Tensor:
    zeros = torch.zeros_like(parameter)
    return zeros.to_sparse(sparse_dimensions) if sparse_dimensions else zeros
