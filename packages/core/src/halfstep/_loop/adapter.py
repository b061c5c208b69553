"""Turns the calls of a plain loop into orders for the engine."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._data.draws import Draws
from halfstep._data.passes import Pass
from halfstep._errors import HalfstepError
from halfstep._gradients import Number
from halfstep._loop import mistakes
from halfstep._loop.clips import Clip
from halfstep._loop.follower import Follower, Reading
from halfstep._loop.interrupts import HeldInterrupt
from halfstep._loop.origins import Calls, Origins
from halfstep._loop.stepper import Stepper, require_same
from halfstep._loop.unprepared import OtherOptimizers
from halfstep._protocols import Backend, Scaler
from halfstep._ranks.layout import Layout
from halfstep._step.backward_hooks import without_gradients_from
from halfstep._step.engine import Engine
from halfstep._step.settings import Settings
from halfstep._step.window import Phase, clear

Accumulate = int | Literal["manual"]
_NOTHING = nullcontext()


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
        self.draws = Draws(self._loader_ran_out, self.engine.streams.world_size > 1)
        self.origins = Origins(self.draws)
        self.others = OtherOptimizers(self.engine)
        self.first_accumulate = accumulate
        self.resize(accumulate)
        self._given: tuple[object, int | None, Number] = (None, None, 1.0)
        """The latest weight, as the loop passed it, its version, and as the engine takes it."""
        self._just_closed: tuple[bool, Follower] | None = None
        """What `closes_window` keeps answering between a step and the loader's next batch."""
        self._reads_sync = False
        self.cut_short = False
        """Whether Ctrl-C has ended the loop's body after a `step`."""

    @property
    def traces_inputs(self) -> bool:
        """Whether it matters what the prepared models are given."""
        return bool(self.draws.time) or self.engine.settings.size > 1

    def backward(
        self, loss: Tensor, weight: object, last: bool | None, options: Mapping[str, Any]
    ) -> None:
        """`last` is the loop's own word on whether this is the window's last backward."""
        engine, steppers = self.engine, self.steppers
        if not (steppers or engine.plain):
            raise mistakes.unprepared_optimizer("No optimizer has been prepared")
        number = self._weigh(weight)
        calls = self.origins.behind([loss]) if self.traces_inputs else {}
        readings = self._read_batches(calls) if self.draws.time else {}
        filler = bool(readings) and all(each.batch.filler for each in readings.values())
        for stepper in steppers:
            stepper.before_backward(several=len(steppers) > 1)
        if last is None and engine.reducers:
            last = any(not stepper.room for stepper in steppers) or any(
                stepper.follower.ends_epoch(reading) for stepper, reading in readings.items()
            )
        # A second loader's filler sends no gradient, though the loss counts.
        fillers = [n for n, o in calls.items() if o.batches and all(b.filler for b in o.batches)]
        counted = engine.numbers.unless(filler, number)
        with without_gradients_from(fillers) if fillers and not filler else _NOTHING:
            reached = engine.add(loss, counted, bool(last), self.manual, options)

        self._just_closed, self.cut_short, self.draws.just_loaded = None, False, False
        self.others.after_backward(loss)
        for each in readings.values():
            for batch in sorted({each.batch, *each.known}, key=lambda batch: batch.drawn_at):
                batch.of.train_on(batch, certain=batch in each.known or not batch.of.unplaced)
        must_match = None if filler or self.manual else number
        for stepper in steppers:
            reading, reaches = readings.get(stepper), stepper.window in reached
            if self.manual and reaches:  # where each backward ends a micro-batch
                stepper.follower.stepped(reading, closed_short=False)
                reading = None
            stepper.after_backward(reading, must_match, reaches)
            if calls and not reading and len(reached) == len(steppers):
                stepper.micro_batch.inputs.add(frozenset(o.first_input for o in calls.values()))

    def step(self, stepper: Stepper, give_loss: bool = False) -> None:
        if stepper.closed_early and not stepper.micro_batch.backwards:
            stepper.closed_early = False
            return
        with HeldInterrupt() as interrupt:
            if self.end_micro_batch(stepper):
                stepper.close(give_loss)
            self.engine.backend.flush()
            self.cut_short = interrupt.arrived
            for scheduler in stepper.schedulers if self.cut_short else ():
                scheduler.repeat_call()

    def end_micro_batch(self, stepper: Stepper) -> bool:
        """Returns whether the window is to close."""
        closing, follower, counts = stepper.closing, stepper.follower, self.engine.settings.size > 1
        if not stepper.schedulers:
            stepper.other_schedulers.check(may_tick_per_micro_batch=counts and not self._reads_sync)
        stepper.end_micro_batch(closing)
        if counts and follower.latest and not (follower.repeats or follower.latest.of.source.ahead):
            self._just_closed = closing, follower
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
            in_window = window.ended.micro_batches and window.set_aside is None
            if in_window and ours != owned:
                stepper.awaits_zero_grad, stepper.set_to_none = False, set_to_none
            elif in_window or all(slot.grad is None for slot in rest):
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
            if stepper.edits_gradients and window.phase is Phase.OPEN and not self.manual:
                raise mistakes.missed_edit()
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
            for scheduler in stepper.schedulers:
                scheduler.repeat_call()
        self.engine.backend.flush()

    def closes_window(self) -> bool:
        self._reads_sync = True
        if self.engine.settings.size == 1:
            return True
        if self._just_closed is not None:
            closed, latest = self._just_closed[0], self._just_closed[1].latest
            if latest and latest.of.running and latest is latest.of.newest:
                return closed
        steppers = self.steppers
        for stepper in steppers:  # A loop that waits for this before it steps would never step.
            if len(stepper.micro_batch.inputs) > 2 * self.engine.settings.size or (
                len(steppers) == 1 and stepper.micro_batch.batches
            ):
                stepper.require_one_batch()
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
            batch = self.draws.in_use
            return batch is not None and batch.filler and not self.draws.loop_is_over
        calls = self.origins.behind(features)
        readings = [found for s in self.steppers if (found := s.follower.read(calls))]
        return bool(readings) and all(reading.batch.filler for reading in readings)

    def _read_batches(self, calls: Calls) -> dict[Stepper, Reading]:
        readings = {}
        for stepper in self.steppers:
            reading = stepper.follower.read(calls)
            turn = self.engine.backward.count if self.manual else stepper.steps
            stepper.follower.require_certain(reading, calls, stepper.room, turn)
            if reading:
                readings[stepper] = reading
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
            require_same(earlier, self._given[2])
        return self._given[2]

    def _loader_ran_out(self, current: Pass) -> None:
        """The loop may have passed over the last batch, or stepped on it more than once."""
        following = [s for s in self.steppers if s.follower.ends_with(current)]
        # An edit cannot be repeated, so such a window goes on in the next epoch.
        closing = [s for s in following if s.window.ended.micro_batches]
        if closing and not any(stepper.edits_gradients for stepper in closing):
            self.close_early(closing)
        for stepper in self.steppers if self.draws.stepped_during(current) else following:
            stepper.other_schedulers.forget()  # one that ticks once per epoch is right as it is

    # Setting up

    def add_optimizer(self, optimizer: Optimizer) -> Stepper:
        self.steppers.append(Stepper(self.engine, self.engine.add_window(optimizer), self.draws))
        self.draws.has_optimizer = True
        return self.steppers[-1]

    def remove_optimizer(self, stepper: Stepper) -> None:
        self.engine.remove_window(stepper.window)
        self.steppers.remove(stepper)
        self.draws.has_optimizer = bool(self.steppers)
        if not any(other.window.phase is Phase.OPEN for other in stepper.sharers):
            self.engine.discard(stepper.window, set_to_none=True)

    def find_sharers(self) -> None:
        holders: dict[Tensor, list[Stepper]] = {}
        for stepper in self.steppers:
            for parameter in stepper.window.parameters():
                holders.setdefault(parameter, []).append(stepper)
        for stepper in self.steppers:
            sharing = {other: None for p in stepper.window.parameters() for other in holders[p]}
            stepper.sharers = [other for other in sharing if other is not stepper]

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
        self._just_closed, self.cut_short = None, False
        self.draws.after_load(any(stepper.steps for stepper in self.steppers))

    def resize(self, accumulate: Accumulate) -> None:
        self.accumulate, self.manual = accumulate, accumulate == "manual"
        size = 1 if accumulate == "manual" else accumulate
        several_ranks = self.engine.backend.collectives.world_size > 1
        self.engine.resize(size, weighted=self.manual or size > 1 or several_ranks)
        self._just_closed = None


def _claim(stepper: Stepper) -> tuple[int, bool, int]:
    count = stepper.window.ended.micro_batches
    return count, not stepper.awaits_zero_grad, -stepper.micro_batch.backwards
