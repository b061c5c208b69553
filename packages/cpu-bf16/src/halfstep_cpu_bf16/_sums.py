"""Backward kernels that torch's CPU build sums in 16 bits, made to sum in fp32.

A bf16 total stops growing after 256 equal terms. Over 4,096 tokens, the gradients of a LayerNorm's
weights and of a frequent token's embedding come out about half wrong. GPUs sum these in fp32.

It borrows one more dispatch key that torch leaves empty, which is on only during a backward.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from halfstep_cpu_bf16 import _dispatch
from halfstep_cpu_bf16._dynamo import hide_from_dynamo
from halfstep_cpu_bf16._kernels import NARROW, aten, widen

_C: Any = torch._C
_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._parse_dispatch_key(_NAME)
_ONLY, _BELOW = _C.DispatchKeySet(_KEY), _C._dispatch_keyset_full_after(_KEY)
_include = _C._dispatch_tls_set_dispatch_key_included


@functools.cache
def in_fp32() -> AbstractContextManager[None]:
    _dispatch.borrow(_NAME, {op: functools.partial(_at_key, op) for op in _KERNELS})
    return _KeyOn()


class _KeyOn:
    """It holds no state, so one serves every thread. A small model's step feels torch's guard."""

    def __enter__(self) -> None:
        _include(_KEY, True)

    def __exit__(self, *_: object) -> None:
        _include(_KEY, False)


@hide_from_dynamo
def _at_key(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype not in NARROW or not args[0].is_cpu or type(args[0]) is not Tensor:
        return op.redispatch(keys & _BELOW, *args, **kwargs)
    with _C._ExcludeDispatchKeyGuard(_ONLY):
        return _KERNELS[op](op, *args, **kwargs)


def _layer_norm(op: OpOverload, *args: Any) -> Any:
    _, source, _, _, _, weight, bias, wanted = args
    if not any(wanted[1:]):
        return op(*args)
    pairs = zip(op(*map(widen, args)), (source, weight, bias), strict=True)
    return tuple(None if wide is None else wide.to(like.dtype) for wide, like in pairs)


def _embedding(
    op: OpOverload, gradient: Tensor, indices: Tensor, rows: int, padding: int, by_count: bool
) -> Tensor:
    """Only the rows in use are ever in fp32."""
    used, positions = indices.unique(return_inverse=True)
    sums = op(gradient.float(), positions, len(used), -1, by_count)
    table = gradient.new_zeros(rows, gradient.shape[-1])
    table.index_copy_(0, used.long(), sums.to(table.dtype))
    if padding >= 0:
        table[padding] = 0
    return table


def _embedding_bag(op: OpOverload, *args: Any) -> Tensor:
    return op(*map(widen, args)).to(args[0].dtype)


def _index(op: OpOverload, target: Tensor, indices: Any, values: Tensor, *options: bool) -> Tensor:
    """What the backward of `table[indices]` calls."""
    accumulates = options[:1] == (True,)
    if not accumulates or values.dtype is not target.dtype:
        return op(target, indices, values, *options)
    return target.copy_(op(target.float(), indices, values.float(), *options))


_KERNELS: dict[OpOverload, Any] = {
    aten.native_layer_norm_backward.default: _layer_norm,
    aten.embedding_dense_backward.default: _embedding,
    aten._embedding_bag_dense_backward.default: _embedding_bag,
    aten._index_put_impl_.default: _index,
}
