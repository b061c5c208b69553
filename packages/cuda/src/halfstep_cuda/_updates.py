"""Updates of bf16 weights in one launch: the table that the Triton kernel works through."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from halfstep.backends import Bf16Kernels
from halfstep_cuda import _update_kernel
from halfstep_cuda._hardware import launching_on

Row = Sequence[Tensor]

_SCALARS = 12  # their 48 bytes keep the table behind them aligned


class TritonKernels(Bf16Kernels):
    """`upload` must copy without a wait, from memory that stays as it is until the copy is done."""

    def __init__(self, device: torch.device, upload: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._device, self._upload = device, upload

    @torch.no_grad()
    def apply(
        self,
        rule: Callable[..., Any],
        rows: Sequence[Row],
        scalars: Any,
        key: int,
        applies: Tensor | None = None,
    ) -> None:
        name = rule.__name__
        dtypes = [torch.bfloat16] * len(rows[0])
        if name == "assign":
            dtypes[-1] = torch.float32
        served = name in _update_kernel.RULES and rows[0][0].device == self._device
        scalars_given = [True if applies is None else applies, *scalars]
        if served and _are_raw(rows, dtypes) and _are_contiguous(rows):  # as they nearly always are
            self._launch(name, rows, [key + at for at, _ in self.numbered(rows)], scalars_given)
            return
        with ExitStack() as write_back:
            keys, ready = [], []
            for start, row in self.numbered(rows):
                if not (served and _are_raw([row], dtypes)):
                    super().apply(rule, [row], scalars, key + start, applies)
                    continue
                keys.append(key + start)
                same_order = _are_contiguous([row]) or _is_dense_alike(row)
                ready.append(row if same_order else write_back.enter_context(self.as_vectors(row)))
            if ready:
                self._launch(name, ready, keys, scalars_given)

    def _launch(self, rule: str, rows: Sequence[Row], keys: list[int], scalars: list[Any]) -> None:
        tensors = [*chain(*rows)]
        addresses = numpy.array([*map(Tensor.data_ptr, tensors)], numpy.int64).reshape(
            len(rows), -1
        )
        sizes = numpy.array([row[0].numel() for row in rows], numpy.int64)
        blocks = -(-sizes // _update_kernel.BLOCK)
        aligned = sizes * (addresses % 16 == 0).all(1)
        table = numpy.column_stack([blocks.cumsum() - blocks, sizes, aligned, keys, addresses])
        if not blocks.any():
            return

        # Gradients move between steps, so the table is new each time. The scalars ride with it.
        on_device = {at: s for at, s in enumerate(scalars) if not getattr(s, "is_cpu", True)}
        known = numpy.zeros(_SCALARS, numpy.float32)
        known[: len(scalars)] = [0 if at in on_device else s or 0 for at, s in enumerate(scalars)]
        both = numpy.concatenate([known.view(numpy.int64), table.ravel()])
        uploaded = self._upload(torch.from_numpy(both))
        numbers = uploaded[: _SCALARS // 2].view(torch.float32)
        for at, scalar in on_device.items():
            numbers[at : at + 1].copy_(scalar)
        with launching_on(self._device):
            _update_kernel.update[(int(blocks.sum()),)](
                uploaded[_SCALARS // 2 :],
                len(rows),
                numbers,
                RULE=rule,
                COLUMNS=table.shape[1],
                BLOCK=_update_kernel.BLOCK,
                **_update_kernel.OPTIONS,
            )
        torch.autograd.graph.increment_version(tensors)


def _are_raw(rows: Sequence[Row], dtypes: list[torch.dtype]) -> bool:
    """Whether the kernel may take the tensors by their addresses. The loops all run in C."""
    tensors, width = [*chain(*rows)], len(dtypes)
    sizes = [*map(Tensor.numel, tensors)]
    return (
        {*map(type, tensors)} <= {Tensor, nn.Parameter}
        and [*map(attrgetter("dtype"), tensors)] == dtypes * len(rows)
        and len({*map(Tensor.get_device, tensors)}) == 1
        and all(sizes[at::width] == sizes[::width] for at in range(1, width))
    )


def _are_contiguous(rows: Sequence[Row]) -> bool:
    return all(map(Tensor.is_contiguous, chain(*rows)))


def _is_dense_alike(row: Row) -> bool:
    """As with channels last: no gaps, and the same order in memory for all."""
    strides, expected = row[0].stride(), 1
    for stride, size in sorted(zip(strides, row[0].shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return all(tensor.stride() == strides for tensor in row)
