"""The heavy 16-bit kernels, each as: widen the operands, run the fp32 kernel, round the result.

16-bit hardware multiplies exactly and adds in fp32 too, so only the order of the sums differs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from halfstep_cpu_bf16 import _matmul

aten = torch.ops.aten

NARROW = (torch.bfloat16, torch.float16)

# `linear`, `matmul`, `einsum`, `conv2d`, `gru` and the like all end in these, and so do their
# derivatives. Only the ops that have a kernel of their own need to be listed.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_addmm_activation")
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward", "conv_tbc")
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
POOL = aten.max_pool2d_with_indices.default
LSTM = aten.mkldnn_rnn_layer.default
LSTM_BACKWARD = aten.mkldnn_rnn_layer_backward.default

# These take fp32 tensors beside the 16-bit ones. For the others that is the caller's error.
_MIXED = {ATTENTION, ATTENTION_BACKWARD, LSTM, LSTM_BACKWARD}

FUNCTIONAL: tuple[OpOverload, ...] = (
    *(getattr(aten, name).default for name in _PRODUCTS + _CONVOLUTIONS),
    *_MIXED,
    POOL,
)
# Each op that writes into a tensor, with its twin that returns a new one.
WRITING: dict[OpOverload, OpOverload] = {
    **{getattr(aten, name).out: getattr(aten, name).default for name in _PRODUCTS},
    **{
        getattr(aten, f"{name}_").default: getattr(aten, name).default
        for name in _PRODUCTS
        if hasattr(aten, f"{name}_")
    },
}


# Below this many multiplications, torch's slow kernel takes less time than the way around it.
TINY = 150_000
MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


def is_few_rows(op: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether it is a Linear on a few tokens, as in generation. torch has a good kernel for it."""
    if op not in MATMULS or args[-2].ndim != 2 or args[-2].shape[0] > 2:
        return False
    return args[-2].is_contiguous() and args[-1].stride(0) == 1 < args[-2].shape[1]


def accepts(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call is a 16-bit one on the CPU. torch is left to raise its own errors."""
    dtype = args[0].dtype
    if dtype not in NARROW or not args[0].is_cpu:
        return False
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.dtype is not dtype:
            return op in _MIXED
    return True


def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `op(*args, **kwargs)` gives, by way of fp32."""
    dtype = args[0].dtype
    if op not in WRITING:
        return _SPECIAL.get(op, _rounded)(op, dtype, args, kwargs)
    out = kwargs.pop("out", None)
    result = _SPECIAL.get(WRITING[op], _rounded)(WRITING[op], dtype, args, kwargs)
    if out is None:
        return args[0].copy_(result.view_as(args[0]))
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _in_fp32(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        kwargs = {name: widen(value) for name, value in kwargs.items()}
    return op(*map(widen, args), **kwargs)


def widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value


def _rounded(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    result = _in_fp32(op, args, kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype=dtype)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


def _product(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    scaled = any(factor != 1 for factor in kwargs.values())
    result = None if scaled else _matmul.product(*args[-2:], *args[:-2])
    return _rounded(op, dtype, args, kwargs) if result is None else result


def _convolution(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    """In 3D, torch's fp32 kernels keep a channels-last layout that its 16-bit ones may drop."""
    backward = op is aten.convolution_backward.default
    source, weight, _, *settings = args[backward:][:9]
    if source.ndim != 5:
        return _rounded(op, dtype, args, kwargs)
    kind = torch._C._select_conv_backend(source, weight, None, *settings)
    layout = torch._C._conv_determine_backend_memory_format(source, weight, kind)

    def narrowed(wide: Tensor | None) -> Tensor | None:
        if wide is None:
            return None
        return wide.to(dtype, memory_format=layout if wide.ndim == 5 else torch.preserve_format)

    result = _in_fp32(op, args, kwargs)
    return tuple(map(narrowed, result)) if backward else narrowed(result)


def _pool(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    """Only the channels-last kernel is vectorized. No tensor leaves here in that layout."""
    source, last = args[0], torch.channels_last
    planar = source.ndim == 4 and source.is_contiguous() > source.is_contiguous(memory_format=last)
    if not planar or source.shape[1] < 16:
        return op(*args, **kwargs)
    results = op(source.contiguous(memory_format=last), *args[1:], **kwargs)
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in results)


def _attention(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    output, logsumexp = _in_fp32(op, args, kwargs)
    return output.to(dtype), logsumexp


def _lstm(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    *outputs, workspace = _in_fp32(op, args, kwargs)
    # The workspace is bytes that hold the gates and states, and it is saved for backward.
    if workspace is not None and workspace.numel():
        workspace = workspace.view(torch.float32).to(dtype).view(torch.uint8)
    return (*(output.to(dtype) for output in outputs), workspace)


def _lstm_backward(op: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    workspace = args[-1].view(dtype).float().view(torch.uint8)
    return _rounded(op, dtype, (*args[:-1], workspace), kwargs)


_SPECIAL: dict[OpOverload, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.addmm.default: _product,
    **{getattr(aten, name).default: _convolution for name in _CONVOLUTIONS[:3]},
    ATTENTION: _attention,
    POOL: _pool,
    LSTM: _lstm,
    LSTM_BACKWARD: _lstm_backward,
}
