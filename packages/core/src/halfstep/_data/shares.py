"""Refuses a map-style loader that holds only this rank's share, and was not declared to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Subset

from halfstep._data.failures import Failure
from halfstep._data.fingerprints import fingerprint_of
from halfstep._data.parts import LoaderParts, length_of
from halfstep._data.workers import load_apart
from halfstep._ranks.exchange import by_rank

Exchange = Callable[[Any], list[Any]]
_TELLING_OVERLAP = 32
"""Where chance would give this many common indices, it does not give half as many."""


def split_already(sign: str) -> ValueError:
    return ValueError(
        f"{sign}, so the data looks split by rank already, and to split it again would leave "
        "samples out. If each rank's loader holds its own share, use rt.prepare(loader, "
        "split=False). If every rank has all the data, build it from one seed, or pass split=True."
    )


def require_same_size(parts: LoaderParts, exchange: Exchange) -> None:
    if len(set(sizes := exchange(length_of(parts.loader.dataset)))) > 1:
        raise split_already(f"The dataset's length is {by_rank(sizes)}")


def batches_to_compare(parts: LoaderParts) -> int:
    samples = math.sqrt(_TELLING_OVERLAP * (length_of(parts.loader.dataset) or 1))
    return math.ceil(samples / (parts.batch_size or 1))


def require_same_data(parts: LoaderParts, exchange: Exchange, drawn: Sequence[list[Any]]) -> None:
    """`drawn` has the first batches that each rank's sampler drew from rank 0's random numbers."""
    dataset = parts.loader.dataset
    first, *others = (set(_flatten(each)) for each in drawn)
    size = length_of(dataset) or len(first.union(*others)) or 1
    chance = (len(first) or 1) * max(map(len, others)) / size
    telling = parts.stock or 2 * chance > _TELLING_OVERLAP or 2 * len(first) * len(drawn) > size
    if telling and any(len(first & other) < chance / 2 for other in others):
        raise split_already("Each rank's sampler draws other samples")
    one, again = (
        None if isinstance(batch, Failure) else fingerprint_of(batch)
        for batch in load_apart(parts, drawn[0][:1] * 2) or [None, None]
    )
    # A batch that differs from its own repeat is random, and only what it is made from can tell.
    repeats = all(exchange(one == again))
    chosen = fingerprint_of(_flatten(dataset.indices[:1000])) if isinstance(dataset, Subset) else 0
    mine = chosen, one if repeats else fingerprint_of(_first_items(dataset, size))
    if any(len(set(each) - {None}) > 1 for each in zip(*exchange(mine), strict=True)):
        raise split_already("The same indices give other samples on each rank")


def _first_items(holder: Any, size: int, depth: int = 3) -> list[Any]:
    """Of each sequence in a dataset that has one item for each sample."""
    if isinstance(holder, (list, tuple)) or hasattr(holder, "ndim"):
        if length_of(holder) == size:
            return [holder[:8]]
        inside = holder[:8] if isinstance(holder, tuple) else ()
    else:
        inside = tuple(getattr(holder, "__dict__", {}).values())
    return [_first_items(each, size, depth - 1) for each in inside if depth]


def _flatten(indices: Any) -> list[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(indices, (list, tuple, range)):
        return [index for each in indices for index in _flatten(each)]
    return [indices if isinstance(indices, (int, str)) else fingerprint_of(indices)]
