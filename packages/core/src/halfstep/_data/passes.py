"""One pass over a loader: its rounds of one batch per rank, and what the loop does with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from halfstep._data.failures import Failure


@dataclass(eq=False)
class Source:
    """What the loop has shown of its ways with one loader."""

    closes_windows: bool = True
    trains: bool = False
    ahead: bool = False
    """Whether it has trained on a batch after drawing on."""
    skips: bool = False
    """Whether it has passed over a batch."""
    opened: int = 0
    early_looks: int = 0
    """How many passes the program opens before the first that it trains on."""
    released: bool = False


@dataclass
class Round:
    position: int
    """How many batches of the pass all ranks together have had, this round included."""
    present: list[bool]
    """Which ranks have a batch of their own. The others get a filler."""
    last: bool = False
    bookmark: Any = None
    """What lets a stream go on from here without being read again."""
    samples: int | None = None
    """In this rank's batch, where its indices tell."""
    failures: Sequence[Failure] = ()
    """To be raised on this rank before its batch."""
    empty: bool = False
    """Whether every rank knows that all of its batches failed, so that none gets a filler."""


Dealt = Iterator[tuple[Round, Any]]


@dataclass(eq=False)
class Batch:
    of: "Pass"
    number: int
    round: Round
    before: Round
    filler: bool
    drawn_at: int = 0
    trained: bool = False
    evaluated: bool = False
    saved_past: bool = False
    """Whether a checkpoint has taken it for one that the loop passed over."""

    @property
    def last(self) -> bool:
        if self.round is self.of.round and self.of.running:
            self.of.dealer.look_ahead()
        return self.round.last

    @property
    def uneven(self) -> bool:
        """Whether any rank has a filler in its round."""
        return not all(self.round.present)


@dataclass(eq=False)
class Pass:
    source: Source
    epoch: int
    number: int
    """How many epochs came before it, whatever they were called."""
    with_gradients: bool
    """The grad mode in which the loop began it."""
    dealer: Any
    resumed: bool = False
    opened_before: int = 0
    """How many passes over its loader this program has opened before it."""
    serial: int = 0
    """Counts up over all loaders' passes, in the order in which they were opened."""

    round: Round = field(default_factory=lambda: Round(0, []))
    """The latest that the loop has received."""
    newest: Batch | None = None
    held: WeakSet[Batch] = field(default_factory=WeakSet)
    """The newest batch, and those of which the loop still has a tensor."""
    drawn: int = 0
    began_at: int = 0
    first_drawn_at: int = 0
    uneven: bool = False
    running: bool = True
    exhausted: bool = False
    outlived_by: Source | None = None
    """The loader that ended its epoch by running out, as under `zip`."""

    trained: bool = False
    stepped: bool = False
    """Once it has ended, whether the loop stepped in the course of it."""
    evaluated: bool = False
    recognised: bool = False
    """Whether a model has trained on a batch's own tensors."""
    gathered: bool = False
    latest: int = -1
    """The number of the batch that the loop trained on last."""
    losses: int = 0
    """How many times the loop has moved on to another of its batches."""
    kept: bool = False
    """Whether the loop trains on it from a list."""
    in_order: bool = True
    shuffled: bool = False
    again: bool = False
    """Whether the loop has come back to a batch that it had trained on."""
    unplaced: int = 0
    """The latest steps in a row whose batch could have been any of several."""
    _doubted_in: int = -1

    @property
    def over(self) -> bool:
        return self.exhausted or self.outlived_by is not None

    @property
    def is_early_look(self) -> bool:
        """Whether the saved run made such a pass too, and did not train on it."""
        return self.source.trains and self.opened_before < self.source.early_looks

    @property
    def is_misspent(self) -> bool:
        """Whether the rest of a resumed epoch went by in a pass that was not meant to train."""
        source = self.source
        if not (self.resumed and self.exhausted and source.trains) or self.trained:
            return False
        passed_over = self.drawn <= 1 or source.skips or source.ahead
        return self.evaluated or self.is_early_look or not passed_over

    @property
    def at_first_batch(self) -> bool:
        return not self.over and self.round.position <= len(self.round.present)

    def take(self, batch: Batch) -> None:
        self.held.add(batch)
        self.newest, self.round, self.drawn = batch, batch.round, self.drawn + 1
        self.first_drawn_at = self.first_drawn_at or batch.drawn_at
        self.uneven |= batch.uneven

    def train_on(self, batch: Batch, certain: bool = True) -> None:
        source, number = self.source, batch.number
        if number == self.latest:
            return
        # One that was dropped before its first loss, as by `next(iter(loader))`, is no epoch.
        if self.running or self.over:
            self.kept |= not (self.running or self.trained)
            source.early_looks = source.early_looks if source.trains else self.opened_before
            self.trained = source.trains = True
            source.ahead |= certain and (not self.running or batch is not self.newest)
        self.kept |= number < self.latest
        self.shuffled |= number < self.latest and not batch.trained
        self.again |= batch.trained
        source.skips |= number > self.latest + 1
        starts_over = number == 0 and not self.shuffled
        self.in_order = starts_over or (self.in_order and number == self.latest + 1)
        self.latest, self.losses, batch.trained = number, self.losses + 1, certain

    def doubt(self, micro_batch: int) -> None:
        """It counts once, however many backwards and optimizers that micro-batch has."""
        if not self.unplaced or micro_batch != self._doubted_in:
            self.unplaced += 1
        self._doubted_in = micro_batch

    def untrained(self) -> bool:
        """Whether the loop has yet to train on the newest batch."""
        return self.newest is not None and not self.newest.trained

    def older_than(self, batch: Batch) -> bool:
        """Whether the loop holds an earlier batch, which it is not known to have used."""
        return any(not (each is batch or each.trained or each.evaluated) for each in self.held)

    def waiting(self) -> list[Batch]:
        """The batches that the loop has drawn and is yet to train on, oldest first."""
        if self.outlived_by is not None and not self.source.ahead:
            return []
        if self.exhausted and not (self.source.ahead and self.trained):
            return []
        later = (each for each in self.held if each.number > self.latest and not each.trained)
        return sorted(later, key=lambda each: each.number)

    def is_zipped_with(self, other: "Pass") -> bool:
        """`zip` opens all its loaders before it draws, and draws in the order that it opened."""
        if self.source is other.source or self.began_at != other.began_at:
            return False
        first, second = sorted((self, other), key=lambda each: each.serial)
        in_turn = not second.drawn or 0 < first.first_drawn_at < second.first_drawn_at
        return in_turn and first.drawn - second.drawn in (0, 1)
