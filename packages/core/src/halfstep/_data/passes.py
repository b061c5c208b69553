"""One pass over a loader, dealt out in rounds of one batch per rank."""

import collections
import copy
import dataclasses
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from halfstep._data.anatomy import Anatomy, length_of
from halfstep._data.randomness import PassRandomness, States, mix
from halfstep._data.workers import Order, Workers
from halfstep._errors import HalfstepError
from halfstep._ranks.exchange import by_rank
from halfstep._tree import map_leaves

_MOST_ROUNDS_AHEAD = 64


@dataclasses.dataclass
class Round:
    position: int
    """How many batches of the pass all ranks together have had, this round included."""
    present: Sequence[bool]
    """Which ranks have a batch of their own. The others get a repeat."""
    last: bool = False
    bookmark: tuple[Any, States] | None = None
    """A stateful dataset's state and the private random numbers, just after this round."""


Dealt = Iterator[tuple[Round, Any]]


@dataclasses.dataclass(eq=False)
class Pass:
    anatomy: Anatomy
    workers: Workers
    randomness: PassRandomness
    exchange: Callable[[Any], list[Any]]
    rank: int
    epoch: int
    number: int
    """How many passes came before this one."""
    split: bool
    """Whether each rank's source yields only that rank's batches."""
    round: Round
    """The latest that the loop has received."""
    fingerprint: int | None = None
    """Of the first batch. It shows whether a replay, or another rank, sees the same order."""
    drawn_at: int = 0
    trains: bool = True

    def deal(self) -> Dealt:
        """This rank's batches from `self.round` on."""
        if self.round.last:
            return iter(())
        return self._deal_stream() if self.anatomy.streams else self._deal_indexed()

    def real_rows(self) -> tuple[int, list[int]] | None:
        if self.anatomy.splitter is None:
            return None
        return self.anatomy.real_rows(self.round.position // self.anatomy.world_size - 1)

    def is_filler(self, rank: int) -> bool:
        """Whether that rank's latest batch holds nothing but repeats."""
        rows = self.real_rows()
        return not self.round.present[rank] or bool(rows and not rows[1][rank])

    def has_repeats(self) -> bool:
        rows = self.real_rows()
        return not all(self.round.present) or bool(rows and min(rows[1]) < rows[0])

    @property
    def _width(self) -> int:
        """How many batches of this rank's source make a round."""
        return 1 if self.split else self.anatomy.world_size

    @property
    def _to_skip(self) -> int:
        return self.round.position * self._width // self.anatomy.world_size

    # Map-style datasets: deal out indices, and load only this rank's.

    def _deal_indexed(self) -> Dealt:
        loader, sampler = self.anatomy.loader, self.anatomy.samplers[0]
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
        dealt = _mark_last(self._index_rounds(indices))
        rounds: collections.deque[Round] = collections.deque()
        base = self._worker_seed()

        def orders() -> Iterator[Any]:
            for round_, mine in dealt:
                rounds.append(round_)
                place = round_.position - sum(round_.present) + self.rank
                yield self._order(mine, base + place) if loader.num_workers else mine

        batches = self.workers.start(orders(), mix(base, self.rank))
        return ((rounds.popleft(), batch) for batch in batches)

    def _index_rounds(self, indices: Iterator[Any]) -> Dealt:
        position, size = self.round.position, self.anatomy.world_size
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
        alone = self.anatomy.world_size == 1
        most = 1 if alone and not self.anatomy.stock else _MOST_ROUNDS_AHEAD * self._width
        count = 1
        for chunk_number in itertools.count():
            with self.randomness.active():
                # A batch sampler may fill the same list again.
                chunk = [copy.copy(batch) for batch in itertools.islice(indices, count)]
            chunks = (
                [chunk] if alone else self.exchange(chunk if self.split or not self.rank else [])
            )
            if not chunk_number:
                self._check_replay(_fingerprint(chunks[0]))
            longest = max(map(len, chunks))
            for step in range(longest):
                if self.split:
                    yield {rank: own[step] for rank, own in enumerate(chunks) if step < len(own)}
                else:
                    yield chunks[0][step]
            if longest < count:
                return
            count = min(2 * count, most)

    # Streams: every rank reads all of it, and keeps its own batches.

    def _deal_stream(self) -> Dealt:
        loader = self.anatomy.loader
        bookmark = self.round.bookmark
        if bookmark:
            self.anatomy.load_dataset_state(bookmark[0])
        with self.randomness.active():
            if not bookmark:
                self.workers.draw_seed()
            own_seed = mix(self._worker_seed(), self.rank) if self.anatomy.splits else None
            steered = self.anatomy.iterable and loader.persistent_workers
            batches = self.workers.start(self._stream_orders() if steered else None, own_seed)
        return _mark_last(self._stream_rounds(batches))

    def _stream_orders(self) -> Iterator[Any]:
        """Workers that persist are seeded for each later pass, as new ones could not match them."""
        loader = self.anatomy.loader
        blank = None if loader.batch_size is None else [None] * loader.batch_size
        base = mix(self._worker_seed(), self.rank if self.anatomy.splits else 0)
        count = loader.num_workers if self.number else 0
        first = [self._order(blank, base + worker) for worker in range(count)]
        return itertools.chain(first, itertools.repeat(blank))

    def _stream_rounds(self, batches: Iterator[Any]) -> Dealt:
        position, size = self.round.position, self.anatomy.world_size
        if not self.round.bookmark:
            with self.randomness.active():
                first = list(itertools.islice(batches, 1))
            self._compare_streams(_fingerprint(first))
            batches = itertools.islice(itertools.chain(first, batches), self._to_skip, None)
        group: list[Any] = []
        while True:
            with self.randomness.active():
                earlier, group = group, list(itertools.islice(batches, self._width))
                state = self.anatomy.dataset_state()
            if self.split:
                counts = self.exchange((len(group), len(earlier)))
                present = [bool(now) for now, _ in counts]
                if any(present) and (0, 0) in counts:
                    raise HalfstepError(
                        f"Rank {counts.index((0, 0))} has no batch at all, so it cannot keep in "
                        "step. Let the dataset yield everything on every rank: the loader shards."
                    )
                group = group or earlier
            else:
                present = [rank < len(group) for rank in range(size)]
            if not any(present):
                return
            position += size if self.split else len(group)
            bookmark = (state, self.randomness.private) if self.anatomy.stateful else None
            yield Round(position, present, bookmark=bookmark), group[self.rank % len(group)]

    def _compare_streams(self, fingerprint: int) -> None:
        fingerprints = self.exchange(fingerprint)
        self._check_replay(fingerprints[0])
        if not self.split and len(set(fingerprints)) > 1:
            self.split = True
            warnings.warn(
                f"{type(self.anatomy.loader.dataset).__name__} gives each rank different data, so "
                "it is taken to shard itself. If it does, set its `num_replicas` to the world size "
                "to silence this. If it does not, seed it alike on all ranks.",
                stacklevel=2,
            )

    # Both kinds

    def _worker_seed(self) -> int:
        loader = self.anatomy.loader
        return mix(self.workers.seed_state, self.number if loader.persistent_workers else 0)

    def _order(self, indices: Any, seed: int) -> Order:
        return Order(indices, seed, self.epoch if self.anatomy.loader.persistent_workers else None)

    def _check_replay(self, fingerprint: int) -> None:
        if self.fingerprint not in (None, fingerprint):
            warnings.warn(
                f"Epoch {self.epoch} does not replay in the order that was saved, so some samples "
                "will repeat and others be missed. The data changed, or the sampler or dataset "
                "keeps state of its own: derive its order from set_epoch or a random generator.",
                stacklevel=2,
            )
        self.fingerprint = fingerprint


def _mark_last(dealt: Dealt) -> Dealt:
    current = next(dealt, None)
    while current is not None:
        following = next(dealt, None)
        current[0].last = following is None
        yield current
        current = following


def _groups(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while group := list(itertools.islice(items, size)):
        yield group


def _fingerprint(tree: Any) -> int:
    checksum = 0

    def add(leaf: Any) -> Any:
        nonlocal checksum
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            content: Any = leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        elif isinstance(leaf, (str, bytes, int, float)):
            content = ascii(leaf).encode()
        else:  # Its repr may hold an address.
            plain = hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O"
            content = leaf.tobytes() if plain else b""
        checksum = zlib.crc32(content, checksum)
        return leaf

    map_leaves(add, tree)
    return checksum
