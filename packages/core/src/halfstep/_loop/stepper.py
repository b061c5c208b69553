"""Reads one optimizer's part of the loop: its backwards, its `step` and its `zero_grad`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from halfstep._errors import warn
from halfstep._gradients import Number
from halfstep._loop import habits
from halfstep._loop.batches import Batches, Origin
from halfstep._loop.clips import Clip
from halfstep._loop.follower import Follower, Reading
from halfstep._loop.unprepared import OtherSchedulers
from halfstep._step.engine import Engine
from halfstep._step.numbers import is_known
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
    readings: list[Reading] = field(default_factory=list)
    resumed_as_last: bool = False
    weights_version: int | None = None


class Stepper:
    def __init__(self, engine: Engine, window: Window, batches: Batches) -> None:
        self.engine, self.window = engine, window
        self.follower = Follower(batches)
        self.schedulers = OtherSchedulers(window)
        self.tickers: list[Callable[[], None]] = []
        """For each prepared scheduler, what gives it the tick of a window that closed early."""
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
        self.lost_clip = False
        """Whether a version 1 checkpoint spoke of a clip for this window, and did not hold it."""
        self._edited_too_early = False

    @property
    def full(self) -> bool:
        """Whether the micro-batch in progress fills the window."""
        return self.window.ended.micro_batches + 1 >= self.engine.settings.size

    @property
    def closing(self) -> bool:
        if self.full or self.micro_batch.resumed_as_last:
            return True
        return any(reading.closes for reading in self.readings())

    def readings(self) -> list[Reading]:
        if self.micro_batch.backwards:
            return self.micro_batch.readings
        reading = self.follower.read(Origin())
        return [] if reading is None else [reading]

    def before_backward(self, several: bool) -> None:
        window = self.window
        if window.unsaved:
            self.zero_grad(self.set_to_none)
        if not (self.engine.plain or self.sharers):
            # A fused update changes the gradients without a trace in their fingerprint.
            if window.phase is Phase.SPENT and window.take_fingerprint():
                self._edited_too_early = True
            self._check_gradients(changed_by_backward=not window.fingerprint)
            self._check_weights()
        elif window.reached and self.engine.settings.max_grad_norm and not self.sharers:
            self._check_weights()  # the original optimizer would step without the clip
        if not self.micro_batch.backwards:
            self.clips, self.lost_clip = [], False
        # In a GAN, the generator's loss also reaches the critic, whose zero_grad drops that.
        if (
            several
            and window.ended.micro_batches
            and self.awaits_zero_grad
            and window.set_aside is None
        ):
            self.engine.set_aside(window)

    def after_backward(self, reading: Reading | None, weight: Number | None, own: bool) -> None:
        """`weight` is None for a filler, and wherever it need not match the other backwards'."""
        current = self.micro_batch
        current.backwards += 1
        if not current.own_backwards:
            current.readings = []
        if reading is not None and (own or not current.own_backwards):
            current.readings = [*current.readings[-1:], reading]
        current.own_backwards += own
        if own and weight is not None:
            if current.weight is None:
                current.weight = weight
            elif weight is not current.weight and not _known_to_be_equal(weight, current.weight):
                current.other_weight = weight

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
            require_same(current.weight, current.other_weight, strictly=True)

    def end_micro_batch(self, closing: bool) -> None:
        engine, current = self.engine, self.micro_batch
        for other in self.sharers:
            took_them = other.awaits_zero_grad and not current.backwards
            if not engine.plain and (other.window.ended.micro_batches or took_them):
                raise habits.shared_gradients()
            other.forget_micro_batch()
        self.complete_gradients()
        size, readings = engine.settings.size, self.readings()
        if size > 1 and _are_separate_batches(current, size):
            habits.warn_of_own_count(current.own_backwards, size)
        # Of several backwards, the latest on the followed loader says where the loop is.
        leading = [each for each in readings if self.follower.leads(each.batch.of)]
        latest = (leading or readings)[-1] if readings else None
        self.follower.stepped(latest, closed_short=closing and not self.full)
        engine.end_micro_batch(self.window)
        self.micro_batch, self.steps = MicroBatch(), self.steps + 1
        self.awaits_zero_grad, self.closed_early = True, False

    def close(self, give_loss: bool = False) -> None:
        window, edited, self._edited_too_early = self.window, self._edited_too_early, False
        unscaled = window.phase is Phase.UNSCALED
        self.edits_gradients = unscaled and window.take_fingerprint() != window.fingerprint
        self.usual_clips, self.clips = self.clips, []
        self.engine.close(window, give_loss)
        if edited and window.last_step.status == "applied":
            habits.warn_of_edit()

    def zero_grad(self, set_to_none: bool) -> None:
        window = self.window
        self.awaits_zero_grad, self.set_to_none = False, set_to_none
        if window.set_aside is not None:
            self.drop_stray_gradients()
        elif not window.ended.micro_batches:
            self.engine.discard(window, set_to_none)
            self._edited_too_early = False
            if self.micro_batch.backwards:
                self.micro_batch = MicroBatch()
        elif window.reached:
            habits.warn_of_zero_grad()

    def drop_stray_gradients(self) -> None:
        self.engine.take_back(self.window, keep_new=False)
        self.micro_batch = MicroBatch()

    def forget_micro_batch(self) -> None:
        self.engine.forget_micro_batch(self.window)
        self.micro_batch = MicroBatch()

    def _check_gradients(self, changed_by_backward: bool) -> None:
        """`changed_by_backward` says that nothing else can explain a change."""
        window = self.window
        if (
            window.phase is Phase.UNSCALED
            or (now := window.take_fingerprint()) == window.fingerprint
        ):
            return
        if now and changed_by_backward:
            raise habits.foreign_gradients()
        if not now and window.ended.micro_batches and window.set_aside is None:
            raise habits.cleared_gradients()
        self._edited_too_early = bool(now)

    def _check_weights(self) -> None:
        """Between two backwards of a micro-batch, only another optimizer can have stepped."""
        current, window = self.micro_batch, self.window
        groups = window.optimizer.param_groups
        before = current.weights_version
        current.weights_version = sum(p._version for g in groups for p in g["params"][-1:])
        # A fused optimizer leaves the versions alone, but its zero_grad shows.
        cleared = current.own_backwards > 1 and window.fingerprint and not window.take_fingerprint()
        if window.reached and (before not in (None, current.weights_version) or cleared):
            habits.warn_of_original_optimizer()

    def state_dict(self) -> dict[str, Any]:
        current = self.micro_batch
        return {
            "steps": self.steps,
            "backwards": current.backwards,
            "weight": current.weight,
            "last_batch": current.resumed_as_last or any(r.closes for r in current.readings),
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
        self._edited_too_early, self.lost_clip = False, state.get("lost_clip", False)
        self.follower.load_state_dict(state["follows"], has_stepped=self.steps > 0)
        self.schedulers.forget()


def require_same(first: Number, second: Number | None, strictly: bool) -> None:
    """Two different tensors on the device cost a read here."""
    if second is None or first is second or first == second:
        return
    message = habits.two_weights(float(first), float(second))
    if strictly:
        raise ValueError(message)
    warn(message)


def _known_to_be_equal(one: Number, other: Number) -> bool:
    return is_known(one) and is_known(other) and bool(one == other)


def _are_separate_batches(current: MicroBatch, size: int) -> bool:
    """Two backwards are usually two losses of one batch, unless a loader shows otherwise."""
    if current.own_backwards < 2:
        return False
    if len(current.readings) < 2:
        return current.own_backwards > 2 and not current.own_backwards % size
    one, other = (reading.batch for reading in current.readings)
    return one.of.source is other.of.source and one != other
