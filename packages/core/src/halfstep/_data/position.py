"""Where a loader stands: which of its passes are epochs, and where a checkpoint takes up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from halfstep._data.draws import Draws
from halfstep._data.passes import Batch, Pass, Round


class Start(NamedTuple):
    """Of a pass that has not begun."""

    epoch: int = 0
    number: int = 0
    loaded: Mapping[str, Any] | None = None
    """The state that it goes on from."""

    @property
    def midway(self) -> bool:
        return bool(self.loaded and self.loaded["pass"])


class Position:
    def __init__(self, draws: Draws, start: Start) -> None:
        self._draws, self._start = draws, start
        self._passes: list[Pass] = []
        """Since `_start`, with the one that was drawn from last at the end."""

    def note(self, current: Pass) -> None:
        """It has begun, or given a batch."""
        if self._passes[-1:] != [current]:
            latest = self._latest_epoch()
            staying = (each for each in self._passes if each.running or each is latest)
            self._passes = [*(each for each in staying if each is not current), current]

    def in_progress(self) -> Pass | None:
        """The pass that a checkpoint goes on with, if it does not lie between epochs."""
        latest = self._latest_epoch()
        if latest and ((latest.running and not latest.over) or self._to_repeat(latest)):
            return latest
        for each in reversed(self._passes):
            if each is latest:
                break
            measures = each.evaluated and each.source.trains
            before_resuming = self._start.midway and not (latest or each.resumed)
            if each.running and not (each.over or measures or before_resuming):
                return each
        # After a `break`. An evaluation that was cut short is not resumed.
        if latest and not (latest.over or latest.round.last):
            unheard = not self._draws.has_optimizer and latest.with_gradients
            return latest if latest.trained or latest.stepped or unheard else None
        return None

    def next_start(self, measuring: bool = False) -> Start:
        """A pass that was broken off is an epoch, unless it got no further than its first batch."""
        outer = self.in_progress()
        if measuring and outer and outer.running and outer.with_gradients:
            return Start(outer.epoch + 1, outer.number + 1)
        if latest := self._latest_epoch():
            further = not latest.at_first_batch or latest.round.last
            return Start(latest.epoch + further, latest.number + further)
        return self._start

    def is_epoch(self, current: Pass) -> bool:
        draws, source = self._draws, current.source
        if current.trained:
            return True
        if source.trains:
            if current.evaluated or current.is_misspent or not current.over:
                return False
            # Its losses are yet to come, or the loop passed over the little that was left of it.
            return source.ahead or current.resumed
        # No loss leads back to a loader of targets, or to one for validation.
        if current.stepped or (current.running and draws.stepped_during(current)):
            return True
        if current.drawn <= 1 and not current.over:
            return False
        if draws.has_optimizer and draws.stepped_at is None and not current.resumed:
            return len(current.held) > 1 and not current.evaluated
        return not any(
            each.running and not each.over and each.serial < current.serial and each.drawn > 1
            for each in self._passes
        )

    def resume_after(self, current: Pass) -> Round:
        return waiting[0].before if (waiting := self._to_repeat(current)) else current.round

    def _to_repeat(self, current: Pass) -> list[Batch]:
        """The loop may hold batches that it has yet to train on, and those must come again."""
        if self._waits(current):
            return current.waiting()
        # Targets, say, go back as far as the inputs that were drawn with them.
        first = current.drawn
        for each in filter(self._waits, (*self._draws.running, *self._draws.ended.values())):
            if each.is_zipped_with(current):
                first = min(first, each.waiting()[0].number)
            elif not current.over and each.source is not current.source:
                first = min(first, current.drawn - len(each.waiting()))
        unused = (each for each in current.held if not (each.trained or each.evaluated))
        return sorted((b for b in unused if b.number >= first), key=lambda each: each.number)

    def _waits(self, current: Pass) -> bool:
        source, waiting = current.source, [b for b in current.waiting() if not b.evaluated]
        if not (source.trains and (current.trained or current.running)):
            return False
        # A batch in hand may also be one that the loop passes over, in a loop that does so.
        skipping = source.skips or current.drawn > current.latest + 2
        just_one = current.running and len(waiting) == 1 and not source.ahead
        return bool(waiting) and not (just_one and skipping)

    def _latest_epoch(self) -> Pass | None:
        return next(filter(self.is_epoch, reversed(self._passes)), None)


def why_inexact(current: Pass) -> str | None:
    """What keeps a checkpoint from saying where the loop is in that pass."""
    if current.unplaced % (current.drawn or 1) and (current.running or len(current.held) > 1):
        return (
            "The loop holds several batches and transforms them, so halfstep cannot tell which it "
            "has trained on. Transform them in the dataset, the collate function or the model."
        )
    mid_list = current.latest < current.drawn - 1 and current.losses % (current.drawn or 1)
    if current.again and current.in_order and mid_list:
        return (
            "The loop is going through batches that it has kept, as itertools.cycle does, and a "
            "checkpoint holds no batches. Draw them anew, with `while True: yield from loader`."
        )
    left = [each.number for each in current.held if not each.trained and current.kept]
    out_of_order = current.shuffled or (mid_list and min(left, default=0) < current.latest)
    if left and out_of_order and not current.again:
        return (
            "The loop is going through a list of batches, and not in order. Save at the end of "
            "that list, or iterate over the loader itself."
        )
    return None
