"""Core's `cross_entropy_rows` in Triton. A program reads its row twice, and writes it once."""

import triton
import triton.language as tl

BLOCK = 8192
OPTIONS = {"num_warps": 16}


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    shares: tl.tensor,
    losses: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    smoothing: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`shares`, `softcap` and `smoothing` may be None."""
    index = tl.program_id(0).to(tl.int64)
    row, label = logits + index * CLASSES, tl.load(labels + index)
    peak, total, plain_sum = -3.0e38, 0.0, 0.0  # a finite start, or logits of -inf would give NaN
    for start in range(0, CLASSES, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = _capped(tl.load(row + at, at < CLASSES, 0.0), scale, softcap)
        if smoothing is not None:
            plain_sum += tl.sum(values)
        values = tl.where(at < CLASSES, values, -float("inf"))
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    log_total = tl.log(total)
    expected = _capped(tl.load(row + label), scale, softcap)
    if smoothing is not None:
        expected += (plain_sum / CLASSES - expected) * smoothing
    tl.store(losses + index, peak - expected + log_total)

    if shares is not None:
        share = tl.load(shares + index) * scale
        tl.debug_barrier()  # every thread has read the label's logit before one overwrites it
        for start in range(0, CLASSES, BLOCK):
            at = start + tl.arange(0, BLOCK)
            values = _capped(tl.load(row + at, at < CLASSES, 0.0), scale, softcap)
            wanted = tl.where(at == label, 1.0, 0.0)
            if smoothing is not None:
                wanted += (1.0 / CLASSES - wanted) * smoothing
            slope = tl.exp(values - peak - log_total) - wanted
            if softcap is not None:
                slope *= 1 - (values / softcap) * (values / softcap)
            tl.store(row + at, slope * share, at < CLASSES)


@triton.jit
def _capped(logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    values = logits.to(tl.float32) * scale
    if softcap is not None:  # tanh, which is only in libdevice, and that not in the interpreter
        values = softcap * (1 - 2 / (1 + tl.exp(values * (2 / softcap))))
    return values
