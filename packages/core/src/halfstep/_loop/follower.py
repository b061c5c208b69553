"""An optimizer follows one loader: the one that it trains on, or of several the one begun first.

Only that loader's last batch closes its window. Which batch a loss came from is known if the model
was given the batch's own tensors. If not, the order of drawing decides, and where that leaves
doubt about a filler or a window's end, the loop is warned.
"""

from typing import Any, NamedTuple

from halfstep._loop import habits
from halfstep._loop.batches import Batch, Batches, Origin, Pass, Source


class Reading(NamedTuple):
    """What one backward means for one optimizer."""

    batch: Batch
    filler: bool
    closes: bool
    drawn_ahead: bool = False


class Follower:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.source: Source | None = None
        self._since = 0
        """When the first pass over that loader began."""
        self._pass: Pass | None = None
        self._number = -1
        """Of the batch that the latest step trained on."""
        self._in_order = 0
        """How many of the pass's batches it has trained on one after another, from the first."""
        self._cached = False
        """Whether the pass was over before this round of training on it began."""
        self._passed_over = self._passed_over_first = 0
        """How many batches the latest step, and the pass's first, left out."""
        self._stepped_at: int | None = None
        self._side_pass: Pass | None = None
        self._closed_short = False

        self.repeats = False
        """Whether the loop takes several steps on a batch. Its last step is then known too late."""
        self.draws_ahead = False

    def read(self, origin: Origin, warn: bool = False) -> Reading | None:
        """Find the batch behind a loss. It changes nothing, so it also serves before a backward."""
        known = {batch.of.source for batch in origin.batches}
        inferred, ahead = None, False
        if origin.unknown and self.source not in known:
            inferred, ahead = self._by_order()
        found = [
            *origin.batches,
            *([inferred] if inferred and inferred.of.source not in known else []),
        ]
        if not found:
            if warn and self._batches.ended_uneven and self._stepped_at is None:
                habits.warn_of_unknown_filler()
            return None
        batch = min(found, key=lambda b: (self._began(b.of), -b.of.began_at, -b.number))
        together = [each for each in found if each.of.source is batch.of.source]
        if warn:
            self._warn_of_doubt(batch, found, inferred, ahead or self.draws_ahead)
        filler = all(each.filler for each in together)
        return Reading(batch, filler, self._closes(batch), ahead and batch is inferred)

    def leads(self, current: Pass) -> bool:
        """Whether that pass is, or would become, the one that it follows."""
        if self.source is None or current.source is self.source:
            return True
        running = any(each.source is self.source for each in self._batches.running)
        return not running or current.began_at < self._since

    def stepped(self, reading: Reading | None, closed_short: bool) -> None:
        """A micro-batch has ended. `closed_short` says that its batch cut a window short."""
        self._stepped_at = self._batches.time
        if reading is None:
            return
        current, number = reading.batch
        if not self.leads(current):
            self._side_pass = current
            return
        if current is not self._pass:
            self._follow(current)
        # A cached pass of one batch is an epoch each time.
        repeated = number == self._number and not (self._cached and current.drawn == 1)
        if (repeated or reading.drawn_ahead) and self._closed_short:
            habits.warn_of_misread_last_batch()
        if reading.drawn_ahead or (current.running and number < current.drawn - 1):
            self.draws_ahead = True
        elif repeated:
            self.repeats = True
        elif number < self._number:
            self._cached, self._in_order = not current.running, 0
        self._passed_over = max(number - self._number - 1, 0)
        if self._number < 0:
            self._passed_over_first = self._passed_over
        self._in_order += number == self._in_order
        self._number, self._closed_short = number, closed_short and number > self._number

    def resume(self, current: Pass) -> None:
        """A pass goes on from a checkpoint, perhaps only to end."""
        if current.source is self.source:
            self._follow(current)
            self._since = -1

    def ends_with(self, current: Pass) -> bool:
        """Whether the end of that pass is the end of the training on it."""
        if current is self._side_pass and current.source.closes_windows and self._pass is not None:
            if self._pass.drawn_at <= current.began_at and current.drawn > 1:
                habits.warn_of_inner_pass()
            return False
        waiting = self.draws_ahead and self._number < current.drawn - 1
        return current is self._pass and current.source.closes_windows and not waiting

    def stepped_during(self, current: Pass) -> bool:
        return self._stepped_at is not None and self._stepped_at > current.began_at

    def has_new_batch(self) -> bool:
        """Whether its loader has yielded a batch since its last step."""
        running = (each for each in self._batches.running if self.source in (None, each.source))
        return any(each.drawn_at > (self._stepped_at or 0) for each in running)

    def state_dict(self) -> dict[str, Any]:
        sources = self._batches.sources
        loader = sources.index(self.source) if self.source in sources else None
        return {"loader": loader, "repeats": self.repeats, "draws_ahead": self.draws_ahead}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Follower(self._batches)))
        if state["loader"] is not None and state["loader"] < len(self._batches.sources):
            self.source, self._since = self._batches.sources[state["loader"]], -1
        self.repeats, self.draws_ahead = state["repeats"], state["draws_ahead"]

    def _follow(self, current: Pass) -> None:
        if current.source is not self.source:
            self.source, self._since = current.source, current.began_at
            self.repeats = self.draws_ahead = False
        self._pass, self._number, self._in_order = current, -1, 0
        self._cached = not (current.running or self.draws_ahead)
        self._passed_over = self._passed_over_first = 0
        self._closed_short = False

    def _began(self, current: Pass) -> int:
        return self._since if current.source is self.source else current.began_at

    def _closes(self, batch: Batch) -> bool:
        current = batch.of
        if not (batch.last and current.source.closes_windows and self.leads(current)):
            return False
        if self.repeats and current.source is self.source:
            return False
        own = current is self._pass
        if current.running or (own and not self._cached):
            return True
        # In a cached pass that is shuffled, the last batch may come at any time.
        return batch.number == 0 or (own and batch.number == self._in_order)

    def _by_order(self) -> tuple[Batch | None, bool]:
        """The batch that the order of drawing points to, and whether it was drawn ahead."""
        own, following = self._pass, self._number + 1
        if own is not None and following < own.drawn and (own.running or self.draws_ahead):
            return Batch(own, following) if self.draws_ahead else own.newest, False
        fresh = [each for each in self._batches.running if each.drawn_at > (self._stepped_at or 0)]
        if same := [each for each in fresh if each.source is self.source]:
            return Batch(same[-1], 0) if self.draws_ahead else same[-1].newest, False
        if own is not None and own.running and own.drawn:
            # A step without a draw is on the same batch, or on one of those that were passed over.
            if self._passed_over and not self.repeats:
                return Batch(own, following - self._passed_over), True
            return own.newest, False
        if fresh:
            batch = min(fresh, key=lambda each: (each.newest.evaluated, each.began_at)).newest
            # An optimizer that has done without a loader does not take up the validation data.
            idle = batch.evaluated and self.source is None and self._stepped_at is not None
            return None if idle else batch, False
        if own is not None and self._passed_over_first and not self.draws_ahead:
            return own.newest, True  # the loop has been a batch behind the loader all along
        return None, False

    def _warn_of_doubt(
        self, batch: Batch, found: list[Batch], inferred: Batch | None, ahead: bool
    ) -> None:
        others = [each for each in found if each is not batch]
        if batch.uneven and any(each.of is batch.of and not each.uneven for each in others):
            habits.warn_of_filler_in_a_shared_loss()
        if batch is inferred:
            unexplained = [
                each.newest
                for each in self._batches.running
                if each.source is not batch.of.source and each.drawn_at > (self._stepped_at or 0)
                if not each.newest.evaluated and each.newest not in found
            ]
            others += unexplained
            if (ahead and batch.of.newest.uneven) or (
                unexplained and any(each.uneven for each in (batch, *unexplained))
            ):
                habits.warn_of_unknown_filler()
        order = self._batches.sources.index
        if self.source is None and any(order(o.of.source) < order(batch.of.source) for o in others):
            habits.warn_of_two_loaders()
