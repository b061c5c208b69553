"""Completes torch-xla's autocast, so that no op has fewer bits than under CUDA's.

The rules sit in the dispatcher beside torch-xla's own. So they reach the ops inside other ops and
a checkpoint's recomputation too, and they hold for every `torch.autocast("xla")` in the process.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_IN_16_BITS = """
    scaled_dot_product_attention convolution addmv addr mv linalg_vecdot linalg_multi_dot
    chain_matmul lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
_IN_FP32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus
    pow.Tensor_Tensor pow.Scalar sum sum.dim_IntList cumsum cumprod logsumexp
    layer_norm native_layer_norm group_norm norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim
    nuclear_norm nuclear_norm.dim linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    renorm dist pdist cosine_similarity huber_loss poisson_nll_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_IN_THE_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""
# CUDA's kernels add these up in fp32. XLA adds in the input's dtype, and bf16 stalls at 256 terms.
_SUMMED_IN_FP32 = """
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
"""
# torch-xla would narrow their fp32 inputs.
_LEFT_ALONE = "relu max_pool2d"

_library = torch.library.Library("aten", "IMPL", "AutocastXLA")


@functools.cache
def complete() -> None:
    for rule, names in (
        (_in_16_bits, _IN_16_BITS),
        (_in_fp32, _IN_FP32),
        (_in_the_widest, _IN_THE_WIDEST),
        (_summed_in_fp32, _SUMMED_IN_FP32),
    ):
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _library.impl(name, functools.partial(rule, op))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _LEFT_ALONE.split():
            _library.impl(name, torch.library.fallthrough_kernel)


def _in_16_bits(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run(op, torch.get_autocast_dtype("xla"), args, kwargs)


def _in_fp32(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run(op, None if kwargs.get("dtype") else torch.float32, args, kwargs)


def _in_the_widest(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtypes = {leaf.dtype for leaf in pytree.tree_leaves((args, kwargs)) if _is_castable(leaf)}
    return _run(op, torch.float32 if len(dtypes) > 1 else None, args, kwargs)


def _summed_in_fp32(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run(op, torch.float32, args, kwargs).to(args[0].dtype)


def _run(op: Callable[..., Any], dtype: torch.dtype | None, args: Any, kwargs: Any) -> Any:
    with torch.autocast("xla", enabled=False):
        if dtype is not None:
            args, kwargs = pytree.tree_map_only(_is_castable, lambda t: t.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _is_castable(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == "xla"
        and value.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )
