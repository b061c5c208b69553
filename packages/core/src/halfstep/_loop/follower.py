"""An optimizer follows one loader: the one that it trains on, or of several the one drawn first.

Only that loader's last batch closes its window. A loss's batch is known if the model was given the
batch's own tensors. If not, it is that loader's newest, and the loop is warned wherever the order
of its calls shows that this may be wrong.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from halfstep._loop import habits
from halfstep._loop.batches import Batch, Batches, Origin, Pass, Source


class Reading(NamedTuple):
    """What one backward means for one optimizer."""

    batch: Batch
    filler: bool
    closes: bool


@dataclass
class _Place:
    """How far the optimizer has come in one pass."""

    of: Pass
    cached: bool
    """Whether the pass was over before this round of training on it began."""
    number: int = -1
    """Of the batch that the latest step trained on."""
    trained: int = 0
    """How many different batches it has trained on."""
    in_order: int = 0
    """How many of those came one after another, from the first."""
    jumped: bool = False
    """Whether it left out the batch before that one."""
    closed_short: bool = False


class Follower:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.source: Source | None = None
        self.repeats = False
        """Whether the loop takes several steps on a batch. Its last step is then known too late."""
        self.draws_ahead = False
        self._since = -1
        """When the first batch that it followed was drawn."""
        self._place: _Place | None = None
        self._stepped_at: int | None = None
        self._side_pass: Pass | None = None

    def read(self, origin: Origin) -> Reading | None:
        """Find the batch behind a loss. It changes nothing, so it also serves before a backward."""
        if not (found := self._candidates(origin)):
            return None
        source = min(found, key=lambda b: (b.of.source is not self.source, b.drawn_at)).of.source
        own = [each for each in found if each.of.source is source]
        batch, filler = max(own, key=lambda b: b.drawn_at), all(each.filler for each in own)
        return Reading(batch, filler, self._ends_epoch(batch) and self._comes_in_turn(batch))

    def leads(self, current: Pass) -> bool:
        """Whether that pass is, or would become, the one that it follows."""
        if self.source is None or current.source is self.source:
            return True
        running = any(each.source is self.source for each in self._batches.running)
        return not running or current.drawn_at < self._since

    def stepped(self, reading: Reading | None, closed_short: bool) -> None:
        """A micro-batch has ended. `closed_short` says that its batch cut a window short."""
        self._stepped_at = self._batches.time
        if reading is None:
            return
        current, number, drawn_at = reading.batch
        if not self.leads(current):
            self._side_pass = current
            return
        if current.source is not self.source:
            self.source, self._since = current.source, drawn_at
            self.repeats = self.draws_ahead = False
        place = self._place
        if place is None or place.of is not current:
            place = self._place = _Place(current, cached=not (current.running or self.draws_ahead))
        elif not current.running and (number < place.number or number == 0):
            place = self._place = _Place(current, cached=True)
        if number == place.number:
            self.repeats = True
            if place.closed_short:
                habits.warn_of_misread_last_batch()
            place.closed_short = False
            return
        self.draws_ahead |= current.running and number < current.drawn - 1
        place.trained += 1
        place.in_order += number == place.in_order
        place.jumped = number > place.number + 1
        place.number, place.closed_short = number, closed_short

    def resume(self, current: Pass) -> None:
        """A pass goes on from a checkpoint, perhaps only to end."""
        if current.source is self.source:
            self._place = _Place(current, cached=False)

    def ends_with(self, current: Pass) -> bool:
        """Whether the end of that pass is the end of the training on it."""
        if (place := self._place) is None or not current.source.closes_windows:
            return False
        if (
            current is self._side_pass
            and current.drawn > 1
            and place.of.drawn_at <= current.began_at
        ):
            habits.warn_of_inner_pass()
        return current is place.of and not (self.draws_ahead and place.number < current.drawn - 1)

    def was_cut_short(self, current: Pass) -> bool:
        """Whether the loop left that pass, with a batch in hand, because another loader ran out."""
        place = self._place
        if place is None or place.of is not current or not current.source.closes_windows:
            return False
        in_hand = place.number < current.drawn - 1
        return in_hand and current.drawn_at == self._batches.exhausted_at == self._batches.time

    def stepped_during(self, current: Pass) -> bool:
        return self._stepped_at is not None and self._stepped_at > current.began_at

    def has_new_batch(self) -> bool:
        return any(self.source in (None, each.source) for each in self._drawn_since_step())

    def holds_batches(self) -> bool:
        """Whether the loop has drawn batches ahead, or kept them, that it has yet to train on."""
        place = self._place
        if place is None or not (place.cached or self.draws_ahead):
            return False
        return 0 <= place.number < place.of.drawn - 1

    def _drawn_since_step(self) -> list[Pass]:
        return [each for each in self._batches.running if each.drawn_at > (self._stepped_at or 0)]

    def _candidates(self, origin: Origin) -> list[Batch]:
        known = {batch.of.source for batch in origin.batches}
        newest = self._newest() if origin.unknown and self.source not in known else None
        return [*origin.batches, *([newest] if newest and newest.of.source not in known else [])]

    def _newest(self) -> Batch | None:
        fresh, own = self._drawn_since_step(), self._place.of if self._place else None
        if own in fresh and own is not None:
            return own.newest
        if same := [each for each in fresh if each.source is self.source]:
            return same[-1].newest
        if own is not None and own.running and own.drawn:
            return own.newest
        if self._stepped_at is not None and self.source is None:
            # An optimizer that has done without a loader does not take up the validation data.
            fresh = [each for each in fresh if not each.newest.evaluated]
        first = min(fresh, key=lambda each: (each.newest.evaluated, each.drawn_at), default=None)
        return first.newest if first else None

    def _ends_epoch(self, batch: Batch) -> bool:
        source = batch.of.source
        sliced = self.repeats and source is self.source
        return batch.last and source.closes_windows and self.leads(batch.of) and not sliced

    def _comes_in_turn(self, batch: Batch) -> bool:
        """In a cached pass that is shuffled, the last batch comes at any time, on each rank."""
        place = self._place
        if batch.of.running or batch.number == 0:
            return True
        if place is None or place.of is not batch.of:
            return self.draws_ahead
        return not place.cached or batch.number == place.in_order

    # Doubts

    def warn_of_doubt(self, origin: Origin, reading: Reading | None, counts: bool) -> None:
        """`counts` says that windows have several micro-batches, so that an epoch's end matters."""

        def matters(batch: Batch) -> bool:
            return batch.uneven or (counts and batch.last and batch.of.source.closes_windows)

        found, batch = self._candidates(origin), reading.batch if reading else None
        others = [each for each in found if each != batch]
        if batch not in origin.batches:
            fresh = (each.newest for each in self._drawn_since_step())
            unexplained = [each for each in fresh if each not in found and not each.evaluated]
            doubted = self._could_be_instead(batch)
            # To follow the wrong loader matters at every end of its epochs.
            wrong_loader = batch and counts and any(each.of is not batch.of for each in doubted)
            wrong_filler = batch and unexplained and any(b.uneven for b in (batch, *unexplained))
            if wrong_loader or wrong_filler or any(map(matters, doubted)):
                habits.warn_of_unknown_batch()
            others += unexplained
        if reading is None or batch is None:
            return
        if batch.uneven and any(each.of is batch.of and not each.uneven for each in others):
            habits.warn_of_filler_in_a_shared_loss()
        if counts and self._ends_epoch(batch) and not reading.closes:
            habits.warn_of_last_batch_out_of_turn()
        order = self._batches.sources.index
        if self.source is None and any(order(b.of.source) < order(batch.of.source) for b in others):
            habits.warn_of_two_loaders()

    def _could_be_instead(self, batch: Batch | None) -> list[Batch]:
        """The batches that would be misread, if taking the newest for this loss were wrong."""
        source, place = batch.of.source if batch else None, self._place
        kept = [p.newest for p in self._ended_untrained() if p.drawn and p.source is not source]
        if batch is None:
            return kept
        if place is not None and batch[:2] == (place.of, place.number):
            # Slices of one batch, or else the batches that the step before seemed to leave out.
            return [batch] if place.jumped and batch.uneven else []
        return [*kept, batch] if batch.evaluated else kept

    def _ended_untrained(self) -> list[Pass]:
        """The passes that may have left the loop with batches in hand."""
        if (place := self._place) is not None:
            return [place.of] if not place.of.running and place.trained < place.of.drawn else []
        ended = self._batches.ended.values() if self._stepped_at is None else ()
        return [each for each in ended if each.evaluated is None]

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        sources = self._batches.sources
        loader = sources.index(self.source) if self.source in sources else None
        return {"loader": loader, "repeats": self.repeats, "draws_ahead": self.draws_ahead}

    def load_state_dict(self, state: dict[str, Any], has_stepped: bool) -> None:
        vars(self).update(vars(Follower(self._batches)))
        self._stepped_at = self._batches.time if has_stepped else None
        if state["loader"] is not None and state["loader"] < len(self._batches.sources):
            self.source = self._batches.sources[state["loader"]]
        self.repeats, self.draws_ahead = state["repeats"], state["draws_ahead"]
