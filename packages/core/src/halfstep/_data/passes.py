"""One pass over a loader, dealt out in rounds of one batch per rank."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from halfstep._data.failures import Failure
from halfstep._data.fingerprints import fingerprint_of
from halfstep._data.generators import States, mix
from halfstep._data.parts import LoaderParts
from halfstep._data.randomness import PassRandomness
from halfstep._data.workers import Order, Workers
from halfstep._errors import warn


@dataclasses.dataclass
class Bookmark:
    """A stateful dataset's state and the private random numbers, just after some round."""

    dataset: Any
    private: States
    following: tuple[list[Any], Any] | None = None
    """The next round's batches, which are read ahead in any case, and the state after them."""
    expected: Sequence[int] | None = None
    """Once loaded, their count and fingerprint. Format 1 has none, and is taken on trust."""

    def sign(self) -> Sequence[int] | None:
        if self.following is None:
            return self.expected
        batches, state = self.following
        return [len(batches), fingerprint_of([fingerprint_of_batches(batches), state])]


@dataclasses.dataclass
class Round:
    position: int
    """How many batches of the pass all ranks together have had, this round included."""
    present: list[bool]
    """Which ranks have a batch of their own. The others get a repeat."""
    last: bool = False
    bookmark: Bookmark | None = None
    samples: int | None = None
    """In this rank's batch, where its indices tell."""
    failures: Sequence[Failure] = ()
    """To be raised on this rank before its batch."""
    empty: bool = False
    """Whether every rank knows that all of its batches failed, so that none gets a repeat."""


Dealt = Iterator[tuple[Round, Any]]


@dataclasses.dataclass(eq=False)
class Pass(abc.ABC):
    parts: LoaderParts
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
    start_state: Any = None
    """A stateful dataset's, when the pass began."""
    resumed: bool = False
    with_gradients: bool = True
    """The grad mode in which the loop began it."""
    token: Any = None
    """The listener's name for it."""
    running: bool = True
    exhausted: bool = False
    drawn: int = 0
    drawn_at: int = 0
    counters: dict[str, int] = dataclasses.field(default_factory=dict)
    """As they were when the pass began."""
    given_epochs: Sequence[Any] = ()
    """What the samplers and the dataset hold, which the user may have set."""

    @abc.abstractmethod
    def deal(self) -> Dealt:
        """This rank's batches from `self.round` on."""

    @property
    def at_first_batch(self) -> bool:
        return not self.exhausted and self.round.position <= self.parts.world_size

    def leave(self) -> None:
        if not self.at_first_batch:
            self.randomness.settle()

    def real_rows(self) -> tuple[int, list[int]] | None:
        if self.parts.splitter is None or not all(self.round.present):
            return None
        return self.parts.real_rows(self.round.position // self.parts.world_size - 1)

    def is_filler(self, rank: int) -> bool:
        """Whether that rank's latest batch holds nothing but repeats."""
        rows = self.real_rows()
        return not self.round.present[rank] or bool(rows and not rows[1][rank])

    def has_filler(self) -> bool:
        rows = self.real_rows()
        return not all(self.round.present) or bool(rows and not min(rows[1]))

    def has_repeats(self) -> bool:
        rows = self.real_rows()
        return not all(self.round.present) or bool(rows and min(rows[1]) < rows[0])

    @property
    def _width(self) -> int:
        """How many batches of this rank's source make a round."""
        return 1 if self.split else self.parts.world_size

    @property
    def _to_skip(self) -> int:
        return self.round.position * self._width // self.parts.world_size

    def _worker_seed(self) -> int:
        loader = self.parts.loader
        return mix(self.workers.seed_state, self.number if loader.persistent_workers else 0)

    def _order(self, indices: Any, seed: int) -> Order:
        loader = self.parts.loader
        if not (loader.persistent_workers and hasattr(loader.dataset, "set_epoch")):
            return Order(indices, seed, None)
        return Order(indices, seed, int(getattr(loader.dataset, "epoch", self.epoch)))

    def _check_replay(self, fingerprint: int) -> None:
        if self.fingerprint not in (None, fingerprint):
            warn(
                f"Epoch {self.epoch} does not replay in the order that was saved, so some samples "
                "will repeat and others be missed. The data changed, or the sampler or dataset "
                "keeps state of its own: derive its order from set_epoch or a random generator."
            )
        self.fingerprint = fingerprint


def mark_last(dealt: Dealt) -> Dealt:
    current = next(dealt, None)
    while current is not None:
        following = next(dealt, None)
        current[0].last = following is None
        yield current
        current = following


def fingerprint_of_batches(batches: list[Any]) -> int:
    return fingerprint_of([batch for batch in batches if not isinstance(batch, Failure)])
