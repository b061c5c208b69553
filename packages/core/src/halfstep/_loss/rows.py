"""Cross-entropy and its gradient for one chunk of logits, as an operator of torch's.

This plain form serves every device. A backend may register a kernel for its own:
`torch.library.impl("halfstep::cross_entropy_rows", device_type, kernel)`.
"""

import torch
from torch import Tensor

_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**25  # how many logits are in fp32 at a time


def cross_entropy_rows(
    logits: Tensor,
    labels: Tensor,
    shares: Tensor | None,
    scale: float,
    softcap: float | None,
    smoothing: float,
) -> Tensor:
    """Each row's loss. With `shares`, `logits` becomes the gradient of `losses @ shares`.

    The logits are multiplied by `scale`, and then capped. Every label must be in range.
    """
    classes, wide = logits.shape[1], torch.promote_types(logits.dtype, torch.float32)
    count = max(1, (_CPU_BLOCK if logits.is_cpu else _DEVICE_BLOCK) // classes)
    losses = []
    for at in range(0, len(logits), count):
        rows = slice(at, at + count)
        values, label = logits[rows].to(wide), labels[rows, None]
        if softcap is not None:
            squashed = (values * (scale / softcap)).tanh_()
            values = squashed * softcap
        elif scale != 1:
            values = values * scale
        values = values.log_softmax(1)
        loss = values.gather(1, label)[:, 0] * (smoothing - 1)
        losses.append(loss - values.mean(1) * smoothing if smoothing else loss)
        if shares is None:
            continue
        slope = values.exp_().scatter_add_(1, label, values.new_full(label.shape, smoothing - 1))
        if smoothing:
            slope -= smoothing / classes
        if softcap is not None:
            slope *= 1 - squashed.square_()
        logits[rows] = slope.mul_(shares[rows, None] * scale)
    return torch.cat(losses)


_library = torch.library.Library("halfstep", "FRAGMENT")
_library.define(
    "cross_entropy_rows(Tensor(a!) logits, Tensor labels, Tensor? shares, float scale, "
    "float? softcap, float smoothing) -> Tensor"
)
_library.impl("cross_entropy_rows", cross_entropy_rows, "CompositeImplicitAutograd")
on_its_device = torch.ops.halfstep.cross_entropy_rows.default
