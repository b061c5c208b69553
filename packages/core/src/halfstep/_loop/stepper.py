"""Reads one optimizer's part of the loop: its backwards, its `step` and its `zero_grad`."""

from dataclasses import dataclass, field
from typing import Any

from halfstep._data.draws import Draws
from halfstep._data.passes import Batch
from halfstep._gradients import Number
from halfstep._loop import mistakes
from halfstep._loop.clips import Clip
from halfstep._loop.follower import Follower, Reading
from halfstep._loop.unprepared import OtherSchedulers
from halfstep._step.engine import Engine
from halfstep._step.numbers import is_known
from halfstep._step.verdict import DROPPED, dropped_backward
from halfstep._step.window import Phase, Window


@dataclass
class MicroBatch:
    """What the loop has done since this optimizer's last `step`."""

    backwards: int = 0
    own_backwards: int = 0
    """Those that reached it."""
    weight: Number | None = None
    other_weight: Number | None = None
    """A later backward's, if it may differ."""
    reading: Reading | None = None
    """Of the latest backward on the loader that it follows, or else on any."""
    batches: set[Batch] = field(default_factory=set)
    inputs: set[object] = field(default_factory=set)
    """Of the backwards that came from no prepared loader."""
    resumed_as_last: bool = False


class Stepper:
    def __init__(self, engine: Engine, window: Window, draws: Draws) -> None:
        self.engine, self.window = engine, window
        self.follower = Follower(draws)
        self.other_schedulers = OtherSchedulers(window)
        self.schedulers: list[Any] = []
        """The `ScheduleKeeper` of each prepared one."""
        self.sharers: list[Stepper] = []
        """The other optimizers that hold some of its parameters."""
        self.steps = 0
        self.micro_batch = MicroBatch()
        self.awaits_zero_grad = False
        self.set_to_none = True
        """What the loop's latest `zero_grad` asked for."""
        self.closed_early = False
        """Whether `close_window` has ended the micro-batch whose `step` is still to come."""

        self.clips: list[Clip] = []
        """Those that the latest micro-batch asked for."""
        self.usual_clips: list[Clip] = []
        """Those that the last update got."""
        self.edits_gradients = False
        """Whether the loop itself changed the last update's true gradients."""
        self._edited_too_early = False

    @property
    def room(self) -> int:
        """How many micro-batches the window can take after the one in progress."""
        return max(0, self.engine.settings.size - self.window.ended.micro_batches - 1)

    @property
    def closing(self) -> bool:
        if not self.room or self.micro_batch.resumed_as_last:
            return True
        reading = self.reading()
        return reading is not None and self.follower.ends_epoch(reading)

    def reading(self) -> Reading | None:
        return self.micro_batch.reading if self.micro_batch.backwards else self.follower.read({})

    def before_backward(self, several: bool) -> None:
        window = self.window
        if window.unsaved:
            self.zero_grad(self.set_to_none)
        if not (self.engine.plain or self.sharers):
            # A fused update changes the gradients without a trace in their fingerprint.
            if window.phase is Phase.SPENT and window.take_fingerprint():
                self._edited_too_early = window.has_gradients()
                self.engine.note_gradients([window])
            self._check_gradients(changed_by_backward=not window.fingerprint)
        if not self.micro_batch.backwards:
            self.clips = []
        # In a GAN, the generator's loss also reaches the critic, whose zero_grad drops that.
        strays = several and self.awaits_zero_grad and window.ended.micro_batches
        if strays and window.set_aside is None:
            self.engine.set_aside(window)

    def after_backward(self, reading: Reading | None, weight: Number | None, own: bool) -> None:
        """`weight` is None for a filler, and wherever it need not match the other backwards'."""
        current, leads = self.micro_batch, self.follower.leads
        current.backwards += 1
        if not current.own_backwards:
            current.reading = reading
        elif own and reading:
            earlier = current.reading
            if earlier is None or leads(reading.batch.of) or not leads(earlier.batch.of):
                current.reading = reading
        current.own_backwards += own
        if own and reading:
            current.batches.add(reading.batch)
        if own and weight is not None:
            if current.weight is None:
                current.weight = weight
            elif weight is not current.weight and not _known_to_be_equal(weight, current.weight):
                current.other_weight = weight

    def require_one_batch(self) -> None:
        """Backwards before one step are losses of one batch, unless their inputs show otherwise."""
        current, size = self.micro_batch, self.engine.settings.size
        if len({batch.of.source for batch in current.batches}) < len(current.batches):
            raise mistakes.own_count(len(current.batches), size)
        if current.inputs and not len(current.inputs) % size:
            raise mistakes.own_count(len(current.inputs), size)

    def complete_gradients(self) -> None:
        """Check the micro-batch in progress, and join its gradients with the window's."""
        engine, window, current = self.engine, self.window, self.micro_batch
        if not engine.plain:
            self._check_gradients(changed_by_backward=not window.reached)
        elif not current.backwards:
            engine.count_plain_backward(window)
        if window.set_aside is not None:
            engine.take_back(window, keep_new=True)
        if engine.settings.weighted and current.weight is not None:
            require_same(current.weight, current.other_weight)

    def end_micro_batch(self, closing: bool) -> None:
        engine, current = self.engine, self.micro_batch
        for other in self.sharers:
            took_them = other.awaits_zero_grad and not current.backwards
            if not engine.plain and (other.window.ended.micro_batches or took_them):
                raise mistakes.shared_gradients()
            other.forget_micro_batch()
        if engine.settings.size > 1:
            self.require_one_batch()
        self.complete_gradients()
        reading = self.reading()
        if reading and engine.plain and not current.backwards:  # after a plain `loss.backward()`
            reading.batch.of.train_on(reading.batch)
        self.follower.stepped(reading, closed_short=closing and bool(self.room))
        engine.end_micro_batch(self.window)
        self.micro_batch, self.steps = MicroBatch(), self.steps + 1
        self.awaits_zero_grad, self.closed_early = True, False

    def close(self, give_loss: bool = False) -> None:
        window, edited, self._edited_too_early = self.window, self._edited_too_early, False
        unscaled = window.unscaled is not None
        self.edits_gradients = unscaled and window.take_fingerprint() != window.fingerprint
        self.usual_clips, self.clips = self.clips, []
        self.engine.close(window, give_loss, mistakes.edited_gradients() if edited else None)

    def zero_grad(self, set_to_none: bool) -> None:
        engine, window = self.engine, self.window
        self.awaits_zero_grad, self.set_to_none = False, set_to_none
        if window.set_aside is not None:
            self.drop_stray_gradients()
        elif not window.ended.micro_batches:
            engine.discard(window, set_to_none)
            self._edited_too_early = False
            if self.micro_batch.backwards:
                self.micro_batch = MicroBatch()
        elif window.reached and self.micro_batch.own_backwards:
            # This is also how the ranks that did not run out of memory leave the batch out.
            if not (window.spoiled or (engine.streams.world_size > 1 and engine.can_skip_together)):
                raise dropped_backward()
            engine.spoil(window, DROPPED)
            self.forget_micro_batch()

    def drop_stray_gradients(self) -> None:
        self.engine.take_back(self.window, keep_new=False)
        self.micro_batch = MicroBatch()

    def forget_micro_batch(self) -> None:
        self.engine.forget_micro_batch(self.window)
        self.micro_batch = MicroBatch()

    def _check_gradients(self, changed_by_backward: bool) -> None:
        """`changed_by_backward` says that nothing else can explain a change."""
        window = self.window
        if window.unscaled is not None or (now := window.take_fingerprint()) == window.fingerprint:
            return
        if now and changed_by_backward:
            raise mistakes.foreign_gradients()
        if not now and window.ended.micro_batches and window.set_aside is None:
            raise mistakes.cleared_gradients()
        self._edited_too_early = bool(now) and (
            window.phase is Phase.OPEN or window.has_gradients()
        )

    def state_dict(self) -> dict[str, Any]:
        current = self.micro_batch
        ends_epoch = current.reading is not None and self.follower.ends_epoch(current.reading)
        return {
            "steps": self.steps,
            "backwards": current.backwards,
            "weight": current.weight,
            "last_batch": current.resumed_as_last or ends_epoch,
            "awaits_zero_grad": self.awaits_zero_grad,
            "set_to_none": self.set_to_none,
            "closed_early": self.closed_early,
            "edits_gradients": self.edits_gradients,
            "follows": self.follower.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        backwards, reached = state["backwards"], self.window.reached
        self.micro_batch = MicroBatch(backwards, int(reached), state["weight"])
        self.micro_batch.resumed_as_last = state["last_batch"] and not state["awaits_zero_grad"]
        for name in ("steps", "awaits_zero_grad", "set_to_none", "closed_early", "edits_gradients"):
            setattr(self, name, state[name])
        self._edited_too_early = False
        self.follower.load_state_dict(state["follows"], has_stepped=self.steps > 0)
        self.other_schedulers.forget()


def require_same(first: Number, second: Number | None) -> None:
    """Two different tensors on the device cost a read here."""
    if not (second is None or first is second or first == second):
        raise mistakes.two_weights(float(first), float(second))


def _known_to_be_equal(one: Number, other: Number) -> bool:
    return is_known(one) and is_known(other) and bool(one == other)
