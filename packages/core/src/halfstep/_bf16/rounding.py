"""One occasion of stochastic rounding, such as an update or a backward."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._bf16 import rules
from halfstep._bf16.kernels import Bf16Kernels, Rule
from halfstep._shards import is_sharded, local_part

_PLAIN = {Tensor, nn.Parameter}


class Rounding:
    """Its noise depends only on `occasion`, and on how many times it has been used."""

    def __init__(self, kernels: Bf16Kernels, *occasion: int | str) -> None:
        self._kernels, self._occasion, self._uses = kernels, occasion, 0

    def apply(
        self,
        rule: Rule,
        rows: Sequence[Sequence[Tensor]],
        scalars: Any = (),
        applies: Tensor | None = None,
    ) -> None:
        self._uses += 1
        digest = hashlib.blake2s(repr((self._occasion, self._uses)).encode(), digest_size=4)
        key = int.from_bytes(digest.digest(), "little", signed=True)
        if not {*map(type, chain(*rows))} <= _PLAIN:
            # Noise goes by position. Shards differ in size, so what all ranks hold must come first.
            rows = sorted(rows, key=lambda row: is_sharded(row[0]))
            rows = [list(map(local_part, row)) for row in rows]
        self._kernels.apply(rule, rows, scalars, key, applies)

    def add(self, total: Tensor, term: Tensor) -> Tensor:
        """`total + term`, in the memory of `total` if both are dense and bf16."""
        if term.is_sparse and term.dtype is torch.bfloat16 and not term.requires_grad:
            return self._narrowed(total.float() + term.float())
        if not _adds_in_place(total, term):
            return term + total if total.is_sparse else total + term
        self.apply(rules.add, [(total, term)])
        return total

    @contextmanager
    def adding_during(self, slots: Iterable[Any]) -> Iterator[None]:
        """Surrounds a backward. Rounded to nearest, a sum in bf16 stalls after 256 equal terms."""
        with ExitStack() as stack:
            for index, slot in enumerate(slots):
                if slot.grad is not None and slot.requires_grad:
                    # Gradients may arrive in any order, so each slot has noise of its own.
                    own = Rounding(self._kernels, *self._occasion, index)
                    stack.callback(slot.register_hook(functools.partial(own._join, slot)).remove)
            yield

    @contextmanager
    def adding_after(self, slots: Iterable[Any]) -> Iterator[None]:
        """The same in one call of the kernels, at the cost of holding old and new gradients."""
        totals = {s: s.grad for s in slots if s.grad is not None and s.grad.dtype is torch.bfloat16}
        for slot in totals:
            slot.grad = None
        try:
            yield
            rows = []
            for slot, total in totals.items():
                if (term := slot.grad) is not None and _adds_in_place(total, term):
                    rows.append((total, term))
                elif term is not None:
                    totals[slot] = self.add(total, term)
            self._apply_by_device(rules.add, rows)
        finally:
            for slot, total in totals.items():
                slot.grad = total

    def clear_if(self, dropped: Tensor, gradients: Iterable[Tensor]) -> None:
        """A NaN too, which a factor of 0 would leave."""
        own = Rounding(self._kernels)  # it needs no noise, and must not shift that of the sums
        own._apply_by_device(rules.clear, [(gradient,) for gradient in gradients], dropped)

    def _narrowed(self, wide: Tensor) -> Tensor:
        wide = wide.coalesce() if wide.is_sparse else wide
        narrow = wide.bfloat16()
        pair = [each._values() if each.is_sparse else each for each in (narrow, wide)]
        self.apply(rules.assign, [pair])
        return narrow

    def _apply_by_device(
        self, rule: Rule, rows: Sequence[Sequence[Tensor]], applies: Tensor | None = None
    ) -> None:
        by_device = defaultdict(list)
        for row in rows:
            by_device[row[0].device].append(row)
        for device, alike in by_device.items():
            self.apply(rule, alike, (), None if applies is None else applies.to(device))

    def _join(self, slot: Any, gradient: Tensor | None) -> Tensor | None:
        total = slot.grad
        if gradient is None or total is None or total.dtype is not torch.bfloat16:
            return gradient
        slot.grad = None
        return self.add(total, gradient)


def _adds_in_place(total: Tensor, term: Tensor) -> bool:
    return is_dense_bf16(total) and is_dense_bf16(term) and not term.requires_grad


def is_dense_bf16(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bfloat16 and tensor.layout is torch.strided and is_plain(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are what its memory holds, unlike those of a quantized tensor."""
    return type(tensor) in _PLAIN or not hasattr(local_part(tensor), "__tensor_flatten__")
