"""One whole step. `Engine.add` takes a loss to gradients, and `Engine.close` those to weights."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._divergence.watch import Watch
from halfstep._gradients import Gradients, Number, norm
from halfstep._protocols import Backend, Reducer, Scaler
from halfstep._ranks.layout import Layout
from halfstep._step.average import Averages
from halfstep._step.backward import Backward
from halfstep._step.gathers import Gathers
from halfstep._step.numbers import Numbers, is_known, nonzero, where
from halfstep._step.settings import Settings
from halfstep._step.statistics import Statistics
from halfstep._step.units import Units
from halfstep._step.update import Route, Updater
from halfstep._step.verdict import (
    FAILED,
    NONFINITE,
    StepResult,
    Verdict,
    dropped_backward,
)
from halfstep._step.window import NOTHING, Held, Phase, Totals, Unscaled, Window, clear


class Engine:
    def __init__(
        self, backend: Backend, scaler: Scaler, settings: Settings, layout: Layout
    ) -> None:
        self.backend, self.scaler, self.settings = backend, scaler, settings
        self.layout, self.streams = layout, layout.streams(backend.collectives)
        self.windows: list[Window] = []
        self.reducers: list[Reducer] = []
        self.numbers = Numbers(backend, settings.guard)
        self.units = Units(self.numbers, self.streams, scaler, self.windows)
        self.plain = not (settings.weighted or self.units.scaling)
        """Whether `.grad` after a backward is what plain PyTorch would have there."""
        self.gathers = Gathers(self.streams, backend.device)
        self.statistics = Statistics()
        self.watch = Watch(backend)
        self.averages = Averages()
        self.updater = Updater(backend, self.numbers, settings.bf16_weights)
        self.backward = Backward(backend, self.windows, self.numbers, self.gathers, self.updater)
        self.torn = False
        """Whether an update or a backward was cut off at a point that no run could go on from."""

    @property
    def can_skip_together(self) -> bool:
        """Whether all ranks read each verdict, so that one of them can have an update skipped."""
        return self.settings.guard or self.backend.collectives.world_size == 1

    # The step

    def add(
        self, loss: Tensor, weight: Number, last: bool, separate: bool, options: Mapping[str, Any]
    ) -> list[Window]:
        """Run a backward, and return the windows that it reached.

        A `separate` loss is a micro-batch of its own, and any other joins the one in progress.
        `last` lets the ranks reduce while the backward runs.
        """
        windows, settings = self.windows, self.settings
        self._need_the_scale()
        loss, gathers = self.gathers.behind(loss) if self.gathers.in_use else (loss, ())
        for window in windows:
            if window.unscaled is not None:
                self._scale_again(window, window.unscaled)
            if window.spoiled and not (window.ended.micro_batches or window.reached):
                window.spoiled = 0.0  # The loop has gone on, and nothing was lost.
        if self.watch.active:
            self.watch.loss(loss)
        # Gradients that are set aside would miss a reduction that starts now.
        last = last and bool(self.reducers) and all(w.set_aside is None for w in windows)
        totals = self.totals(loss, weight, options.get("gradient"))
        if settings.weighted:
            self.units.follow(
                weight, settings.size, shared=last or bool(gathers) or self.backward.always_reducing
            )
        plain = self.plain
        factor = totals.share if plain else self.units.loss_factor(totals.share, settings.size)
        scaled = self.numbers.times(loss, factor)

        try:
            reached = self.backward.run(settings, scaled, weight, last, gathers, options)
        except BaseException as error:
            self._drop_failed_backward(reduced=last or self.backward.always_reducing)
            self.torn = not isinstance(error, Exception) and any(
                w.ended != NOTHING for w in windows if w.spoiled
            )
            raise
        self.torn = False
        for window in windows:
            if not window.reached:
                window.current, window.reached = totals, window in reached
            elif window in reached:
                combine = Totals.plus if separate else Totals.with_another_loss
                window.current = combine(window.current, totals)
            if not plain:
                window.fingerprint = window.take_fingerprint()
        return reached

    def end_micro_batch(self, window: Window) -> None:
        self._need_the_scale()
        window.ended = window.ended.plus(
            window.current if window.current.micro_batches else Totals(1)
        )
        window.forget_micro_batch()
        window.last_step = StepResult(self.scaler.get_scale())

    def close(
        self, window: Window, give_loss: bool = False, objection: Exception | None = None
    ) -> None:
        """Update, or skip. With `give_loss`, the optimizer gets a closure for the window's loss.

        An `objection` is raised in place of an update, and does not concern a skip.
        """
        guard, limit = self.settings.guard, self.settings.max_grad_norm
        self._need_the_scale()
        window.catch_up()  # the scheduler may owe a tick for the last update
        if self.averages:
            self.averages.begin(window)

        # 1. Average the ranks' gradients, and measure their norm, weight and loss.
        verdict, gradients = self.judge(window)
        own_weight, route = window.spoiled or window.ended.weight, self.updater.route(window)
        self.reopen(window)  # now, so that a loop which catches the optimizer's error can go on
        window.spoiled = 0.0
        if objection and not self._read(verdict).reason_to_skip(guard):
            raise objection

        # 2. Decide whether to skip. Where the device can decide, the host does not wait for it.
        if self.backend.dry_run() or not self._may_skip(own_weight, verdict):
            reason = None
        elif is_known(verdict.weight) and verdict.weight <= 0:
            reason = verdict.reason_to_skip(guard)
        elif self.updater.can_skip_on_device(route) and not self.watch.is_about_to_trace():
            self._update_ahead_of_the_verdict(route, verdict, gradients)
            return
        else:
            verdict = self._read(verdict)
            reason = verdict.reason_to_skip(guard)

        # 3. Update. One factor undoes the loss scale, divides by the weight and clips.
        if reason is None:
            closure = (lambda: verdict.loss / nonzero(verdict.weight),) if give_loss else ()
            self.torn = True
            self.updater.step(route, gradients, verdict.factor(limit), *closure)
            self.torn = False

        # 4. Move the averages and the loss scale, and count the update or the skip.
        self.finish(window, verdict, reason)

    # Its parts

    def judge(self, window: Window) -> tuple[Verdict, Gradients]:
        """Reduce the window's gradients and measure them, in one pass and with no read."""
        wanted = self.settings.guard or self.settings.max_grad_norm is not None
        if window.unscaled is None:
            self._reduce(window)
        gradients = window.gradients()
        size, total = self._measure(window, gradients if wanted else None)
        if window.unscaled is not None:
            return Verdict(1.0, size, window.unscaled.norm, total.weight, total.loss), gradients
        multiplier = self.numbers.operand(self.units.multiplier(total.share, self.settings.size))
        size = None if size is None else self.numbers.times(size, multiplier)
        return Verdict(multiplier, size, size, total.weight, total.loss), gradients

    def judge_now(self, window: Window) -> tuple[Verdict, str | None]:
        """Read a verdict. Unless it gives a reason to skip, leave the true, clipped gradients."""
        verdict, gradients = self.judge(window)
        verdict, reason = self._read(verdict), None
        if self.backend.dry_run() or not (reason := verdict.reason_to_skip(self.settings.guard)):
            gradients.multiply(self.numbers.operand(verdict.factor(self.settings.max_grad_norm)))
            share = verdict.weight if self.settings.weighted else 1.0
            window.unscaled = Unscaled(verdict.unclipped_norm, share)
            self.note_gradients([window])
        return verdict, reason

    def finish(
        self, window: Window, verdict: Verdict, reason: str | None, backed_off: bool = False
    ) -> None:
        """End a window whose verdict is known. `backed_off`: the scale has moved for it."""
        window.last_step = StepResult(self.scaler.get_scale())
        if self.averages and reason is None:
            self.averages.move(window, True, self.numbers)
        try:
            self._record(window, window.last_step, verdict, reason, backed_off)
        finally:
            self.statistics.mend()

    def _record(
        self,
        window: Window,
        result: StepResult,
        verdict: Verdict,
        reason: str | None,
        backed_off: bool = False,
    ) -> None:
        result._fill(verdict, reason)
        window.updates += reason is None
        if reason and math.isnan(verdict.weight):
            raise ValueError(
                "weight must be finite and at least 0, and one on the device was not. "
                "Its window was skipped."
            )
        if reason and FAILED < verdict.weight < 0:
            raise dropped_backward()
        judged = self.settings.guard and reason in (None, NONFINITE)
        at_floor = self.scaler.at_floor()
        if self.units.scaling:
            tells = judged and not backed_off and (reason is None or verdict.may_be_overflow())
            self.units.window_closed(window, bool(reason) if tells else None)
        if reason:
            self.watch.count_skip(window, window.updates, reason)
        if judged:
            self.watch.record(window, reason is None, result.scale, at_floor)

    def _update_ahead_of_the_verdict(
        self, route: Route, verdict: Verdict, gradients: Gradients
    ) -> None:
        """The device skips by itself, and the host learns of it at `window.catch_up`."""
        window, guard, limit = route.window, self.settings.guard, self.settings.max_grad_norm
        read = self.numbers.read_later(verdict)
        applies: Any = verdict.applies(guard)
        undo = self.updater.step_if(applies, route, gradients, verdict.factor(limit))
        self.averages.move(window, applies, self.numbers)
        self.statistics.mend()
        result = StepResult(self.scaler.get_scale(), window.catch_up)

        def arrive() -> None:
            verdict = Verdict(*read())
            if reason := verdict.reason_to_skip(guard):
                undo()
            self._record(window, result, verdict, reason)

        window.last_step, window.awaited = result, arrive

    def _read(self, verdict: Verdict) -> Verdict:
        """The loss decides nothing, so it is read only if the user asks for it."""
        return Verdict(*self.numbers.read(verdict[:-1]), verdict.loss)  # type: ignore[call-arg]

    def _may_skip(self, own_weight: Number, verdict: Verdict) -> bool:
        if self.settings.guard:
            return True
        weighs_for_sure = is_known(own_weight) and own_weight > 0
        return not weighs_for_sure and (self.numbers.readable or is_known(verdict.weight))

    def _need_the_scale(self) -> None:
        if self.units.scaling:
            self.catch_up()

    def catch_up(self) -> None:
        for window in self.windows:
            window.catch_up()

    def totals(self, loss: Tensor, weight: Number, gradient: Tensor | None = None) -> Totals:
        value = loss.detach() if gradient is None else (loss.detach() * gradient.detach()).sum()
        share = weight if self.settings.weighted else where(weight > 0, 1.0, 0.0)
        return Totals(1, weight, share, self.numbers.weighed(value, weight))

    def _reduce(self, window: Window) -> None:
        if window.reducers:
            self.units.share(self.settings.size)
            for reducer in window.reducers:
                reducer.reduce()
            self.note_gradients(self.windows)

    def _measure(self, window: Window, gradients: Gradients | None) -> tuple[Any, Totals]:
        """The gradients' norm and the window's totals, over all ranks and equal on each."""
        device, ranks = self.backend.device, self.backend.collectives
        own = window.ended.plus(window.current)
        if window.spoiled and self.can_skip_together:
            own = own._replace(weight=window.spoiled)
        if ranks.world_size == 1:
            return (None if gradients is None else norm(gradients.local, device)), own
        square = 0.0 if gradients is None else gradients.square_share(device, ranks.world_size)
        if ranks.rank % self.layout.tensor and not window.spoiled:
            own = NOTHING  # its group's first rank counts it
        terms = torch.stack([self.numbers.tensor(n) for n in (square, own.weight, own.loss)])
        square, weight, loss = ranks.all_reduce(terms, "sum")
        return (None if gradients is None else square.sqrt()), Totals(1, weight, weight, loss)

    # Other things that can happen to a window

    def unscale(self, window: Window) -> None:
        """Turn the gradients into the true ones ahead of `close`, and read nothing."""
        self._need_the_scale()
        self._reduce(window)
        gradients = window.gradients()
        size, total = self._measure(window, gradients)
        multiplier = self.numbers.operand(self.units.multiplier(total.share, self.settings.size))
        gradients.multiply(multiplier)
        window.unscaled = Unscaled(size * multiplier, total.share)
        window.fingerprint = window.take_fingerprint()

    def _scale_again(self, window: Window, unscaled: Unscaled) -> None:
        multiplier = self.units.multiplier(unscaled.share, self.settings.size)
        window.gradients().multiply(self.numbers.operand(1 / multiplier))
        window.unscaled = None

    def reopen(self, window: Window) -> None:
        window.ended, window.unscaled, window.spent = NOTHING, None, True
        window.forget_micro_batch()

    def discard(self, window: Window, set_to_none: bool) -> None:
        """Clear the gradients, and forget the losses that gave them."""
        if window.reached:
            self._need_the_scale()  # it may wait for this window, and all ranks must see that
        window.zero_gradients(set_to_none)
        self.reopen(window)
        window.spent = False
        window.fingerprint = 0 if set_to_none or self.plain else window.take_fingerprint()

    def spoil(self, window: Window, cause: float) -> None:
        """It holds gradients that must not train and cannot be taken out, so it will be skipped."""
        clear(window.slots(), set_to_none=True)
        window.ended, window.current = (
            Totals(window.ended.micro_batches),
            Totals(int(window.reached)),
        )
        window.unscaled, window.fingerprint = None, 0
        window.spoiled = min(cause, window.spoiled)

    def _drop_failed_backward(self, reduced: bool) -> None:
        """`reduced` says that the ranks may have some of its gradients."""
        for window in self.windows:
            changed = window.hidden or window.take_fingerprint() != window.fingerprint
            if window.set_aside is not None and not reduced:
                self.take_back(window, keep_new=False)
            elif reduced or not self.settings.weighted or (changed and window.phase is Phase.OPEN):
                self.spoil(window, FAILED)
            elif changed:
                self.discard(window, set_to_none=True)

    def mark_torn(self) -> None:
        self.torn = True

    def count_plain_backward(self, window: Window, loss: Number = math.nan) -> None:
        """Take gradients that did not come from `add`, which is exact while `plain`."""
        if window.spoiled and window.take_fingerprint():
            window.spoiled = 0.0
        loss = window.current.loss if window.reached else loss
        window.current, window.reached = Totals(1, 1.0, 1.0, loss), True

    def set_aside(self, window: Window) -> None:
        """Keep the window's gradients apart from those of backwards that may be strays."""
        held = ((slot, slot.grad) for slot in window.slots())
        # A gradient's memory may be a DDP bucket's, which will be written again.
        window.set_aside = {slot: Held(g.clone()) for slot, g in held if g is not None}
        clear(window.slots(), set_to_none=True)
        window.fingerprint = 0

    def take_back(self, window: Window, keep_new: bool) -> None:
        if not keep_new:
            clear(window.slots(), set_to_none=True)
            window.forget_micro_batch()
        add = self.backward.rounding("take back").add if self.settings.bf16_weights else torch.add
        for slot, held in (window.set_aside or {}).items():
            new = slot.grad
            slot.grad = held.grad if new is None or held.grad is None else add(held.grad, new)
        window.set_aside = None
        window.fingerprint = window.take_fingerprint()

    def forget_micro_batch(self, window: Window) -> None:
        """Its gradients were cleared, or taken by another optimizer."""
        window.forget_micro_batch()
        if not window.ended.micro_batches:
            window.unscaled = None
            self.note_gradients([window])

    def note_gradients(self, windows: Sequence[Window]) -> None:
        """Take the gradients, as they stand, for the engine's own work."""
        for window in windows:
            window.fingerprint = window.take_fingerprint()

    # Setting up

    def add_window(self, optimizer: Optimizer) -> Window:
        self.catch_up()
        self.windows.append(Window(optimizer, StepResult(self.scaler.get_scale())))
        return self.windows[-1]

    def clip_to(self, limit: float | None) -> None:
        self.settings = dataclasses.replace(self.settings, max_grad_norm=limit)

    def remove_window(self, window: Window) -> None:
        self.catch_up()
        self.windows.remove(window)
        self.units.closed.discard(window)
        self.units.idle.discard(window)
        self.watch.forget(window)

    def connect(self, reducers: Mapping[Window, Sequence[Reducer]], one_model: bool) -> None:
        """Say which reducers average each window's gradients, and whether just one model trains."""
        for window, own in reducers.items():
            parameters, window.reducers = set(window.parameters()), list(own)
            slots = (pair for reducer in own for pair in reducer.hidden_slots().items())
            window.hidden = {
                parameter: slot for parameter, slot in slots if parameter in parameters
            }
        self.reducers = list(dict.fromkeys(each for own in reducers.values() for each in own))
        self.backward.connect(self.reducers, one_model)

    def resize(self, size: int, weighted: bool) -> None:
        """Only between windows."""
        self.settings = dataclasses.replace(self.settings, size=size, weighted=weighted)
        self.units.unit, self.plain = 0.0, not (weighted or self.units.scaling)
        self.note_gradients(self.windows)
