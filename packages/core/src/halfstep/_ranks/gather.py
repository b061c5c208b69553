"""Joins the ranks' rows of each leaf of a nested value."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep._protocols import Collectives
from halfstep._ranks.exchange import carry
from halfstep._ranks.leaves import (
    Samples,
    TensorOutline,
    compare,
    is_samples,
    kind,
    named_leaves,
    require_alike,
    with_leaves,
)
from halfstep._tree import Whole

Send = Callable[[Tensor], Tensor]
"""From this rank's tensor to the stack of every rank's."""


@dataclasses.dataclass
class Gather:
    """One call, which gives each leaf's parts in rank order. A subclass may choose among them."""

    collectives: Collectives
    device: torch.device
    pad: float | None = None
    operation = "gather"

    def __post_init__(self) -> None:
        if self.pad is not None and not isinstance(self.pad, numbers.Real):
            raise TypeError(f"pad must be a number, such as a token's id, not {self.pad!r}.")

    def run(self, x: Any, whole: Whole = is_samples) -> Any:
        leaves = named_leaves(x, whole)
        call = self.operation + ("" if self.pad is None else f" with pad={self.pad}")
        outlines = compare(self.collectives, call, leaves)
        for name, column in outlines.items():
            self._check(name, column)
        for name, column in outlines.items():
            leaf, parts = leaves[name], list[Any]()
            if isinstance(leaf, Tensor):
                parts = self.parts_of(leaf, column)
            elif isinstance(leaf, Samples):
                parts = [samples.back_on(self.device) for samples in column]
            elif leaf is not None:
                exact = all(isinstance(number, numbers.Integral) for number in column)
                parts = list(torch.tensor(column, dtype=None if exact else torch.float64))
            leaves[name] = self.join(name, parts) if parts else None
        return with_leaves(x, whole, leaves)

    def parts_of(self, tensor: Tensor, outlines: list[TensorOutline]) -> list[Tensor]:
        return self.split(tensor.detach(), outlines, self.send)

    def send(self, flat: Tensor) -> Tensor:
        return carry(self.collectives, self.collectives.all_gather, self.device, flat).to(
            flat.device
        )

    def split(self, tensor: Tensor, outlines: list[TensorOutline], send: Send) -> list[Tensor]:
        """Every rank's tensor, in its own shape. Around `send`, autograd can follow each step."""
        if self.collectives.world_size == 1:
            return [tensor]
        usual = next((each for each in outlines if not _blank(each)), outlines[0])
        shapes = [(0, *usual.shape[1:]) if _blank(each) else each.shape for each in outlines]
        sizes = [math.prod(shape) for shape in shapes]
        flat = tensor.to(usual.dtype).reshape(-1)
        flat = torch.cat([flat, flat.new_zeros(max(sizes) - len(flat))])
        stack = send(flat) if len(flat) else flat.expand(len(sizes), 0)
        return [
            row[:size].view(shape) for row, size, shape in zip(stack, sizes, shapes, strict=True)
        ]

    def join(self, name: str, parts: list[Any]) -> Any:
        """A scalar counts as one row."""
        if isinstance(parts[0], Tensor):
            return torch.cat(self.padded([torch.atleast_1d(part) for part in parts]))
        return [item for part in parts for item in part]

    def padded(self, parts: list[Tensor]) -> list[Tensor]:
        if self.pad is None:
            return parts
        common = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        return [_grown(part, (len(part), *common), self.pad) for part in parts]

    def _check(self, name: str, column: list[Any]) -> None:
        known = [entry for entry in column if not _blank(entry)]
        exact, loose = ({_row_kind(e, padding) for e in known} for padding in (False, True))
        require = functools.partial(require_alike, self.operation, name, column)
        require(loose)
        if self.pad is None:
            require(exact, " Pass pad=value to fill up the dimensions after the first.")
        elif len(exact) > 1 and not _can_hold(known[0].dtype, self.pad):
            raise ValueError(
                f"{self.operation} cannot pad {name} with {self.pad}, as it is {known[0].dtype}. "
                "Gather it in a call of its own, with a pad that it can hold."
            )


def _blank(outlined: Any) -> bool:
    """`torch.tensor([])`, which says "no rows" without knowing their shape."""
    return isinstance(outlined, TensorOutline) and outlined.shape == (0,)


def _row_kind(outlined: Any, padding: bool) -> str:
    if not isinstance(outlined, TensorOutline):
        return kind(outlined)
    row = outlined.shape[1:]
    return f"{outlined.dtype} {len(row) if padding else row}"


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    if dtype is torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _grown(part: Tensor, shape: tuple[int, ...], pad: float) -> Tensor:
    if part.shape == shape:
        return part
    grown = part.new_full(shape, pad)
    grown[tuple(map(slice, part.shape))] = part
    return grown
