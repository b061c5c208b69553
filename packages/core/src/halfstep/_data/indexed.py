"""A pass over a map-style dataset: the ranks agree on the indices, and each loads only its own."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from halfstep._data.failures import Failure, attempts
from halfstep._data.fingerprints import fingerprint_of
from halfstep._data.generators import mix
from halfstep._data.parts import length_of
from halfstep._data.passes import Dealt, Pass, Round, mark_last
from halfstep._data.shares import ShareCheck, check_sizes
from halfstep._data.workers import load_apart
from halfstep._errors import HalfstepError

_MOST_ROUNDS_AHEAD = 64
_SPARE_SAMPLES = 8


class IndexedPass(Pass):
    _borrowed: Any = None
    """Another rank's batch, if this one's share is empty."""

    def deal(self) -> Dealt:
        loader, sampler = self.parts.loader, self.parts.samplers[0]
        if not self.split and self.parts.world_size > 1:
            check_sizes(self.parts, self.exchange)
            self.parts.agree_on_length(self.exchange)
        with self.randomness.active():
            indices = iter(sampler)
            self.workers.draw_seed()
            if loader.num_workers:
                indices = iter(sampler)  # As torch does, and a sampler may draw each time.
        dealt = mark_last(self._index_rounds(indices))
        ordered: collections.deque[tuple[Round, Any]] = collections.deque()
        base = self._worker_seed()

        def orders() -> Iterator[Any]:
            for round_, mine in dealt:
                round_.samples = length_of(mine)
                ordered.append((round_, mine))
                place = round_.position - sum(round_.present) + self.rank
                yield self._order(mine, base + place) if loader.num_workers else mine

        return self._loaded(self.workers.start(orders(), mix(base, self.rank)), ordered)

    def _loaded(
        self, batches: Iterator[Any], ordered: collections.deque[tuple[Round, Any]]
    ) -> Dealt:
        sound: list[Any] = []
        for batch in attempts(batches, bool(self.parts.loader.num_workers)):
            if not ordered:
                raise batch.take()  # The sampler's own error.
            round_, indices = ordered.popleft()
            if type(batch) is not Failure:
                sound = [indices]
                yield round_, batch
            else:
                round_.failures = [batch] if round_.present[self.rank] else []
                round_.present[self.rank] = False
                # The other ranks do not know, and go on with this round.
                round_.empty = self.parts.world_size == 1
                yield round_, None if round_.empty else self._spare_batch(round_, sound, batch)
            if round_.last:
                return  # Persistent workers may be serving another pass by now.

    def _spare_batch(self, round_: Round, sound: list[Any], failure: Failure) -> Any:
        """Any batch that loads: the latest that did, or else one of a single sample."""
        if self._borrowed is not None:
            return copy.deepcopy(self._borrowed)
        size, loader = length_of(self.parts.loader.dataset) or 0, self.parts.loader
        samples = reversed(range(0, size, max(1, size // _SPARE_SAMPLES)))
        rows = self.parts.batch_size or 2
        spares = (index if loader.batch_sampler is None else [index] * rows for index in samples)
        for indices in itertools.chain(sound, spares):
            (batch,) = load_apart(self.parts, [indices])
            if not isinstance(batch, Failure):
                round_.samples = length_of(indices)
                return batch
        raise failure.take()

    def _index_rounds(self, indices: Iterator[Any]) -> Dealt:
        position, size = self.round.position, self.parts.world_size
        columns: Iterator[tuple[list[bool], Any]]
        if self.split:
            columns = itertools.islice(self._own_batches(indices), self._to_skip, None)
        else:
            order = (batch for chunks in self._chunks(indices) for batch in chunks[0])
            columns = (
                (
                    [rank < len(group) for rank in range(size)],
                    group[self.rank if self.rank < len(group) else 0],
                )
                for group in _groups(itertools.islice(order, position, None), size)
            )
        for present, mine in columns:
            position += size if self.split else sum(present)
            yield Round(position, present), mine

    def _own_batches(self, indices: Iterator[Any]) -> Iterator[tuple[list[bool], Any]]:
        """A rank that has run out repeats its last batch: its dataset may lack the others'."""
        mine = None
        for number, chunks in enumerate(self._chunks(indices)):
            if not number and any(chunks) and not all(chunks):
                mine = self._lend(chunks)
            for step in range(max(map(len, chunks))):
                present = [step < len(chunk) for chunk in chunks]
                mine = chunks[self.rank][step] if present[self.rank] else mine
                yield present, mine

    def _lend(self, chunks: list[list[Any]]) -> Any:
        """Returns the lender's indices. To ask for them keeps an empty rank's workers in step."""
        lender = next(rank for rank, chunk in enumerate(chunks) if chunk)
        (batch,) = load_apart(self.parts, chunks[lender][:1]) if self.rank == lender else [None]
        batch = self.exchange(None if isinstance(batch, Failure) else batch)[lender]
        if batch is None:
            raise HalfstepError(
                f"Some rank has no data, and cannot borrow rank {lender}'s first batch, which does "
                "not load. Give each rank at least one batch."
            )
        self._borrowed = None if chunks[self.rank] else batch
        return chunks[lender][0]

    def _chunks(self, indices: Iterator[Any]) -> Iterator[list[list[Any]]]:
        """The next batches of indices, by rank. Unless the user splits them, rank 0's count."""
        alone = self.parts.world_size == 1
        most = 1 if alone and not self.parts.stock else _MOST_ROUNDS_AHEAD * self._width
        in_doubt = self.parts.split is None and not (alone or self.split)
        first_pass = not (self.number or self.resumed)
        check = ShareCheck(self.parts, self.exchange) if in_doubt and first_pass else None
        count = 1
        for chunk_number in itertools.count():
            with self.randomness.active():
                # A batch sampler may fill the same list again.
                chunk = [copy.copy(batch) for batch in itertools.islice(indices, count)]
            needed = self.split or check or not self.rank
            chunks = [chunk] if alone else self.exchange(chunk if needed else [])
            if not chunk_number:
                self._check_replay(fingerprint_of(chunks[0]))
            ended = max(map(len, chunks if self.split else chunks[:1])) < count
            if check:
                check.add(chunks, ended)
                check = None if check.done else check
            yield chunks
            if ended:
                return
            count = min(2 * count, most)


def _groups(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while group := list(itertools.islice(items, size)):
        yield group
