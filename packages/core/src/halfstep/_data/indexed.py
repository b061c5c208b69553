"""A pass over a map-style dataset: the ranks agree on the indices, and each loads only its own."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from halfstep._data.generators import mix
from halfstep._data.parts import length_of
from halfstep._data.passes import Dealt, Pass, Round, fingerprint_of, mark_last
from halfstep._ranks.exchange import by_rank

_MOST_ROUNDS_AHEAD = 64


class IndexedPass(Pass):
    def deal(self) -> Dealt:
        loader, sampler = self.parts.loader, self.parts.samplers[0]
        if not self.split and len(set(sizes := self.exchange(length_of(sampler)))) > 1:
            raise ValueError(
                f"The loader's length is {by_rank(sizes)}. Give every rank the whole dataset, "
                "or, if you split it yourself, set `num_replicas` on the sampler."
            )
        with self.randomness.active():
            indices = iter(sampler)
            self.workers.draw_seed()
            if loader.num_workers:
                indices = iter(sampler)  # As torch does, and a sampler may draw each time.
        dealt = mark_last(self._index_rounds(indices))
        rounds: collections.deque[Round] = collections.deque()
        base = self._worker_seed()

        def orders() -> Iterator[Any]:
            for round_, mine in dealt:
                round_.samples = length_of(mine)
                rounds.append(round_)
                place = round_.position - sum(round_.present) + self.rank
                yield self._order(mine, base + place) if loader.num_workers else mine

        batches = self.workers.start(orders(), mix(base, self.rank))
        return ((rounds.popleft(), batch) for batch in batches)

    def _index_rounds(self, indices: Iterator[Any]) -> Dealt:
        position, size = self.round.position, self.parts.world_size
        columns: Iterator[dict[int, Any]]
        if self.split:
            columns = itertools.islice(self._agreed(indices), self._to_skip, None)
        else:
            order = itertools.islice(self._agreed(indices), position, None)
            columns = (dict(enumerate(group)) for group in _groups(order, size))
        for column in columns:
            position += size if self.split else len(column)
            repeat = next(iter(column.values()))
            round_ = Round(position, [rank in column for rank in range(size)])
            yield round_, column.get(self.rank, repeat)

    def _agreed(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Rank 0's batches of indices or, if the user splits them, each round's by rank."""
        alone = self.parts.world_size == 1
        most = 1 if alone and not self.parts.stock else _MOST_ROUNDS_AHEAD * self._width
        count = 1
        for chunk_number in itertools.count():
            with self.randomness.active():
                # A batch sampler may fill the same list again.
                chunk = [copy.copy(batch) for batch in itertools.islice(indices, count)]
            chunks = (
                [chunk] if alone else self.exchange(chunk if self.split or not self.rank else [])
            )
            if not chunk_number:
                self._check_replay(fingerprint_of(chunks[0]))
            longest = max(map(len, chunks))
            for step in range(longest):
                if self.split:
                    yield {rank: own[step] for rank, own in enumerate(chunks) if step < len(own)}
                else:
                    yield chunks[0][step]
            if longest < count:
                return
            count = min(2 * count, most)


def _groups(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while group := list(itertools.islice(items, size)):
        yield group
