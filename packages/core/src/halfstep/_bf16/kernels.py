"""Runs a rule over bf16 tensors, and rounds its results stochastically.

A value between two neighbours in bf16 goes to each with a chance that grows with its nearness, so
that on average nothing is lost. The noise is a hash of a key and the element's position. It draws
on no generator, so replicas agree, and a resumed run repeats it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep._errors import warn

Rule = Callable[..., tuple[Tensor, ...]]

_MIXERS = (0x2C1B3C6D, 0x297A2D39)
_CPU_BLOCK, _DEVICE_BLOCK = 2**16, 2**24


class Bf16Kernels:
    """A backend returns one from `bf16_kernels`, and may subclass it for speed.

    It works in eager blocks, through `torch.compile` if `compile`, and if `lazy` on whole tensors
    with every number as an input of the graph.
    """

    def __init__(self, *, compile: bool = False, lazy: bool = False) -> None:
        self._compile, self._lazy = compile, lazy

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
        device = rows[0][0].device
        first: Any = key
        if self._lazy or self._compile:
            first = self._upload(key, torch.int32, device)
            uploaded = [self._upload(each, torch.float32, device) for each in scalars]
            scalars = type(scalars)(*uploaded)
        start = 0
        with torch.no_grad():
            for row in rows:
                if self._lazy:
                    self._compute(rule, row, scalars, first + start, applies)
                else:
                    for vectors in _as_vectors(row):
                        self.update(rule, vectors, scalars, first + start, applies)
                start = (start + row[0].numel()) % 2**30

    def update(
        self, rule: Rule, vectors: Sequence[Tensor], scalars: Any, key: Any, applies: Tensor | None
    ) -> None:
        """One row, as contiguous vectors."""
        size = vectors[0].numel()
        if self._compile and size > 1:
            from torch._dynamo import config, exc

            try:
                with config.patch(recompile_limit=64):  # one function serves every rule
                    return _compiled()(self, rule, vectors, scalars, key, applies)
            except exc.TorchDynamoException as error:
                self._compile = False
                reason = str(error).strip().splitlines()[0]
                warn(f"Updates of bf16 weights run uncompiled, which is slower: {reason}")
        block = _CPU_BLOCK if vectors[0].is_cpu else _DEVICE_BLOCK
        for at in range(0, size, block):
            parts = [vector[at : at + block] for vector in vectors]
            self._compute(rule, parts, scalars, key + at, applies)
        return None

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

    def _upload(self, number: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """A number that a graph held as a constant would compile it anew for each value."""
        if number is None or isinstance(number, Tensor):
            return number if number is None else number.to(device, dtype)
        if self._lazy:
            return torch.tensor([number], dtype=dtype).to(device)[0]
        return torch.full((), number, dtype=dtype, device=device)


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


def _as_vectors(row: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields the row once, in the first tensor's order in memory, and then writes back copies."""
    if not row[0].is_contiguous():
        order = memory_order(row[0])
        row = [tensor.permute(order) for tensor in row]
    vectors = [tensor.contiguous().view(-1).detach() for tensor in row]
    yield vectors
    for tensor, vector in zip(row, vectors, strict=True):
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            tensor.copy_(vector.view(tensor.shape))


@functools.cache
def _compiled() -> Callable[..., None]:
    return torch.compile(Bf16Kernels._compute, dynamic=True)
