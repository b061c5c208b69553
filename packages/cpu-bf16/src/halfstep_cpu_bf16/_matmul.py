"""Hands `mm` and `addmm` in bf16 to `_matmul.c`, where that is the fastest way."""

import contextlib
import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, nn

from halfstep_cpu_bf16._build import build

_ONE_THREAD_BELOW = 2**19  # multiplications
_label, _NO_LABEL = torch.autograd.profiler.record_function, contextlib.nullcontext()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """`left @ right + bias`, or None for whatever is not a plain and valid case."""
    if (kernel := _kernel()) is None or not (_is_matrix(left) and _is_matrix(right)):
        return None
    (m, k), n = left.shape, right.shape[1]
    if right.shape[0] != k or not (bias is None or (_is_raw(bias) and bias.shape == (n,))):
        return None
    result, bias = left.new_empty((m, n)), None if bias is None else bias.contiguous()
    sizes = (ctypes.c_int64 * 7)(m, n, k, *left.stride(), *reversed(right.stride()))
    threads = 1 if m * n * k < _ONE_THREAD_BELOW else torch.get_num_threads()
    pointers = [None if each is None else each.data_ptr() for each in (left, right, bias, result)]
    with _label("halfstep::mm") if torch.autograd._profiler_enabled() else _NO_LABEL:
        return None if kernel(*pointers, sizes, threads) else result


def is_in_use() -> bool:
    return _kernel() is not None


def _is_matrix(tensor: Tensor) -> bool:
    return _is_raw(tensor) and tensor.ndim == 2 and 1 in tensor.stride()


def _is_raw(tensor: Tensor) -> bool:
    """Whether its values are what lies at its address."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is torch.bfloat16
        and tensor.is_cpu
        and torch._C._has_storage(tensor)
        and not tensor.is_neg()
        and tensor.numel() > 0
        and tensor.untyped_storage().data_ptr() != 0
    )


@functools.cache
def _kernel() -> Any:
    if not build().threaded:
        return None
    kernel = getattr(build().library, "matmul", None)
    if kernel is not None:
        kernel.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int]
    return kernel
