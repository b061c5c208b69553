"""A pass over batches that can only be iterated: each rank reads them all, and keeps its own."""

import collections
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy
from torch import Tensor

from halfstep._data.dealer import Dealer, mark_last
from halfstep._data.failures import Failure, attempts
from halfstep._data.fingerprints import fingerprint_of
from halfstep._data.generators import States, mix
from halfstep._data.passes import Dealt, Round
from halfstep._data.shares import split_already
from halfstep._errors import HalfstepError
from halfstep._tree import renewed


@dataclasses.dataclass
class Bookmark:
    """A stateful dataset's state and the private random numbers, just after some round."""

    dataset: Any
    private: States
    following: tuple[list[Any], Any] | None = None
    """The next round's batches, and the state after them."""
    expected: Sequence[int] | None = None
    """Once loaded, their count and fingerprint. Format 1 has none, and is taken on trust."""

    def sign(self) -> Sequence[int] | None:
        if self.following is None:
            return self.expected
        batches, state = self.following
        return [len(batches), fingerprint_of([_fingerprint(batches), state])]


class StreamDealer(Dealer):
    _rest: Dealt | None = None
    _ahead: tuple[Round, Any] | None = None
    _latest_group: Sequence[Any] = ()
    _served: tuple[Round, States] | None = None
    """The latest round that the loop has had, and the private random numbers just after it."""

    def deal(self, after: Round) -> Dealt:
        if bookmark := after.bookmark:
            self.parts.load_dataset_state(bookmark.dataset)
        elif not self.resumed:
            self.start_state = self.parts.early_dataset_state()
        self._read_early: collections.deque[Bookmark] = collections.deque()
        rounds = self._rounds(after, None if bookmark else self._open())
        if self.parts.loader.num_workers:
            return mark_last(rounds)
        self._rest = rounds
        if after.position:  # It must have had its turn, even if the loop draws nothing.
            self.look_ahead()
        return self._one_by_one()

    # A stream may go on from pass to pass, so it is read ahead only where that is needed.

    def _one_by_one(self) -> Dealt:
        self.look_ahead()
        while (dealt := self._ahead) is not None:
            self._ahead, self._served = None, (dealt[0], self.randomness.private)
            self.parts.broken_off = self
            if self.parts.world_size > 1:  # where one rank could not do it alone
                self.look_ahead()
            yield dealt
            del dealt
            self.look_ahead()
        self._served = self.parts.broken_off = None

    def look_ahead(self) -> None:
        if self._ahead is None and self._rest is not None:
            self._ahead = next(self._rest, None)
            if self._ahead is None:
                self._rest = None
                if self._served:
                    self._served[0].last = True

    def settle(self) -> None:
        self.randomness.settle(self._served and self._served[1])

    def _left_over(self, fingerprint: int) -> Sequence[Any]:
        """What a broken-off pass read ahead, if the stream has gone on and not begun anew."""
        earlier, self.parts.broken_off = self.parts.broken_off, None
        if earlier is None or earlier._ahead is None or earlier.fingerprint == fingerprint:
            return ()
        reshuffles = (
            earlier.given_epochs or earlier.randomness.private != earlier.randomness.starts[1]
        )
        peek = earlier._served[0].position <= self.parts.world_size
        return () if reshuffles or peek or self.resumed else earlier._latest_group

    def _open(self) -> Iterator[Any]:
        loader = self.parts.loader
        if not self.number:
            self.workers.retire()  # The first pass has the seeds that workers start with.
        with self.randomness.active():
            if self.parts.custom_iteration:
                return map(_kept_safe, attempts(iter(loader), in_workers=False))
            self.workers.draw_seed()
            own_seed = mix(self._worker_seed(), self.rank) if self.parts.splits else None
            orders = self._orders() if loader.persistent_workers else None
            batches = attempts(self.workers.start(orders, own_seed), bool(loader.num_workers))
            return batches if loader.num_workers else map(_kept_safe, batches)

    def _orders(self) -> Iterator[Any]:
        """Workers that persist are seeded for each later pass, as new ones could not match them."""
        loader = self.parts.loader
        blank = None if loader.batch_size is None else [None] * loader.batch_size
        base = mix(self._worker_seed(), self.rank if self.parts.splits else 0)
        count = loader.num_workers if self.number else 0
        first = [self._order(blank, base + worker) for worker in range(count)]
        return itertools.chain(first, itertools.repeat(blank))

    # Finding the place. A dataset's own state counts only as far as its batches bear it out.

    def _from_bookmark(self, bookmark: Bookmark) -> Iterator[Any]:
        self.parts.load_dataset_state(bookmark.dataset)
        self.randomness.seek(bookmark.private)
        batches = self._open()
        self.randomness.seek(bookmark.private)  # To open it drew a seed.
        return batches

    def _from_proven_bookmark(self, bookmark: Bookmark) -> Iterator[Any] | None:
        """It must lead to the saved run's next round and state, and the stream must go on.

        At the very end, a shuffle buffer that was left out can give that round by chance.
        """
        if bookmark.expected is None:
            return self._from_bookmark(bookmark)
        if not (count := bookmark.expected[0]):
            return None
        batches, read, marks = self._from_bookmark(bookmark), [], []
        for _ in range(count + 1):
            read += self._first(batches)[0]
            marks.append(Bookmark(self.parts.dataset_state(), self.randomness.private))
        if read and (first := _fingerprint(read[:1])) != self.fingerprint:
            self.parts.resumed_at = first
        found = Bookmark(None, [], (read[:count], marks[count - 1].dataset)).sign()
        if len(read) <= count or found != list(bookmark.expected):
            return None
        self._read_early.extend(marks)
        return itertools.chain(read, batches)

    def _from_start(self, opened: Iterator[Any] | None) -> tuple[list[Any], Iterator[Any]]:
        """The first batch and the rest.

        Some streams go on from a loaded state where the live one would have begun anew: some of
        them once, and some until they are given another state.
        """
        parts = self.parts
        first, rest = self._reopen(self.start_state) if opened is None else self._first(opened)
        if parts.state_was_loaded and not (first and self._is_first_batch(first)):
            first, rest = self._reopen(None)
            if not self._is_first_batch(first):
                first, rest = self._reopen(parts.first_state)
            if not (first or self.split):
                raise HalfstepError(
                    f"{type(parts.loader.dataset).__name__} yields nothing since its state was "
                    "loaded. If it should start over, let load_state_dict apply to one pass only."
                )
        return first, rest

    def _reopen(self, state: Any) -> tuple[list[Any], Iterator[Any]]:
        if state is not None:
            self.parts.load_dataset_state(state)
        self.randomness.rewind()
        return self._first(self._open())

    def _first(self, batches: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
        with self.randomness.active():
            return list(itertools.islice(batches, 1)), batches

    def _is_first_batch(self, first: list[Any]) -> bool:
        found = _fingerprint(first)
        return found == self.fingerprint if self.fingerprint else found != self.parts.resumed_at

    def _find_place(
        self, after: Round, opened: Iterator[Any] | None
    ) -> tuple[Iterator[Any], list[Any]]:
        """The batches after that round, and the one before them if that was read."""
        bookmark = after.bookmark
        if bookmark and (rest := self._from_proven_bookmark(bookmark)):
            self._compare_ranks(None)
            return rest, []
        first, rest = self._from_start(opened)
        fingerprint = _fingerprint(first)
        if bookmark and self.fingerprint not in (None, fingerprint):
            # A stream that never repeats itself has only its own state to go by.
            self._compare_ranks(None)
            return self._from_bookmark(bookmark), []
        self._compare_ranks(fingerprint)
        self._check_replay(fingerprint)
        batches = itertools.chain(self._left_over(fingerprint), first, rest)
        before: list[Any] = []
        with self._reading():
            to_skip = after.position * self._width // self.parts.world_size
            for batch in itertools.islice(batches, to_skip):
                before = before if isinstance(batch, Failure) else [batch]
        return batches, before

    def _compare_ranks(self, fingerprint: int | None) -> None:
        if not (self.split or self.parts.split) and len({*self.exchange(fingerprint)} - {None}) > 1:
            name = type(self.parts.loader.dataset).__name__
            raise split_already(f"{name} gives each rank another first batch")

    # Dealing

    @property
    def _width(self) -> int:
        """How many batches of this rank's stream make a round."""
        return 1 if self.split else self.parts.world_size

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        # Workers have generators of their own.
        in_workers = self.parts.loader.num_workers and not self.parts.custom_iteration
        return contextlib.nullcontext() if in_workers else self.randomness.active()

    def _rounds(self, latest: Round, opened: Iterator[Any] | None) -> Dealt:
        batches, spare = self._find_place(latest, opened)
        size = self.parts.world_size
        while True:
            with self._reading():
                self._latest_group = group = list(itertools.islice(batches, self._width))
                state = self.parts.dataset_state()
            mark, early = Bookmark(state, self.randomness.private), self._read_early
            if early and len(marks := [early.popleft() for _ in group if early]) == len(group):
                mark = marks[-1]
            if latest.bookmark:
                latest.bookmark.following = group, mark.dataset
            loaded = [not isinstance(batch, Failure) for batch in group]
            if size > 1 and any(loaded):
                spare = [_own_copy(group[loaded.index(True)])]
            if self.split:
                count, present, spare = self._keep_in_step(loaded, spare)
            else:
                count, present = len(group), loaded + [False] * (size - len(group))
            if not count:
                return
            latest = Round(latest.position + count, present, empty=not any(present))
            latest.failures = [batch for batch in group if isinstance(batch, Failure)]
            if self.parts.stateful:
                latest.bookmark = mark
            if present[self.rank]:
                yield latest, group[self.rank % self._width]
            else:
                yield latest, None if latest.empty else _own_copy(spare[0])

    def _keep_in_step(
        self, loaded: list[bool], spare: list[Any]
    ) -> tuple[int, list[bool], list[Any]]:
        """How far the position moves, who has a batch, and one for this rank to repeat."""
        reports = self.exchange((bool(loaded), any(loaded), bool(spare)))
        running, present, supplied = map(list, zip(*reports, strict=True))
        if any(present) and not all(supplied):
            lender = present.index(True)
            borrowed = self.exchange(spare if self.rank == lender else None)[lender]
            spare = spare or borrowed
        return len(reports) * any(running), present, spare


def _fingerprint(batches: list[Any]) -> int:
    return fingerprint_of([batch for batch in batches if not isinstance(batch, Failure)])


def _kept_safe(batch: Any) -> Any:
    """A stream may fill the same buffer again when it is read ahead."""

    def copied(leaf: Any) -> Any:
        if type(leaf) is Tensor and not (leaf.requires_grad or vars(leaf) or leaf.is_pinned()):
            return leaf.clone()
        return leaf.copy() if type(leaf) is numpy.ndarray else leaf

    return renewed(copied, batch)


def _own_copy(batch: Any) -> Any:
    """A loop may pop the labels from a batch that has yet to serve as a filler."""
    return copy.copy(batch) if isinstance(batch, MutableMapping) else batch
