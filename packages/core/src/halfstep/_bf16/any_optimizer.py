"""Any optimizer on bf16 weights: each of its operations computes in fp32 and rounds stochastically.

Its `step` runs once, over all parameters, so counters and norms across parameters stay right.
Only one operation's operands are ever held in fp32. The optimizer is told that its tensors are in
fp32, as they are for every operation, since some take an epsilon or a kernel from the dtype.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep._bf16 import rules
from halfstep._bf16.rounding import Rounding, is_dense_bf16, is_plain
from halfstep._errors import HalfstepError
from halfstep._shards import is_sharded
from halfstep._tree import map_tensors, tensors_in

_BLOCK = 2**18
_DTYPE = inspect.getattr_static(Tensor, "dtype").__get__
_COLLECTIVES = "c10d", "_c10d_functional"
# These move or describe values, and compute none.
_EXACT = {"clone", "_to_copy", "_unsafe_view", "_local_scalar_dense", "set_", "zero_", "fill_"}


def step(
    optimizer: Optimizer, rounding: Rounding, /, *closure: Callable[[], Any], **keywords: Any
) -> Any:
    arithmetic, modes = _InFp32(rounding), ExitStack()

    def enter() -> ExitStack:
        # A step that the optimizer compiles would hide its operations.
        for each in torch.compiler.set_stance("force_eager"), _SeenAsFp32(optimizer), arithmetic:
            modes.enter_context(each)
        return modes

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        modes.close()
        try:
            return closure[0](*args, **kwargs)
        finally:
            enter()

    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    memory = {p: p.data for p in parameters if is_dense_bf16(p) and not is_sharded(p)}
    witness = min((p for p in memory if p.grad is not None), key=Tensor.numel, default=None)
    before = None if witness is None else witness.detach().clone()
    # torch sorts lists by their true dtype, and here they run one tensor at a time anyway.
    listing = [group for group in optimizer.param_groups if group.get("foreach")]
    try:
        for group in listing:
            group["foreach"] = False
        with enter():
            result = optimizer.step(*[evaluate for _ in closure], **keywords)
    finally:
        for group in listing:
            group["foreach"] = True
    for parameter, own in memory.items():
        if parameter.dtype is not torch.bfloat16:  # after `parameter.data = ...`
            parameter.data = arithmetic.store(own, parameter.data.float())
    if (
        not arithmetic.has_stored
        and before is not None
        and not torch.equal(memory[witness], before)
    ):
        raise _own_kernels(optimizer)
    return result


def _own_kernels(optimizer: Optimizer) -> HalfstepError:
    return HalfstepError(
        f"{type(optimizer).__name__} writes to the weights' memory with kernels of its own, whose "
        "results halfstep cannot round stochastically. Leave weights='bf16' out, or pass "
        "weights='keep' if it takes care of bf16 by itself."
    )


class _SeenAsFp32(TorchFunctionMode):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DTYPE and _is_bf16(args[0]):
            return torch.float32
        if func is Tensor.data_ptr and _is_bf16(args[0]):
            raise _own_kernels(self._optimizer)
        if func is Tensor.__setitem__ and isinstance(args[2], float) and _is_bf16(args[0]):
            args = *args[:2], torch.tensor(args[2], device="cpu")  # which torch would round first
        return func(*args, **(kwargs or {}))


class _InFp32(TorchDispatchMode):
    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self._rounding, self.has_stored = rounding, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name == "_to_copy" and args[0].dtype is torch.float32:
            return self.store(op(*args, **kwargs), args[0])
        tensors = tensors_in((args, kwargs))
        if (
            not any(map(_is_bf16, tensors))
            or (op.namespace != "aten" and not op._schema.is_mutable)
            or op.namespace in _COLLECTIVES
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
            id(wide[id(t)]): self.store(t, wide[id(t)])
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
            return self.store(result.bfloat16(), result)

        return map_tensors(narrowed, results)

    def store(self, target: Tensor, value: Tensor) -> Tensor:
        self.has_stored = True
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
