"""Updates of bf16 weights, by the C kernels in `_updates.c`."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.backends import Bf16Kernels

_ARGUMENTS = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint32, ctypes.c_int)


class CKernels(Bf16Kernels):
    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self._library = library

    def update(
        self,
        rule: Callable[..., Any],
        vectors: Sequence[Tensor],
        scalars: Any,
        key: Any,
        applies: Tensor | None,
    ) -> None:
        kernel = getattr(self._library, rule.__name__, None)
        last = torch.float32 if rule.__name__ == "assign" else torch.bfloat16
        dtypes = [torch.bfloat16] * (len(vectors) - 1) + [last]
        fits = all(
            type(vector) is Tensor
            and (vector.dtype, vector.is_cpu, vector.shape) == (dtype, True, vectors[0].shape)
            for vector, dtype in zip(vectors, dtypes, strict=True)
        )
        if kernel is None or not fits:
            super().update(rule, vectors, scalars, key, applies)
        elif applies is None or applies:
            kernel.argtypes, kernel.restype = _ARGUMENTS, None
            pointers = (ctypes.c_void_p * len(vectors))(*(each.data_ptr() for each in vectors))
            floats = (ctypes.c_float * len(scalars))(*(float(each or 0) for each in scalars))
            kernel(pointers, floats, vectors[0].numel(), key % 2**32, torch.get_num_threads())
            torch.autograd.graph.increment_version(vectors)
