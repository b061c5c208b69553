"""Gives parameters the dtype that `Runtime(weights=...)` asks for."""

import re
from collections.abc import Collection, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from halfstep._bf16.rounding import is_plain
from halfstep._errors import HalfstepError, warn
from halfstep._precision import Precision, parse_precision
from halfstep._runtime.keep_fp32 import HALF_DTYPES, kept_modules
from halfstep._shards import is_sharded
from halfstep.backends._repair import adopt

Weights = Literal["fp32", "bf16", "keep"]

_NO_FP16 = (
    "fp16's range is too narrow for unscaled gradients and their squares, which become 0. Use "
    "weights='fp32' with precision='fp16', or bf16 for both."
)


def parse_weights(value: object) -> Weights:
    if isinstance(value, str) and value == "keep":
        return "keep"
    try:
        named = parse_precision(value)
    except ValueError:
        named = None
    if named == "fp16":
        raise ValueError(f"Weights cannot be kept in fp16: {_NO_FP16}")
    if named not in ("fp32", "bf16") or value is None:
        raise ValueError(f"weights must be 'fp32', 'bf16' or 'keep', not {value!r}.")
    return "fp32" if named == "fp32" else "bf16"


def check_precision(weights: Weights, precision: Precision) -> None:
    reasons = {
        "fp16": "computing in fp16 would keep bf16's coarse steps and lose its range",
        "fp32": "without autocast, they would meet fp32 inputs that no layer accepts",
    }
    if weights == "bf16" and precision in reasons:
        raise ValueError(
            f"weights='bf16' cannot go with precision='{precision}': {reasons[precision]}. "
            "Pass precision='bf16', or leave weights out."
        )


def refuse_fp16(parameters: Iterable[Tensor]) -> None:
    if any(p.requires_grad and p.dtype is torch.float16 for p in parameters):
        raise ValueError(f"weights='keep' cannot train fp16 parameters: {_NO_FP16}")


def explain_mixed_dtypes(error: RuntimeError) -> None:
    """Raise with the fix, if an operation that autocast does not cover has met two dtypes."""
    if type(error) is RuntimeError and re.search("BFloat16|mixed dtype", str(error)):
        raise HalfstepError(
            f"{error}\nWith weights='bf16', the model's own code may meet bf16 weights and fp32 "
            "values in one operation. Name that module in Runtime(keep_fp32=...), or cast there."
        ) from error


def upcast_trainable(
    parameters: Iterable[Tensor],
    module: nn.Module | None = None,
    dtypes: Collection[torch.dtype] = HALF_DTYPES,
) -> None:
    """Give those that train 32 bits, since 16 round small updates away."""
    narrow = {p for p in parameters if p.requires_grad and p.dtype in dtypes}
    if not narrow:
        return
    dtype = next(iter(narrow)).dtype
    for layer in module.modules() if module is not None else ():
        # A norm's statistics must match its weights.
        if not narrow.isdisjoint(layer.parameters(recurse=False)):
            _widen_buffers(layer)
    _convert(dict.fromkeys(narrow, torch.float32), module)
    warn(
        f"Upcast {len(narrow)} trainable parameters from {dtype} to fp32, since 16 bits round "
        "small updates away. Frozen parameters keep their dtype."
        + " Runtime(weights='bf16') trains in half the memory."
        * (dtype is torch.bfloat16)
    )


def keep_in_bf16(module: nn.Module, keep_fp32: Collection[str]) -> None:
    """All but `keep_fp32` modules, norms with statistics, and scalars."""
    tracking = [layer for layer in module.modules() if _has_statistics(layer)]
    for layer in tracking:
        _widen_buffers(layer)
    exempt = (*tracking, *kept_modules(module, keep_fp32))
    wide = {p for layer in exempt for p in layer.parameters(recurse=False)}
    wanted = {
        p: torch.float32 if p in wide or _is_scalar(p) else torch.bfloat16
        for p in module.parameters()
        if p.dtype in (torch.float32, *HALF_DTYPES) and is_plain(p)
    }
    _convert({p: dtype for p, dtype in wanted.items() if p.dtype is not dtype}, module)
    for layer in module.modules():
        is_norm = isinstance(layer, (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm))
        if is_norm and _match_weight not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_match_weight)


def _match_weight(norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Not every autocast covers norms, and their kernels refuse an input wider than the weight."""
    if args and norm.weight is not None and norm.weight.dtype is torch.bfloat16:
        return (args[0].to(torch.bfloat16), *args[1:])
    return None


def _has_statistics(layer: nn.Module) -> bool:
    """A norm's running variance, or the vectors of a spectral norm in either of torch's forms."""
    if isinstance(layer, nn.utils.parametrize.ParametrizationList):
        return any(map(_has_statistics, layer))
    return any(name == "running_var" or name.endswith("_u") for name in layer._buffers)


def _is_scalar(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.ndim == 0


def _widen_buffers(layer: nn.Module) -> None:
    for buffer in layer.buffers(recurse=False):
        if buffer.dtype in HALF_DTYPES:
            buffer.data = buffer.data.float()


def _convert(dtypes: dict[Any, torch.dtype], module: nn.Module | None) -> None:
    """In place, but for a sharded parameter, which is replaced in the module."""
    replaced: dict[Tensor, Tensor] = {}
    for parameter, dtype in dtypes.items():
        gradient, new = parameter.grad, parameter
        if is_sharded(parameter):
            new = nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad)
            replaced[parameter] = new
        else:
            parameter.grad = None
            parameter.data = parameter.data.to(dtype)
        new.grad = None if gradient is None else gradient.to(dtype)
    if module is not None:
        adopt(module, replaced)
