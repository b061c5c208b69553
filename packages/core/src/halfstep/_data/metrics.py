"""Gathers a round's results so that each sample counts once."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep._data.loader import PreparedLoader
from halfstep._data.passes import Pass
from halfstep._errors import warn
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import by_rank, exchange
from halfstep._ranks.gather import Gather
from halfstep._ranks.leaves import is_samples
from halfstep._ranks.lists import ListFacts, holds_results, lists_in


@dataclasses.dataclass
class _Calls:
    """The calls during one pass. The n-th call of each round is taken to gather the same things."""

    drawn_at: int = 0
    in_round: int = 0
    results: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    """The lists that held one result per sample, by call and path."""
    fields: set[tuple[int, str, int]] = dataclasses.field(default_factory=set)
    """Those that did not, with their lengths."""

    def read(
        self, name: str, held: list[tuple[ListFacts, int | None]], current: Pass | None
    ) -> bool | None:
        """Whether that list holds results, given each rank's and the size of its batch."""
        key, length = (self.in_round, name), held[0][0].length
        earlier = False if (*key, length) in self.fields else key in self.results or None
        # A stream's batches are not counted, but they are full until it nears its end.
        full = current.parts.batch_size if current and earlier is None else None
        if current and current.round.last and any(facts.length != full for facts, _ in held):
            full = None
        reading = holds_results([(facts, samples or full) for facts, samples in held], earlier)
        if reading:
            self.results.add(key)
        elif reading is not None:
            self.fields.add((*key, length))
        return reading


class Metrics:
    def __init__(self, collectives: Collectives, device: torch.device) -> None:
        self._collectives, self._device = collectives, device
        self._calls: weakref.WeakKeyDictionary[Pass, _Calls] = weakref.WeakKeyDictionary()

    def gather(self, loaders: Iterable[PreparedLoader], x: Any, pad: float | None) -> Any:
        """`gather`, in the loader's order and without repeats, for the batch drawn last."""
        loaders = list(loaders)
        current = _latest(running for loader in loaders for running in loader._running)
        if current is None:
            ended = _latest(loader._ended for loader in loaders)
            if ended and ended.round.present and ended.has_repeats():
                warn(
                    "gather_for_metrics was called after the loop, where it cannot drop the "
                    "repeats of the last round. Call it on each batch, or use gather for other "
                    "values."
                )
        gather = _WithoutRepeats(self._collectives, self._device, pad, current=current)
        results = self._lists_of_results(x, current)
        return gather.run(x, lambda name, tree: name in results or is_samples(name, tree))

    def _lists_of_results(self, x: Any, current: Pass | None) -> set[str]:
        calls = self._calls.setdefault(current, _Calls()) if current else _Calls()
        if current and current.drawn_at != calls.drawn_at:
            calls.drawn_at, calls.in_round = current.drawn_at, 0
        calls.in_round += 1
        present = current is None or current.round.present[self._collectives.rank]
        own = lists_in(x), current and current.round.samples, present
        reports = exchange(self._collectives, _WithoutRepeats.operation, own)
        ranks = [(lists, samples) for lists, samples, _ in reports]
        if current:  # A rank whose sample raised has a filler that the others do not know of.
            current.round.present = [present for *_, present in reports]
        results: set[str] = set()
        for name in dict.fromkeys(name for lists, _ in ranks for name in lists):
            if name.startswith(tuple(f"{outer}[" for outer in results)):
                continue
            held = [(lists[name], samples) for lists, samples in ranks if name in lists]
            if reading := calls.read(name, held, current):
                results.add(name)
            elif reading is None and len(ranks) > 1:
                warn(
                    f"gather_for_metrics cannot tell whether the list {name} holds one result per "
                    "sample, so it joins each member with the other ranks'. If that is meant, pass "
                    "a tuple. If not, stack the results, or turn their tensors into NumPy arrays."
                )
        return results


@dataclasses.dataclass(kw_only=True)
class _WithoutRepeats(Gather):
    current: Pass | None
    operation = "gather_for_metrics"

    def join(self, name: str, parts: list[Any]) -> Any:
        if (current := self.current) is None:
            return super().join(name, parts)
        scalar = isinstance(parts[0], Tensor) and not parts[0].ndim
        rows = current.real_rows()
        if rows and not scalar:
            size, real = rows
            if all(len(part) == size for part in parts):
                return self._interleave(parts)[: sum(real)]
            if any(0 < count < size for count in real):
                raise ValueError(
                    f"Cannot drop the DistributedSampler's padding from {name}: the batch has "
                    f"{size} samples, but the rows number {by_rank([len(p) for p in parts])}. Pass "
                    "one row per sample, or remove the sampler: a prepared loader shards itself."
                )
        kept = [part for rank, part in enumerate(parts) if not current.is_filler(rank)]
        return super().join(name, kept) if kept else super().join(name, parts)[:0]

    def _interleave(self, parts: list[Any]) -> Any:
        """Undo a DistributedSampler, which deals out single samples in turn."""
        if isinstance(parts[0], Tensor):
            return torch.stack(self.padded(parts), 1).flatten(0, 1)
        return [item for row in zip(*parts, strict=True) for item in row]


def _latest(passes: Iterable[Pass | None]) -> Pass | None:
    drawn = (candidate for candidate in passes if candidate and candidate.drawn_at)
    return max(drawn, key=lambda candidate: candidate.drawn_at, default=None)
