"""A linear head and its cross-entropy, a chunk of tokens at a time.

Each chunk's logits turn into their gradient in place, so the forward can make the gradients of the
head and of its input, with no more products than the usual way takes.
"""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from halfstep._loss import rows
from halfstep._shards import is_sharded

_CPU_TOKENS, _DEVICE_TOKENS = 512, 2048  # in a chunk. Each adds to the head's whole gradient.
_FEW_CHUNKS = 4
_WIDE_BLOCK = 2**22  # how many elements change their dtype at a time


class Settings(NamedTuple):
    dtype: torch.dtype
    """Of the products."""
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    softcap: float | None = None
    scale: float = 1.0


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T + bias`, without holding those logits.

    `hidden` is `(..., width)`, and `target` is `(...)`. With `softcap`, each logit becomes
    `softcap * tanh(logit / softcap)`. The products follow autocast, and the loss is in fp32.
    """
    dtype, device_type = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if torch.is_autocast_enabled(device_type) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    settings = Settings(dtype, ignore_index, reduction, label_smoothing, softcap)
    return chunked_loss(hidden, weight, bias, target, settings)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def chunked_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, settings: Settings
) -> Tensor:
    _check(hidden, weight, bias, target, settings)
    labels = target.reshape(-1).to(hidden.device, torch.int64)
    counted = labels != settings.ignore_index
    labels = _in_range(labels.where(counted, 0), len(weight), settings.ignore_index)
    # In fp16 small gradients survive only under the loss scale, which arrives with the backward.
    early = settings.dtype is not torch.float16 and settings.reduction != "none"
    early = early and torch.is_grad_enabled()
    tokens = hidden.reshape(-1, hidden.shape[-1])
    loss = _Loss.apply(tokens, weight, bias, labels, counted, settings, early)
    return loss.view(target.shape) if settings.reduction == "none" else loss


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        counted: Tensor,
        settings: Settings,
        early: bool,
    ) -> Tensor:
        shares = counted.to(torch.promote_types(settings.dtype, torch.float32))
        count = shares.sum()
        if settings.reduction == "mean":
            shares = shares / count.clamp(min=1)
        wanted = ctx.needs_input_grad[:3] if early else (False,) * 3
        losses, gradients = _in_chunks(hidden, weight, bias, labels, shares, settings, wanted)
        ctx.save_for_backward(hidden, weight, bias, labels, shares)
        ctx.settings, ctx.gradients = settings, gradients if early else None
        losses = losses.where(counted, 0.0)
        if settings.reduction == "none":
            return losses
        return losses.sum() / count if settings.reduction == "mean" else losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        *operands, shares = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None  # a second backward makes them anew
        if gradients is None:
            wanted = ctx.needs_input_grad[:3]
            _, gradients = _in_chunks(*operands, shares * factor, ctx.settings, wanted)  # type: ignore[call-arg]
        else:
            for gradient in gradients:
                for block in () if gradient is None else _blocks(gradient):
                    gradient[block] *= factor.view(1)  # a 0-d factor would be rounded to bf16
        return *gradients, None, None, None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    settings: Settings,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the `wanted` gradients of their sum, weighted by `shares`."""
    dtype, size = settings.dtype, _CPU_TOKENS if hidden.is_cpu else _DEVICE_TOKENS
    # Each chunk rounds a sum that is kept in 16 bits once more.
    narrow = weight.dtype is dtype and len(hidden) <= _FEW_CHUNKS * size
    dtypes = shares.dtype, dtype if narrow else shares.dtype, shares.dtype
    gradients = to_hidden, to_weight, to_bias = [
        operand.new_zeros(operand.shape, dtype=kept_as) if needed and operand is not None else None
        for operand, kept_as, needed in zip((hidden, weight, bias), dtypes, wanted, strict=True)
    ]
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    losses = torch.empty_like(shares)
    with torch.autocast(hidden.device.type, enabled=False):
        for at in range(0, len(hidden), size):
            chunk = slice(at, at + size)
            part = hidden[chunk].to(dtype)
            logits = functional.linear(part, weight, bias)
            losses[chunk] = rows.on_its_device(
                logits,
                labels[chunk],
                shares[chunk] if any(wanted) else None,
                settings.scale,
                settings.softcap,
                settings.label_smoothing,
            )
            if to_hidden is not None:
                to_hidden[chunk] = logits @ weight
            if to_weight is not None:
                _add_product(to_weight, logits.T, part)
            if to_bias is not None:
                to_bias += logits.sum(0, dtype=to_bias.dtype)
            del logits  # before the next chunk's exist
    return losses, gradients


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype is left.dtype and not total.is_cpu:  # a CPU may widen all three for this
        total.addmm_(left, right)
        return
    for block in _blocks(total):
        total[block] += left[block] @ right


def _blocks(tensor: Tensor) -> list[slice]:
    count = max(1, _WIDE_BLOCK * (1 if tensor.is_cpu else 8) // tensor.shape[1:].numel())
    return [slice(at, at + count) for at in range(0, len(tensor), count)]


def _in_range(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """An accelerator checks them as it goes, as in torch's own loss, so the host need not wait."""
    safe = labels.clamp(0, classes - 1)
    problem = (
        f"is out of range for a head of {classes} classes. Labels go from 0 to {classes - 1}, or "
        f"are {ignore_index} to be ignored. If you added tokens, resize the model's embeddings."
    )
    if not labels.is_cpu and hasattr(torch, "_assert_async"):
        torch._assert_async((safe == labels).all(), f"A label {problem}")
    elif not torch.equal(safe, labels):
        raise ValueError(f"The label {int(labels[safe != labels][0])} {problem}")
    return safe


def _check(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, settings: Settings
) -> None:
    if is_sharded(weight):
        raise ValueError(
            "weight is a shard. Call linear_cross_entropy in the forward of the module that has "
            "this weight, where it is whole."
        )
    if weight.ndim != 2 or hidden.shape != (*target.shape, weight.shape[1]):
        raise ValueError(
            "hidden must be (..., width), weight (classes, width) and target (...), not "
            f"{tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be ({len(weight)},), not {tuple(bias.shape)}.")
    if target.is_floating_point():
        raise TypeError(f"target must hold the classes' indices as integers, not {target.dtype}.")
    if settings.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {settings.reduction!r}.")
    smoothing, softcap = settings.label_smoothing, settings.softcap
    if not (isinstance(smoothing, numbers.Real) and 0 <= smoothing <= 1):
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing!r}.")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 0 < softcap < math.inf):
        raise ValueError(f"softcap must be a positive number or None, not {softcap!r}.")
