"""Runs a rule over bf16 tensors, and rounds its results stochastically.

A value between two neighbours in bf16 goes to each with a chance that grows with its nearness, so
that on average nothing is lost. The noise is a hash of a key and the element's position. It draws
on no generator, so replicas agree, and a resumed run repeats it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep._bf16 import rules

Rule = Callable[..., tuple[Tensor, ...]]

_MIXERS = (0x2C1B3C6D, 0x297A2D39)
_CPU_BLOCK, _DEVICE_BLOCK = 2**16, 2**24
_PROBE = 2**12 + 99


class Bf16Kernels:
    """A backend returns one from `bf16_kernels`, and may subclass it for speed.

    It works in eager blocks, or if `lazy` on whole tensors with every number as an input of the
    graph.
    """

    def __init__(self, *, lazy: bool = False) -> None:
        self._lazy = lazy

    def apply(
        self,
        rule: Rule,
        rows: Sequence[Sequence[Tensor]],
        scalars: Any,
        key: int,
        applies: Tensor | None = None,
    ) -> None:
        """Update each row's tensors in place, unless `applies` is false.

        A row holds a rule's tensors, which have one shape. All are on one device. The elements of
        all rows are numbered in their order in memory, starting at `key`.
        """
        first: Any = key
        if self._lazy:
            device = rows[0][0].device
            first = _upload(key, torch.int32, device)
            scalars = type(scalars)(*(_upload(each, torch.float32, device) for each in scalars))
        with torch.no_grad():
            for start, row in self.numbered(rows):
                if self._lazy:
                    self._compute(rule, row, scalars, first + start, applies)
                else:
                    with self.as_vectors(row) as vectors:
                        self.update(rule, vectors, scalars, first + start, applies)

    def update(
        self, rule: Rule, vectors: Sequence[Tensor], scalars: Any, key: Any, applies: Tensor | None
    ) -> None:
        """One row, as contiguous vectors."""
        block = _CPU_BLOCK if vectors[0].is_cpu else _DEVICE_BLOCK
        for at in range(0, vectors[0].numel(), block):
            parts = [vector[at : at + block] for vector in vectors]
            self._compute(rule, parts, scalars, key + at, applies)

    @staticmethod
    def numbered(rows: Sequence[Sequence[Tensor]]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Each row, after the number that its first element adds to the key."""
        start = 0
        for row in rows:
            yield start, row
            start = (start + row[0].numel()) % 2**30

    @staticmethod
    @contextmanager
    def as_vectors(row: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The row in its first tensor's order in memory. Copies are written back afterwards."""
        if not row[0].is_contiguous():
            order = memory_order(row[0])
            row = [tensor.permute(order) for tensor in row]
        vectors = [tensor.contiguous().view(-1).detach() for tensor in row]
        yield vectors
        for tensor, vector in zip(row, vectors, strict=True):
            if not tensor.is_contiguous() and 0 not in tensor.stride():
                tensor.copy_(vector.view(tensor.shape))

    def check(self, device: torch.device) -> None:
        """Raise an ArithmeticError unless every rule gives on `device` what it does in plain torch.

        The probe has whole blocks, a remainder, an unaligned view, and an update that is skipped.
        """
        generator = torch.Generator().manual_seed(0)
        for rule, scalars, dtypes in rules.SAMPLES:
            start = torch.rand(len(dtypes), _PROBE, generator=generator, device="cpu")
            results = []
            for kernels, place in (self, device), (Bf16Kernels(), start.device):
                row = [each.to(place, kind) for each, kind in zip(start, dtypes, strict=True)]
                rows = [row, [tensor.clone()[1:] for tensor in row]]
                for applies in torch.tensor([True, False], device=place):
                    kernels.apply(rule, rows, scalars, 2**31 - 9, applies)
                results.append(torch.cat([t.cpu().float() for each in rows for t in each]))
            ours, plain = results
            # A square root may differ in its last bit, which now and then tips a rounding.
            if (ours != plain).float().mean() > 1e-3 or not ours.allclose(plain, 0.01, 1e-6):
                raise ArithmeticError(f"its {rule.__name__} differs from the plain rule")

    def reinterpret(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The same bits as another dtype of their size."""
        return tensor.view(dtype)

    def _compute(
        self, rule: Rule, row: Sequence[Tensor], scalars: Any, key: Any, applies: Tensor | None
    ) -> None:
        like = row[0]
        positions = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
        noise = _hash(positions.view(like.shape) + _as_int32(key))
        for target, value in zip(row, rule(*map(Tensor.float, row), scalars), strict=False):
            if target.dtype is torch.bfloat16:
                bits = (self.reinterpret(value, torch.int32) + noise) & -0x10000
                # Noise could carry a NaN's bits over into a number.
                value = torch.where(value.isnan(), value, self.reinterpret(bits, torch.float32))
            target.copy_(value if applies is None else torch.where(applies, value, target))


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory to the innermost."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _hash(x: Tensor) -> Tensor:
    """16 bits for each int32. Shifts see no negative number, which XLA would round to zero."""
    x = x * _MIXERS[0]
    x = (x ^ ((x & 0x7FFF8000) >> 15)) * _MIXERS[1]
    return (x & 0x7FFF8000) >> 15


def _as_int32(key: Any) -> Any:
    return key if isinstance(key, Tensor) else (key + 2**31) % 2**32 - 2**31


def _upload(number: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A number that a graph held as a constant would compile it anew for each value."""
    if number is None or isinstance(number, Tensor):
        return number if number is None else number.to(device, dtype)
    return torch.tensor([number], dtype=dtype).to(device)[0]
