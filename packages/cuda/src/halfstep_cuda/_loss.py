"""The fused loss's pass over a chunk of logits, in one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.backends import cross_entropy_rows as plain_rows
from halfstep_cuda import _loss_kernel
from halfstep_cuda._hardware import launching_on


def cross_entropy_rows(
    logits: Tensor,
    labels: Tensor,
    shares: Tensor | None,
    scale: float,
    softcap: float | None,
    smoothing: float,
) -> Tensor:
    if logits.dtype is torch.float64 or not logits.is_contiguous():
        return plain_rows(logits, labels, shares, scale, softcap, smoothing)
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    with launching_on(logits.device):
        _loss_kernel.cross_entropy[(len(logits),)](
            logits,
            labels.contiguous(),
            None if shares is None else shares.contiguous(),
            losses,
            scale,
            softcap,
            smoothing or None,
            CLASSES=logits.shape[1],
            BLOCK=_loss_kernel.BLOCK,
            **_loss_kernel.OPTIONS,
        )
    return losses


def probe(move: Callable[[Tensor], Tensor]) -> None:
    """Raise unless it gives what the plain form does, with every option on."""
    classes, generator = _loss_kernel.BLOCK + 99, torch.Generator().manual_seed(0)
    plain = torch.randn(2, classes, generator=generator, device="cpu").bfloat16()
    given = plain.new_tensor([3, classes - 1], dtype=torch.int64), plain[:, 0].float()
    ours, labels, shares = (move(each.clone()) for each in (plain, *given))
    losses = cross_entropy_rows(ours, labels, shares, 2.0, 5.0, 0.1).cpu()
    same_losses = losses.allclose(plain_rows(plain, *given, 2.0, 5.0, 0.1), rtol=1e-4)
    if not (same_losses and ours.cpu().float().allclose(plain.float(), 0.02, 1e-7)):
        raise ArithmeticError("it differs from the plain form")
