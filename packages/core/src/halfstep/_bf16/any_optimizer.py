"""Any optimizer on bf16 weights: each of its operations computes in fp32 and rounds stochastically.

Its `step` runs once, over all parameters, so counters and norms across parameters stay right.
Only one operation's operands are ever held in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep._bf16 import rules
from halfstep._bf16.rounding import Rounding, is_dense_bf16, is_plain
from halfstep._shards import is_sharded
from halfstep._tree import map_tensors, tensors_in

_BLOCK = 2**18
# These move or describe values, and compute none.
_EXACT = {"clone", "_to_copy", "_unsafe_view", "_local_scalar_dense", "set_", "zero_", "fill_"}


def step(optimizer: Optimizer, rounding: Rounding, *closure: Callable[[], Any]) -> Any:
    mode = _InFp32(rounding)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        mode.__exit__(None, None, None)
        try:
            with torch.compiler.set_stance("default"):
                return closure[0](*args, **kwargs)
        finally:
            mode.__enter__()

    # A step that the optimizer compiles would hide its operations.
    with torch.compiler.set_stance("force_eager"), mode:
        return optimizer.step(*[evaluate for _ in closure])


class _InFp32(TorchDispatchMode):
    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self._rounding = rounding

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name == "_to_copy" and args[0].dtype is torch.float32:
            return self._store(op(*args, **kwargs), args[0])
        tensors = tensors_in((args, kwargs))
        if (
            not any(map(_is_bf16, tensors))
            or op.namespace != "aten"
            or op.is_view
            or torch.Tag.inplace_view in op.tags
            or name in _EXACT
            or name.startswith(("new_", "_sparse_coo", "_foreach_zero"))
            or name.endswith("_like")
        ):
            return op(*args, **kwargs)
        if name.startswith(("_foreach_", "_fused_")):
            results = [self._run(op, *each) for each in _one_by_one(args, kwargs)]
            return None if results[0] is None else [result for (result,) in results]
        if torch.Tag.pointwise in op.tags and not tensors_in(kwargs):
            shaped = [tensor for tensor in tensors if tensor.ndim]
            if shaped and all(_splits_like(tensor, shaped[0]) for tensor in shaped):
                return self._run_in_blocks(op, args, kwargs, shaped[0])
        return self._run(op, args, kwargs)

    def _run_in_blocks(self, op: Any, args: Any, kwargs: Any, like: Tensor) -> Tensor:
        def block(at: int) -> Any:
            return map_tensors(lambda t: t.view(-1)[at : at + _BLOCK] if t.ndim else t, args)

        parts = [self._run(op, block(at), kwargs) for at in range(0, like.numel(), _BLOCK)]
        return args[0] if op._schema.is_mutable else torch.cat(parts).view(like.shape)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        wide = {id(t): t.float() for t in tensors if _is_bf16(t)}
        wide_args, wide_kwargs = map_tensors(lambda t: wide.get(id(t), t), (args, kwargs))
        results = op(*wide_args, **wide_kwargs)

        declared = op._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
        changed = {
            id(wide[id(t)]): self._store(t, wide[id(t)])
            for t in tensors_in(written)
            if id(t) in wide
        }
        in_fp32 = any(tensor.dtype is torch.float32 and tensor.ndim for tensor in tensors)
        largest = max(tensor.numel() for tensor in tensors)

        def narrowed(result: Tensor) -> Tensor:
            if id(result) in changed:
                return changed[id(result)]
            # A norm or a mean is small, and keeps its precision.
            if in_fp32 or result.dtype is not torch.float32 or result.numel() < largest:
                return result
            return self._store(result.bfloat16(), result)

        return map_tensors(narrowed, results)

    def _store(self, target: Tensor, value: Tensor) -> Tensor:
        if target.shape != value.shape:  # an `out=` that the operation resized
            target.resize_(value.shape)
        if is_dense_bf16(target) and target.device == value.device and is_plain(value):
            self._rounding.apply(rules.assign, [(target, value)])
        elif target.is_sparse:
            target.copy_(value.to(target.dtype))
        return target


def _is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bfloat16 and is_plain(tensor)


def _splits_like(tensor: Tensor, like: Tensor) -> bool:
    """Blocks stay in a CPU's cache, and bound the memory that a large parameter takes."""
    whole = not is_sharded(tensor) and is_plain(tensor) and tensor.layout is torch.strided
    large = tensor.is_cpu and tensor.numel() > _BLOCK
    return whole and large and tensor.shape == like.shape and tensor.is_contiguous()


def _one_by_one(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """The arguments of an operation on lists of tensors, for one tensor at a time."""

    def part(value: Any, at: int) -> Any:
        # A vector in place of a list holds one scalar for each tensor.
        listed = isinstance(value, (list, tuple)) or getattr(value, "shape", ()) == (len(args[0]),)
        return value[at : at + 1] if listed else value

    return [
        ([part(each, at) for each in args], {name: part(kwargs[name], at) for name in kwargs})
        for at in range(len(args[0]))
    ]
