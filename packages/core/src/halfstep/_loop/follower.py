"""Which batch a loss belongs to, and whether it ends the epoch: the rules of `docs/loops.md`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from halfstep._data.draws import Draws
from halfstep._data.passes import Batch, Pass, Source
from halfstep._loop import mistakes
from halfstep._loop.origins import Calls


class Reading(NamedTuple):
    """What one backward means for one optimizer."""

    batch: Batch
    known: frozenset[Batch]
    """The batches whose own tensors a model was given."""
    in_hand: Sequence[Batch]
    """Those that any other input may have come from."""
    rows_left: bool


class Follower:
    """An optimizer follows the loader that it trains on, or of several the one drawn first."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self.source: Source | None = None
        self.repeats = False
        """Whether the loop takes several steps on a batch. Its last step is then known too late."""
        self.leaves_rows = False
        """Whether the loop's previous step took only the first rows of its batch."""
        self.latest: Batch | None = None
        self._since = -1
        """When the first batch that it followed was drawn."""
        self._stepped_at: int | None = None
        self._closed_short = self._was_certain = False

    def read(self, calls: Calls) -> Reading | None:
        """It changes nothing, so it also serves before a backward."""
        origins = calls.values()
        known = frozenset[Batch]().union(*(each.batches for each in origins))
        unknown = not calls or any(each.unknown for each in origins)
        in_hand = self._in_hand(known) if unknown else ()
        if not (found := [*known, *in_hand]):
            return None
        source = min(found, key=lambda b: (b.of.source is not self.source, b.drawn_at)).of.source
        batch = max((b for b in found if b.of.source is source), key=lambda b: b.drawn_at)
        rows_left = [each.rows_left for each in origins if batch in each.batches]
        return Reading(batch, known, in_hand, bool(rows_left) and all(rows_left))

    def ends_epoch(self, reading: Reading) -> bool:
        batch, current = reading.batch, reading.batch.of
        if not (current.source.closes_windows and self.leads(current)):
            return False
        more_steps = self.repeats and current.source is self.source
        if more_steps or (reading.rows_left and (batch is self.latest or not self.leaves_rows)):
            return False
        # In a shuffled list, the last batch comes at any time, and at another on each rank.
        anew = batch is not self.latest or self.leaves_rows or not batch.number
        in_turn = anew and current.in_order and current.latest >= batch.number - 1
        return (in_turn or not current.kept) and batch.last

    def leads(self, current: Pass) -> bool:
        """Whether that pass is, or would become, the one that it follows."""
        if self.source is None or current.source is self.source:
            return True
        outer = current.newest is not None and current.newest.drawn_at < self._since
        return outer or not self._is_running(self.source)

    def ends_with(self, current: Pass) -> bool:
        """Whether the loop is done with that pass, now that it has run out."""
        source = current.source
        if not source.closes_windows or current.unplaced or (source.ahead and current.untrained()):
            return False
        if self.latest and self.latest.of is current:
            return True
        return current.resumed and source is self.source and not current.is_misspent

    def stepped(self, reading: Reading | None, closed_short: bool) -> None:
        """A micro-batch has ended. `closed_short` says that its batch cut a window short."""
        self._stepped_at = self._draws.stepped_at = self._draws.time
        if reading is None:
            return
        batch, current = reading.batch, reading.batch.of
        if not self.leads(current):
            return
        # The first batch of one of several loaders may have been only a look at the data.
        if current.source is not self.source and (batch.number or len(reading.in_hand) < 2):
            self.source, self._since, self.repeats = current.source, batch.drawn_at, False
        self.repeats |= (
            batch is self.latest and self._was_certain and (current.running or batch.number > 0)
        )
        self.latest, self._closed_short = batch, closed_short
        self.leaves_rows, self._was_certain = reading.rows_left, not current.unplaced

    # Where the answer would be a guess, and would change an update

    def require_certain(self, reading: Reading | None, calls: Calls, room: int, turn: int) -> None:
        """`turn` numbers this micro-batch, and the window could take `room` more after it."""
        if reading is None:
            if current := self._left_in_hand():
                if current.uneven or current.resumed or (room and current.source.closes_windows):
                    raise mistakes.unknown_batch()
                current.doubt(turn)
            return
        batch, current = reading.batch, reading.batch.of
        if batch.saved_past:
            batch.saved_past = False
            raise mistakes.saved_before_training()
        if batch is self.latest and self._closed_short and current.running:
            raise mistakes.second_step_on_last_batch()
        in_doubt = batch in reading.in_hand and current.older_than(batch)
        # Validation data looks like this, beside a loop that trains on other data.
        only_evaluated = batch in reading.in_hand and batch.evaluated and self.repeats
        if (in_doubt or only_evaluated) and (batch.uneven or (room and self.ends_epoch(reading))):
            raise mistakes.unknown_batch()
        if in_doubt:
            current.doubt(turn)
        else:
            current.unplaced = 0
        current.recognised |= batch in reading.known
        for each in reading.known:
            next_lap = each.of.latest > 0 or (each is self.latest and not self.repeats)
            if (
                each.of.resumed
                and each.of.exhausted
                and not each.number
                and each.trained
                and next_lap
            ):
                raise mistakes.kept_a_resumed_pass()
        if self._draws.several_ranks:
            self._require_fillers_apart(reading, calls)

    def _require_fillers_apart(self, reading: Reading, calls: Calls) -> None:
        """Every rank knows whose batches are fillers, so all raise together."""
        batch, present = reading.batch, reading.batch.round.present
        if any(each.round.present != present for each in reading.in_hand):
            raise mistakes.unknown_batch()
        order = self._draws.sources.index
        for other in (each for each in reading.known if each.round.present != present):
            if other.of.source is batch.of.source:
                raise mistakes.filler_in_a_shared_loss()
            pairs = list(zip(present, other.round.present, strict=True))
            if (False, True) in pairs and order(other.of.source) < order(batch.of.source):
                raise mistakes.loaders_in_doubt()
            joined = any({batch, other} <= each.batches for each in calls.values())
            if (True, False) in pairs and (joined or other.of.is_zipped_with(batch.of)):
                raise mistakes.filler_of_a_second_loader()

    def _in_hand(self, known: frozenset[Batch]) -> list[Batch]:
        """The newest batch of each loader that an input of unknown origin may be from."""
        passes, since = {each.of for each in known}, self._stepped_at or 0
        newest = (each.newest for each in self._draws.running if each.newest and not each.over)
        fresh = [each for each in newest if each.drawn_at > since]
        own = self.latest.of if self.latest else None
        # Of a loader's passes the followed one counts, and else the one that was opened last.
        by_source = {b.of.source: b for b in sorted(fresh, key=lambda each: each.of is own)}
        by_source = {s: b for s, b in by_source.items() if all(p.source is not s for p in passes)}
        found = [b for source, b in by_source.items() if source is self.source or not b.evaluated]
        if not found and self._stepped_at is None and not known:
            found = [b for b in by_source.values() if b.drawn_at == self._draws.time]
        if own and own.newest and own not in passes and own.source not in by_source:
            final = own.unplaced and own.untrained() and not own.older_than(own.newest)
            if (own.running and not own.over and (self.source or not found)) or final:
                found.append(own.newest)
        return found

    def _left_in_hand(self) -> Pass | None:
        """A pass that is over, of which the loop may still hold transformed batches."""
        for source, each in self._draws.ended.items():
            if self.source in (None, source) and not (each.evaluated or each.recognised):
                untold = each.losses or each.uneven or self.source or each.drawn == 1
                if each.over and (len(each.held) > 1 or (each.losses < each.drawn and untold)):
                    return each
        return None

    def _is_running(self, source: Source) -> bool:
        return any(each.source is source for each in self._draws.running)

    def state_dict(self) -> dict[str, Any]:
        sources = self._draws.sources
        loader = sources.index(self.source) if self.source in sources else None
        return {"loader": loader, "repeats": self.repeats, "leaves_rows": self.leaves_rows}

    def load_state_dict(self, state: dict[str, Any], has_stepped: bool) -> None:
        vars(self).update(vars(Follower(self._draws)))
        self._stepped_at = self._draws.time if has_stepped else None
        if state["loader"] is not None and state["loader"] < len(self._draws.sources):
            self.source = self._draws.sources[state["loader"]]
        self.repeats, self.leaves_rows = state["repeats"], state["leaves_rows"]
