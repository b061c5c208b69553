"""Gathers a round's results so that each sample counts once."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep._data.loader import PreparedLoader
from halfstep._data.passes import Pass
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import by_rank
from halfstep._ranks.operations import concatenate, gather, gather_with


def gather_for_metrics(
    loaders: Iterable[PreparedLoader], collectives: Collectives, device: torch.device, x: Any
) -> Any:
    """`gather`, in the loader's order and without repeats, for the batch that was drawn last."""
    loaders = list(loaders)
    current = _latest(running for loader in loaders for running in loader._running)
    if current is None:
        ended = _latest(loader._ended for loader in loaders)
        if ended and ended.round.present and ended.has_repeats():
            warnings.warn(
                "gather_for_metrics was called after the loop, where it cannot drop the repeats "
                "of the last round. Call it on each batch, or use gather for other values.",
                stacklevel=3,
            )
        return gather(collectives, device, x)

    def join(name: str, parts: list[Any]) -> Any:
        scalar = isinstance(parts[0], Tensor) and not parts[0].ndim
        rows = current.real_rows()
        if rows and not scalar:
            size, real = rows
            if all(len(part) == size for part in parts):
                return _interleave(parts)[: sum(real)]
            if any(0 < count < size for count in real):
                raise ValueError(
                    f"Cannot drop the DistributedSampler's padding from {name}: the batch has "
                    f"{size} samples, but the rows number {by_rank([len(p) for p in parts])}. Pass "
                    "one row per sample, or remove the sampler: a prepared loader shards itself."
                )
        return concatenate([part for rank, part in enumerate(parts) if not current.is_filler(rank)])

    return gather_with(collectives, device, "gather_for_metrics", x, join)


def _latest(passes: Iterable[Pass | None]) -> Pass | None:
    drawn = (candidate for candidate in passes if candidate and candidate.drawn_at)
    return max(drawn, key=lambda candidate: candidate.drawn_at, default=None)


def _interleave(parts: list[Any]) -> Any:
    """Undo a DistributedSampler, which deals out single samples in turn."""
    if isinstance(parts[0], Tensor):
        return torch.stack(parts, 1).flatten(0, 1)
    return [item for row in zip(*parts, strict=True) for item in row]
