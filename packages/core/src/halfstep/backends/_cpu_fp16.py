"""Adds to the CPU's fp16 autocast the operations that a GPU's runs in fp32.

Without them `x.exp()` overflows at 12, `x.pow(2)` at 256 and a sum at 65,504, in models that train
well on a GPU. bf16 has fp32's range, and is left as torch has it.

The kernels act only while autocast's weight cache is off, as it is in a backend's autocast. Unlike
a flag of our own, that is restored when `torch.utils.checkpoint` recomputes.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from halfstep.backends._fp16_autocast import TAG

_IN_FP32 = (
    *("sum", "sum.dim_IntList", "cumsum", "cumprod", "logsumexp", "softmax.int", "log_softmax.int"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "softplus", "reciprocal", "rsqrt"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"),
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv"),
    *("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "renorm"),
    *("cosine_similarity", "dist", "pdist"),
)
# These refuse two dtypes, which they can now meet.
_IN_THE_WIDEST = ("dot", "vdot", "cross", "mv", "addmv", "index_put", "scatter_add")


@functools.cache
def complete_autocast() -> Any:
    """The result holds the kernels, which last as long as it does."""
    library = torch.library.Library("aten", "IMPL")
    try:
        key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
        _is_tracing(), torch._C._ExcludeDispatchKeyGuard, torch.compiler.config.cache_key_tag
        for name in (*_IN_FP32, *_IN_THE_WIDEST):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCPU"):
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                kernel = functools.partial(_run, op, name in _IN_FP32, key)
                library.impl(op, kernel, "AutocastCPU")
    except (AttributeError, RuntimeError, TypeError) as error:
        warnings.warn(
            f"On torch {torch.__version__}, sums, powers and exponentials stay in fp16 on the CPU, "
            f"where they can overflow ({error!r}). Use bf16, or upgrade halfstep.",
            stacklevel=2,
        )
    return library


def _run(op: Any, always: bool, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    mixed = any(isinstance(each, Tensor) and each.dtype is torch.float32 for each in args)
    with torch._C._ExcludeDispatchKeyGuard(key):
        return op(*(map(_widen, args) if (always or mixed) and _is_on() else args), **kwargs)


def _is_on() -> bool:
    if torch.get_autocast_dtype("cpu") is not torch.float16 or torch.is_autocast_cache_enabled():
        return False
    # Every trace has that cache off.
    return not _is_tracing() or TAG in torch.compiler.config.cache_key_tag


def _is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _widen(value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.dtype is torch.float16 and value.is_cpu
    return value.float() if narrow else value
