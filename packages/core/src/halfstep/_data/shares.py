"""Notices a map-style loader that holds only this rank's share, and was not declared to."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Subset

from halfstep._data.failures import Failure
from halfstep._data.fingerprints import fingerprint_of
from halfstep._data.parts import LoaderParts, length_of
from halfstep._data.workers import load_apart
from halfstep._errors import warn
from halfstep._ranks.exchange import by_rank

IF_SPLIT = "If each rank's loader holds its own share, use rt.prepare(loader, split=False)."
_TELLING_OVERLAP = 32
"""Where chance would give this many common indices, it does not give half as many."""


def check_sizes(parts: LoaderParts, exchange: Callable[[Any], list[Any]]) -> None:
    sizes = exchange(length_of(parts.loader.dataset))
    if len(set(sizes)) > 1 and not parts.split:
        raise ValueError(
            f"The dataset's length is {by_rank(sizes)}. {IF_SPLIT} If not, give every rank the "
            "whole dataset."
        )


class ShareCheck:
    """Follows the first indices that each rank's sampler draws from rank 0's random numbers."""

    def __init__(self, parts: LoaderParts, exchange: Callable[[Any], list[Any]]) -> None:
        self._parts, self._exchange = parts, exchange
        self._drawn: list[set[Any]] = [set() for _ in range(parts.world_size)]
        self.done = False

    def add(self, chunks: Sequence[list[Any]], ended: bool) -> None:
        if chunks[0] and not self._drawn[0] and self._datasets_differ(chunks[0][0]):
            self._report("The same indices give other samples on each rank")
            return
        for drawn, chunk in zip(self._drawn, chunks, strict=True):
            drawn.update(_flatten(chunk))
        first, *others = self._drawn
        size = length_of(self._parts.loader.dataset) or len(first.union(*others)) or 1
        self.done = ended or len(first) >= size or len(first) ** 2 >= _TELLING_OVERLAP * size
        # Samplers that merely shuffle in their own ways have at least as much in common as chance.
        if self.done and any(
            len(first & other) < (len(first) or 1) * len(other) / size / 2 for other in others
        ):
            self._report("Each rank's sampler draws other samples")

    def _datasets_differ(self, indices: Any) -> bool:
        dataset = self._parts.loader.dataset
        # A batch that differs from its own repeat is random, and shows nothing.
        one, again = (
            None if isinstance(batch, Failure) else fingerprint_of(batch)
            for batch in load_apart(self._parts, [indices, indices])
        )
        chosen = dataset.indices[:1000] if isinstance(dataset, Subset) else ()
        mine = one if one == again else None, fingerprint_of(_flatten(chosen))
        return any(len(set(each) - {None}) > 1 for each in zip(*self._exchange(mine), strict=True))

    def _report(self, sign: str) -> None:
        self.done = True
        message = (
            f"{sign}, so the data looks split by rank already, and to split it again leaves "
            f"samples out. {IF_SPLIT} If every rank has all the data, build it from one seed, or "
            "pass split=True."
        )
        if len(set(self._parts.lengths)) > 1:
            raise ValueError(f"The loader's length is {by_rank(self._parts.lengths)}. {message}")
        warn(message)


def _flatten(indices: Any) -> list[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(indices, (list, tuple, range)):
        return [index for each in indices for index in _flatten(each)]
    return [indices if isinstance(indices, (int, str)) else fingerprint_of(indices)]
