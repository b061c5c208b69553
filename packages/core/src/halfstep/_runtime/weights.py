"""Gives parameters the dtype that `Runtime(weights=...)` asks for."""

import re
from collections.abc import Collection, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.swa_utils import AveragedModel

from halfstep._bf16.rounding import is_plain
from halfstep._declared import declared_fp32
from halfstep._errors import HalfstepError, warn
from halfstep._precision import Precision, parse_precision
from halfstep._runtime.keep_fp32 import HALF_DTYPES, kept_modules
from halfstep._shards import is_sharded
from halfstep.backends._repair import adopt

Weights = Literal["fp32", "bf16", "keep"]

_WITH_STATISTICS = next(c for c in nn.BatchNorm1d.__mro__ if issubclass(nn.InstanceNorm1d, c))
_NORMS = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _WITH_STATISTICS
"""Their kernels want weight and bias in one dtype."""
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


def refuse_narrow_average(candidate: object) -> None:
    tensors = candidate.parameters() if isinstance(candidate, AveragedModel) else ()
    if any(tensor.dtype in HALF_DTYPES for tensor in tensors):
        raise ValueError(
            "This AveragedModel has 16 bits, which round its small steps away, so it would stop "
            "moving. Use rt.average(model, decay=...), which is in fp32."
        )


def changes_of_dtype(
    module: nn.Module, weights: Weights, trained: set[Tensor], keep_fp32: Collection[str]
) -> dict[Tensor, torch.dtype]:
    """For the parameters that train, and for what must have one dtype with them."""
    if weights == "keep":
        return {}
    wide = declared_fp32(module, torch.bfloat16)
    wide |= {p for layer in kept_modules(module, keep_fp32) for p in layer.parameters()}
    for layer in module.modules():
        own = [*layer.parameters(recurse=False)]
        if trained.isdisjoint(own):
            continue
        is_norm = isinstance(layer, _NORMS)
        beside_fp32 = is_norm and any(p.dtype is torch.float32 and p not in trained for p in own)
        if weights == "fp32" or beside_fp32 or _has_statistics(layer):
            wide.update(p for p in own if p in trained or is_norm)
            if any(p.dtype in HALF_DTYPES for p in own):
                wide.update(layer.buffers(recurse=False))
    wanted = {p: torch.float32 if _is_scalar(p) else torch.bfloat16 for p in trained}
    wanted |= dict.fromkeys(wide, torch.float32)
    return {
        tensor: dtype
        for tensor, dtype in wanted.items()
        if tensor.dtype in {torch.float32, *HALF_DTYPES} - {dtype} and is_plain(tensor)
    }


def upcast(parameters: Iterable[Tensor], weights: Weights) -> None:
    """For an optimizer's parameters that belong to no model."""
    narrow = {"fp32": HALF_DTYPES, "bf16": (torch.float16,), "keep": ()}[weights]
    convert(
        {p: torch.float32 for p in parameters if p.requires_grad and p.dtype in narrow}, weights
    )


def convert(
    dtypes: dict[Tensor, torch.dtype], weights: Weights, module: nn.Module | None = None
) -> None:
    """In place, but for a sharded parameter, which is replaced in the module."""
    if weights == "fp32" and (narrow := [p.dtype for p in dtypes if p.requires_grad]):
        warn(
            f"Upcast {len(narrow)} trainable parameters from {narrow[0]} to fp32, since 16 bits "
            "round small updates away. Frozen parameters keep their dtype."
            + " Runtime(weights='bf16') trains in half the memory."
            * (torch.bfloat16 in narrow)
        )
    replaced: dict[Tensor, Tensor] = {}
    for tensor, dtype in dtypes.items():
        gradient, new = tensor.grad, tensor
        if is_sharded(tensor):
            new = replaced[tensor] = nn.Parameter(tensor.detach().to(dtype), tensor.requires_grad)
        else:
            tensor.grad = None
            tensor.data = tensor.data.to(dtype)
        new.grad = None if gradient is None else gradient.to(dtype)
    if module is not None:
        adopt(module, replaced)


def match_norms_inputs(module: nn.Module) -> None:
    for layer in module.modules():
        is_plain_norm = isinstance(layer, _NORMS) and not _has_statistics(layer)
        if is_plain_norm and _match_weight not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_match_weight)


def _match_weight(norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Not every autocast covers norms, and their kernels refuse an input wider than the weight."""
    if args and norm.weight is not None and norm.weight.dtype is torch.bfloat16:
        return (args[0].to(torch.bfloat16), *args[1:])
    return None


def _has_statistics(layer: nn.Module) -> bool:
    """A norm's running variance, or the vectors of a spectral norm in either of torch's forms."""
    parts = list(layer) if isinstance(layer, nn.utils.parametrize.ParametrizationList) else [layer]
    kinds = _WITH_STATISTICS, SpectralNorm, getattr(nn.utils.parametrizations, "_SpectralNorm", ())
    return any(isinstance(each, kinds) for each in (*parts, *layer._forward_pre_hooks.values()))


def _is_scalar(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.ndim == 0
