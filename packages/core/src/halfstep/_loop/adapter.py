"""Turns the calls of a plain loop into orders for the engine."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._gradients import Number
from halfstep._loop import habits
from halfstep._loop.batches import Batches, Pass
from halfstep._loop.clips import Clip
from halfstep._loop.follower import Reading
from halfstep._loop.looks import Looks
from halfstep._loop.stepper import Stepper, require_same
from halfstep._loop.unprepared import OtherOptimizers
from halfstep._protocols import Backend, Scaler
from halfstep._ranks.layout import Layout
from halfstep._step.engine import Engine, Settings
from halfstep._step.window import Phase, clear

Accumulate = int | Literal["manual"]


class LoopAdapter:
    def __init__(
        self,
        backend: Backend,
        scaler: Scaler,
        accumulate: Accumulate,
        max_grad_norm: float | None,
        guard: bool,
        bf16_weights: bool,
        layout: Layout,
    ) -> None:
        settings = Settings(1, False, max_grad_norm, guard, bf16_weights)
        self.engine = Engine(backend, scaler, settings, layout)
        self.steppers: list[Stepper] = []
        self.batches = Batches()
        self.others = OtherOptimizers(self.engine)
        self.first_accumulate = accumulate
        self.resize(accumulate)
        self._given: tuple[object, int | None, Number] = (None, None, 1.0)
        """The latest weight, as the loop passed it, its version, and as the engine takes it."""
        self._just_closed: bool | None = None
        """What `closes_window` keeps answering between a step and the loader's next batch."""
        self._reads_sync = False
        self.looks: Looks | None = None
        """From a load until the next loss."""

    def backward(
        self, loss: Tensor, weight: object, last: bool | None, options: Mapping[str, Any]
    ) -> None:
        """`last` is the loop's own word on whether this is the window's last backward."""
        engine, steppers = self.engine, self.steppers
        number = self._weigh(weight)
        readings = self._read_batches(loss) if self.batches.time else {}
        filler = bool(readings) and all(reading.filler for reading in readings.values())
        for stepper in steppers:
            stepper.before_backward(several=len(steppers) > 1)
        self._just_closed = self.looks = None
        if last is None and engine.reducers:
            closes = any(reading.closes for reading in readings.values())
            last = closes or any(stepper.full for stepper in steppers)

        counted = engine.numbers.unless(filler, number)
        reached = engine.add(loss, counted, bool(last), self.manual, options)
        clips = engine.settings.max_grad_norm is not None
        if clips or not engine.plain or self.others.some_are_narrow:
            self.others.after_backward(loss)
        must_match = None if filler or self.manual else number
        for stepper in steppers:
            reading, own = readings.get(stepper), stepper.window in reached
            if self.manual and own:  # where each backward ends a micro-batch
                stepper.follower.stepped(reading, closed_short=False)
                reading = None
            stepper.after_backward(reading, must_match, own)

    def step(self, stepper: Stepper, give_loss: bool = False) -> None:
        if stepper.closed_early and not stepper.micro_batch.backwards:
            stepper.closed_early = False
            return
        if self.end_micro_batch(stepper):
            stepper.close(give_loss)
        self.engine.backend.flush()

    def end_micro_batch(self, stepper: Stepper) -> bool:
        """Returns whether the window is to close."""
        closing, follower, counts = stepper.closing, stepper.follower, self.engine.settings.size > 1
        if counts or not stepper.tickers:
            unguarded = counts and not (self._reads_sync or stepper.tickers)
            stepper.schedulers.check(may_tick_per_micro_batch=unguarded)
        stepper.end_micro_batch(closing)
        one_step_per_batch = counts and not (follower.repeats or follower.draws_ahead)
        if one_step_per_batch and any(p.source is follower.source for p in self.batches.running):
            self._just_closed = closing
        return closing

    def zero_grad_of(self, parameters: set[Tensor], set_to_none: bool) -> None:
        """A model's `zero_grad`. The model may hold all, some or none of a window's parameters."""
        loose = set(parameters)
        for stepper in self.steppers:
            window, hidden = stepper.window, stepper.window.hidden
            owned = set(window.parameters())
            loose -= owned
            if not (ours := owned & parameters):
                continue
            rest = (slot for p in owned - ours for slot in (p, hidden.get(p, p)))
            if window.ended.micro_batches and window.set_aside is None:
                stepper.awaits_zero_grad, stepper.set_to_none = False, set_to_none
            elif all(slot.grad is None for slot in rest):
                stepper.zero_grad(set_to_none)
            else:
                clear([hidden[p] for p in ours if p in hidden], set_to_none=True)
                clear(ours, set_to_none or window.set_aside is not None)
                self.engine.note_gradients([window])
        clear(loose, set_to_none)

    def close_early(self, steppers: Iterable[Stepper]) -> None:
        """Close partial windows, with the clip, tick and `zero_grad` that full ones get."""
        steppers, one = list(steppers), len(self.steppers) == 1
        for stepper in steppers:
            window = stepper.window
            if window.set_aside is not None and not one:
                stepper.drop_stray_gradients()
            begun = window.reached and (window.ended.micro_batches or self.manual)
            if stepper.micro_batch.backwards and (one or begun):
                stepper.end_micro_batch(closing=False)
                stepper.closed_early = True
        steppers = [stepper for stepper in steppers if stepper.window.ended.micro_batches]
        clips: dict[Clip, None] = {}
        for stepper in steppers:
            if stepper.window.phase is not Phase.UNSCALED:
                if stepper.edits_gradients or (stepper.lost_clip and not stepper.clips):
                    habits.warn_of_missed_edit(left_open=False)
                stepper.clips = stepper.clips or stepper.usual_clips
                clips.update(dict.fromkeys(stepper.clips))
                if stepper.clips:
                    self.engine.unscale(stepper.window)
        for clip in clips:
            clip.apply(self.engine)
        for stepper in steppers:
            edits = stepper.edits_gradients
            stepper.close()
            stepper.edits_gradients |= edits
            # The loop's own zero_grad came while the window was open, and did nothing.
            stepper.zero_grad(stepper.set_to_none)
            for tick in stepper.tickers:
                tick()
        self.engine.backend.flush()

    def closes_window(self) -> bool:
        self._reads_sync = True
        if self.engine.settings.size == 1:
            return True
        if self._just_closed is not None:
            return self._just_closed
        steppers = self.steppers
        never_stepped = len(steppers) == 1 and not steppers[0].steps
        if never_stepped and steppers[0].micro_batch.backwards > 2 * self.engine.settings.size:
            habits.warn_of_waiting_for_sync()
        current = [s for s in steppers if s.window.reached and not s.awaits_zero_grad]
        if not current:
            in_use = [s for s in steppers if s.window not in self.engine.units.idle]
            current = sorted(in_use, key=lambda stepper: stepper.steps)[:1]
        return any(stepper.closing for stepper in current)

    def unscale(self, steppers: Iterable[Stepper]) -> None:
        for stepper in steppers:
            if stepper.closing and stepper.window.phase is not Phase.UNSCALED:
                stepper.complete_gradients()
                self.engine.unscale(stepper.window)

    def clip(self, clip: Clip) -> Tensor | None:
        """Clip now if a window is closing, and keep the clip in case it closes early."""
        owners = [s for s in self.steppers if not clip.parameters.isdisjoint(s.window.parameters())]
        if not owners:
            raise ValueError(
                "None of these parameters belongs to a prepared optimizer. Pass model.parameters() "
                "afresh on each call, and prepare the optimizer."
            )
        # Of optimizers that share parameters, only one at a time has its turn.
        for stepper in list(owners):
            if any(s in owners and _claim(s) >= _claim(stepper) for s in stepper.sharers):
                owners.remove(stepper)
        self.unscale(owners)
        for stepper in owners:
            if clip not in stepper.clips:
                stepper.clips.append(clip)
        return clip.apply(self.engine)

    def is_filler(self, features: Iterable[Tensor]) -> bool:
        """Whether they come from a filler. Without a graph, the newest batch is theirs."""
        if not torch.is_grad_enabled():
            newest = max(self.batches.running, key=lambda each: each.drawn_at, default=None)
            return newest is not None and newest.newest.filler
        origin = self.batches.behind(features)
        readings = [found for s in self.steppers if (found := s.follower.read(origin))]
        return bool(readings) and all(reading.filler for reading in readings)

    def _read_batches(self, loss: Tensor) -> dict[Stepper, Reading]:
        origin, settings, readings = self.batches.behind([loss]), self.engine.settings, {}
        for stepper in self.steppers:
            if reading := stepper.follower.read(origin):
                readings[stepper] = reading
            if settings.weighted:
                stepper.follower.warn_of_doubt(origin, reading, counts=settings.size > 1)
        self.batches.note_loss([*origin.batches, *(each.batch for each in readings.values())])
        return readings

    def _weigh(self, weight: object) -> Number:
        """A later backward of a micro-batch has the weight of the first."""
        lone = self.steppers[0] if len(self.steppers) == 1 and not self.manual else None
        earlier = lone.micro_batch.weight if lone else None
        if weight is None:
            return 1.0 if earlier is None else earlier
        # The same tensor again must give the same number, or comparing the two would be a read.
        version = (
            weight._version if isinstance(weight, Tensor) and not weight.is_inference() else None
        )
        again = version is not None and weight is self._given[0] and version == self._given[1]
        if not (again and any(stepper.micro_batch.backwards for stepper in self.steppers)):
            self._given = weight, version, self.engine.numbers.weight(weight)
        if earlier is not None:
            require_same(earlier, self._given[2], strictly=self.engine.settings.weighted)
        return self._given[2]

    # What prepared loaders report

    def batch_drawn(self, current: Pass) -> None:
        if any(stepper.follower.source is current.source for stepper in self.steppers):
            self._just_closed = None

    def pass_ended(self, current: Pass, exhausted: bool) -> None:
        stepped = [s for s in self.steppers if s.follower.stepped_during(current)]
        current.stepped = bool(stepped)
        self.batches.end(current, exhausted)
        self.batch_drawn(current)
        unfinished = [s for s in self.steppers if s.window.ended.micro_batches]
        if not exhausted and any(s.follower.was_cut_short(current) for s in unfinished):
            habits.warn_of_shorter_loader()
        # The loop passed over the last batch, or stepped on it more than once.
        measured = current.resumed and not stepped and current.evaluated is not None
        ends = exhausted and not measured
        unfinished = [s for s in unfinished if ends and s.follower.ends_with(current)]
        if any(stepper.edits_gradients for stepper in unfinished):
            habits.warn_of_missed_edit(left_open=True)
        elif unfinished:
            if self._reads_sync:
                habits.warn_of_missed_sync()
            self.close_early(unfinished)
        for stepper in stepped:
            stepper.schedulers.forget()  # a scheduler that ticks once per epoch is right as it is

    # Setting up

    def add_optimizer(self, optimizer: Optimizer) -> Stepper:
        self.steppers.append(Stepper(self.engine, self.engine.add_window(optimizer), self.batches))
        return self.steppers[-1]

    def remove_optimizer(self, stepper: Stepper) -> None:
        self.engine.remove_window(stepper.window)
        self.steppers.remove(stepper)
        if not any(other.window.phase is Phase.OPEN for other in stepper.sharers):
            self.engine.discard(stepper.window, set_to_none=True)

    def find_sharers(self) -> None:
        owned = {stepper: set(stepper.window.parameters()) for stepper in self.steppers}
        for stepper, own in owned.items():
            stepper.sharers = [
                s for s in owned if s is not stepper and not own.isdisjoint(owned[s])
            ]

    def require_closed_windows(self) -> None:
        strays = len(self.steppers) > 1 and not self.manual
        for stepper in self.steppers:
            window = stepper.window
            if window.ended.micro_batches or (
                window.reached and not (strays and stepper.awaits_zero_grad)
            ):
                raise HalfstepError(
                    "accumulate can change only between windows, and one is open. Set it after an "
                    "update, or call rt.close_window() first."
                )

    def after_load(self) -> None:
        self._just_closed, self.looks = None, Looks()
        self.others.start_over()

    def resize(self, accumulate: Accumulate) -> None:
        self.accumulate, self.manual = accumulate, accumulate == "manual"
        size = 1 if accumulate == "manual" else accumulate
        several_ranks = self.engine.backend.collectives.world_size > 1
        self.engine.resize(size, weighted=self.manual or size > 1 or several_ranks)
        self._just_closed = None


def _claim(stepper: Stepper) -> tuple[int, bool, int]:
    count = stepper.window.ended.micro_batches
    return count, not stepper.awaits_zero_grad, -stepper.micro_batch.backwards
