"""Where the step's numbers live, and when they are read.

A number is a float while the host knows it, and a 0-d tensor once it depends on the device. The
engine does the same arithmetic on both, and only this file tells them apart.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep._gradients import Number
from halfstep._protocols import Backend, optional

Truth = bool | Tensor


class Numbers:
    def __init__(self, backend: Backend, guard: bool) -> None:
        self._backend, self._lazy = backend, backend.lazy
        self.device_type = backend.device.type
        self.asynchronous: bool = backend.lazy or optional(backend, "asynchronous")
        """Whether reading makes the host wait, so that a late read is worth its trouble."""
        self.readable = guard or not backend.lazy
        """Whether the step may read at all. On a lazy device, only the guard is worth a read."""

    def weight(self, given: object) -> Number:
        """Check a user's weight. One on the device stays there, as NaN if it is invalid."""
        if isinstance(given, Tensor):
            if given.numel() != 1:
                raise ValueError(f"weight must be one number, not a tensor of {(*given.shape,)}.")
            device = self._backend.device
            if given.device.type == self.device_type and (self.asynchronous or not given.is_cpu):
                weight = given.detach().reshape(()).to(device, torch.float32)
                return torch.where((weight >= 0) & (weight < math.inf), weight, math.nan)
            given = given.reshape(()).tolist()
        if not isinstance(given, numbers.Real):
            raise TypeError(f"weight must be a number, such as a count of tokens, not {given!r}.")
        if not 0 <= float(given) < math.inf:
            raise ValueError(f"weight must be finite and at least 0, not {given!r}.")
        return float(given)

    def unless(self, dropped: bool, weight: Number) -> Number:
        """The weight, or 0. A lazy device gets the same graph for both, and compiles it once."""
        if self._lazy and not is_known(weight) and self._backend.collectives.world_size > 1:
            return where(self.tensor(float(dropped)) > 0, 0.0, weight)
        return 0.0 if dropped else weight

    def is_free(self, number: Number) -> bool:
        """Whether the step can branch on it at no cost. A lazy device would compile each branch."""
        return not self._lazy and is_known(number)

    def tensor(self, number: Number) -> Tensor:
        """The number on the device, without a wait."""
        device = self._backend.device
        if isinstance(number, Tensor):
            return number if number.device == device else number.to(device)
        if self._lazy:
            # A scalar may be baked into the graph, and then a new value compiles again.
            return torch.tensor([number]).to(device)[0]
        return torch.full((), number, dtype=torch.float32, device=device)

    def operand(self, number: Number) -> Number:
        """The number in the form in which tensors are best multiplied by it."""
        return self.tensor(number) if self._lazy else number

    def times(self, tensor: Tensor, factor: Number) -> Tensor:
        if self._is_one(factor):
            return tensor
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * self.operand(factor)

    def _is_one(self, number: Number) -> bool:
        return not (self._lazy or isinstance(number, Tensor)) and number == 1.0

    def weighed(self, loss: Tensor, weight: Number) -> Number:
        """A loss times its weight, and 0 for a weight of 0. Changing the loss leaves it alone."""
        if loss.ndim or loss.dtype is not torch.float32:
            loss = loss.reshape(()).float()
        if self._is_one(weight):
            return loss.clone()
        weight = self.operand(weight)
        return where(weight > 0, loss * weight, 0.0)

    def read(self, values: Sequence[Any]) -> list[Any]:
        """The values with floats for tensors, in one read that waits for the device."""
        tensors = _distinct_tensors(values)
        if len(tensors) == 1:
            (joined,) = tensors.values()
        elif tensors:
            joined = torch.stack(list(tensors.values()))
        else:
            return list(values)
        self._backend.flush()  # or a lazy device would compute the backward twice
        floats: Any = joined.tolist()
        return _filled(values, tensors, floats if joined.ndim else [floats])

    def read_later(self, values: Sequence[Any]) -> Callable[[], list[Any]]:
        """Like `read`, but the copy starts now and is waited for when the result is called."""
        tensors = _distinct_tensors(values)
        joined = torch.stack([self.tensor(tensor) for tensor in tensors.values()])
        self._backend.flush()  # so that a lazy device has them before it begins the update
        arrive = optional(self._backend, "read_later")(joined)
        return lambda: _filled(values, tensors, arrive())


def is_known(value: Number | Truth) -> bool:
    return not isinstance(value, Tensor)


def where(condition: Truth, yes: Number, no: Number) -> Number:
    if isinstance(condition, Tensor):
        return torch.where(condition, yes, no)
    return yes if condition else no


def both(one: Truth, other: Truth) -> Truth:
    if isinstance(one, Tensor):
        return one & other if isinstance(other, Tensor) else other and one
    return one and other


def larger(one: Number, other: Number) -> Number:
    return one if one is other else where(one > other, one, other)


def nonzero(number: Number) -> Number:
    """The number as a divisor: 1 in place of 0, where what is divided is 0 too."""
    return torch.where(number > 0, number, 1.0) if isinstance(number, Tensor) else number or 1.0


def _distinct_tensors(values: Sequence[Any]) -> dict[int, Tensor]:
    return {id(value): value for value in values if isinstance(value, Tensor)}


def _filled(values: Sequence[Any], ids: Iterable[int], floats: list[float]) -> list[Any]:
    by_id = dict(zip(ids, floats, strict=True))
    return [by_id.get(id(value), value) for value in values]
