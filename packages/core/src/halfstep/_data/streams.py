"""A pass over batches that can only be iterated: each rank reads them all, and keeps its own."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from halfstep._data.generators import mix
from halfstep._data.passes import Dealt, Pass, Round, fingerprint_of, mark_last


class StreamPass(Pass):
    def deal(self) -> Dealt:
        if self.round.bookmark:
            self.parts.load_dataset_state(self.round.bookmark[0])
        with self.randomness.active():
            batches = self._open()
        return mark_last(self._rounds(batches))

    def _open(self) -> Iterator[Any]:
        loader = self.parts.loader
        if self.parts.custom_iteration:
            return iter(loader)
        if not self.round.bookmark:
            self.workers.draw_seed()
        own_seed = mix(self._worker_seed(), self.rank) if self.parts.splits else None
        orders = self._orders() if loader.persistent_workers else None
        return self.workers.start(orders, own_seed)

    def _orders(self) -> Iterator[Any]:
        """Workers that persist are seeded for each later pass, as new ones could not match them."""
        loader = self.parts.loader
        blank = None if loader.batch_size is None else [None] * loader.batch_size
        base = mix(self._worker_seed(), self.rank if self.parts.splits else 0)
        count = loader.num_workers if self.number else 0
        first = [self._order(blank, base + worker) for worker in range(count)]
        return itertools.chain(first, itertools.repeat(blank))

    def _rounds(self, batches: Iterator[Any]) -> Dealt:
        position, size = self.round.position, self.parts.world_size
        if not self.round.bookmark:
            with self.randomness.active():
                first = list(itertools.islice(batches, 1))
            self._compare_streams(fingerprint_of(first))
            batches = itertools.islice(itertools.chain(first, batches), self._to_skip, None)
        group: list[Any] = []
        # Workers have generators of their own.
        in_workers = self.parts.loader.num_workers and not self.parts.custom_iteration
        while True:
            with contextlib.nullcontext() if in_workers else self.randomness.active():
                earlier, group = group, list(itertools.islice(batches, self._width))
                state = self.parts.dataset_state()
            if self.split:
                present, group = self._keep_in_step(group, earlier)
            else:
                present = [rank < len(group) for rank in range(size)]
            if not any(present):
                return
            position += size if self.split else len(group)
            bookmark = (state, self.randomness.private) if self.parts.stateful else None
            yield Round(position, present, bookmark=bookmark), group[self.rank % len(group)]

    def _keep_in_step(self, group: list[Any], earlier: list[Any]) -> tuple[list[bool], list[Any]]:
        """Who still has a batch, and this rank's or else one to repeat."""
        counts = self.exchange((len(group), len(earlier)))
        present = [bool(now) for now, _ in counts]
        if any(present) and (0, 0) in counts:
            lender = present.index(True)
            borrowed = self.exchange(group if self.rank == lender else None)[lender]
            return present, group or earlier or borrowed
        return present, group or earlier

    def _compare_streams(self, fingerprint: int) -> None:
        fingerprints = self.exchange(fingerprint)
        self._check_replay(fingerprints[0])
        if not self.split and len(set(fingerprints)) > 1:
            self.split = True
            warnings.warn(
                f"{type(self.parts.loader.dataset).__name__} gives each rank different data, so "
                "it is taken to shard itself. If it does, set its `num_replicas` to the world size "
                "to silence this. If it does not, seed it alike on all ranks.",
                stacklevel=2,
            )
