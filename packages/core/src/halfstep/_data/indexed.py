"""A pass over a map-style dataset: the ranks agree on the indices, and each loads only its own."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from halfstep._data import shares
from halfstep._data.dealer import Dealer, mark_last
from halfstep._data.failures import Failure, attempts
from halfstep._data.fingerprints import fingerprint_of
from halfstep._data.generators import Generators, States, mix
from halfstep._data.parts import length_of
from halfstep._data.passes import Dealt, Round
from halfstep._data.workers import load_apart, seed_globals
from halfstep._errors import HalfstepError

_MOST_ROUNDS_AHEAD = 64
_SPARE_SAMPLES = 8


class IndexDealer(Dealer):
    _borrowed: Any = None
    """Another rank's batch, if this one's share is empty."""
    _loops_numbers: States | None = None
    """The global generators' states, while a batch loads under a seed of its own."""

    def deal(self, after: Round) -> Dealt:
        loader, sampler, several = self.parts.loader, self.parts.samplers[0], self._several
        if several and not (self.split or self.parts.split):
            shares.require_same_size(self.parts, self.exchange)
        with self.randomness.active():
            indices = iter(sampler)
            self.workers.draw_seed()
            if loader.num_workers:
                indices = iter(sampler)  # As torch does, and a sampler may draw each time.
        dealt = mark_last(self._index_rounds(indices, after.position))
        if after.position:  # The sampler must have had its turn, even if the loop draws nothing.
            dealt = itertools.chain(list(itertools.islice(dealt, 1)), dealt)
        ordered: collections.deque[tuple[Round, Any]] = collections.deque()
        base = self._worker_seed()

        def orders() -> Iterator[Any]:
            for round_, mine in dealt:
                round_.samples = length_of(mine)
                ordered.append((round_, mine))
                seed = base + round_.position - sum(round_.present) + self.rank
                if several and not loader.num_workers:
                    self._loops_numbers = self._globals.capture()
                    seed_globals(seed)
                yield self._order(mine, seed) if loader.num_workers else mine

        self._globals = Generators(())
        return self._loaded(self.workers.start(orders(), mix(base, self.rank)), ordered)

    @property
    def _several(self) -> bool:
        return self.parts.world_size > 1

    def _loaded(
        self, batches: Iterator[Any], ordered: collections.deque[tuple[Round, Any]]
    ) -> Dealt:
        sound: list[Any] = []
        for batch in attempts(batches, bool(self.parts.loader.num_workers)):
            # The ranks' own generators are often seeded alike, and would repeat each other's noise.
            if self._loops_numbers is not None:
                self._globals.restore(self._loops_numbers)
                self._loops_numbers = None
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
                round_.empty = not self._several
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

    def _index_rounds(self, indices: Iterator[Any], position: int) -> Dealt:
        parts, size = self.parts, self.parts.world_size
        if self.offset and not parts.deals_singly:
            samples = itertools.islice(itertools.chain.from_iterable(indices), self.offset, None)
            indices = self._batched(samples, 1)
        if self.split and not parts.deals_singly:
            for present, mine in itertools.islice(
                self._own_batches(indices), position // size, None
            ):
                position += size
                yield Round(position, present), mine
            return
        if parts.deals_singly:
            order = self._without_padding(indices)
        else:
            order = (batch for chunks in self._chunks(indices) for batch in chunks[0])
        for group in _groups(itertools.islice(order, position, None), size):
            position += len(group)
            present = [rank < len(group) for rank in range(size)]
            yield Round(position, present), group[self.rank if present[self.rank] else 0]

    def _without_padding(self, indices: Iterator[Any]) -> Iterator[Any]:
        """All ranks' batches under a DistributedSampler, which repeats samples to even them out."""
        parts = self.parts
        rounds = (each for chunks in self._chunks(indices) for each in zip(*chunks, strict=True))
        if parts.batches_plainly:
            rounds = (turn for batches in rounds for turn in zip(*batches, strict=True))
        in_turn = itertools.chain.from_iterable(rounds)
        samples = itertools.islice(in_turn, self.offset, len(parts.splitter.dataset))
        return self._batched(samples, parts.world_size) if parts.batches_plainly else samples

    def _batched(self, samples: Iterator[Any], ranks: int) -> Iterator[list[Any]]:
        batcher = self.parts.samplers[0]
        for group in _groups(samples, batcher.batch_size * ranks):
            for rank in range(min(ranks, len(group))):
                if len(batch := group[rank::ranks]) == batcher.batch_size or not batcher.drop_last:
                    yield batch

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
        parts, several = self.parts, self._several
        width = 1 if self.split else parts.world_size
        most = _MOST_ROUNDS_AHEAD * width if several or parts.stock else 1
        compare = (
            several and parts.split is None and not (self.split or self.number or self.resumed)
        )
        count = shares.batches_to_compare(parts) if compare else 1
        for chunk_number in itertools.count():
            with self.randomness.active():
                # A batch sampler may fill the same list again.
                chunk = [copy.copy(batch) for batch in itertools.islice(indices, count)]
            needed = self.split or compare or not self.rank
            chunks = self.exchange(chunk if needed else []) if several else [chunk]
            if compare:
                shares.require_same_data(parts, self.exchange, chunks)
            if not chunk_number:
                self._check_replay(fingerprint_of(chunks[0][:1]))
            yield chunks
            if max(map(len, chunks if self.split else chunks[:1])) < count:
                return
            count, compare = min(2 * count, most), False


def _groups(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while group := list(itertools.islice(items, size)):
        yield group
