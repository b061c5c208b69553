"""The step, written once: what `backward`, `step` and `zero_grad` do to the windows."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._divergence.watch import Watch
from halfstep._gradients import Number
from halfstep._protocols import Backend, Reducer, Scaler
from halfstep._step import misuse
from halfstep._step.units import Units
from halfstep._step.update import NONFINITE, ZERO_WEIGHT, Updater
from halfstep._step.weights import micro_batch_weight, one_unless_zero, parse_weight, require_same
from halfstep._step.window import Mark, StepResult, Window, clear


@dataclass(frozen=True)
class Settings:
    accumulate: int
    max_grad_norm: float | None
    guard: bool


class Stepper:
    def __init__(self, backend: Backend, scaler: Scaler, settings: Settings) -> None:
        self.backend, self.scaler, self.settings = backend, scaler, settings
        self.windows: list[Window] = []
        self.reducers: list[Reducer] = []
        self.alone = True
        """Whether at most one prepared model trains."""
        self.units = Units(backend, scaler, self.windows, settings.accumulate)
        self.updater = Updater(self.units, settings.max_grad_norm, settings.guard)
        self.watch = Watch(backend)
        self.after_early_close: list[Callable[[], None]] = []
        # In a window of one on one rank, a weight matters only if it is 0.
        self._weighted = settings.accumulate > 1 or self.units.world_size > 1
        # Without scaling too, gradients are plain PyTorch's, and need no units and no checks.
        self._plain = not self._weighted and not self.units.scaling
        self._last_closed: bool | None = None
        """What `closes_window` keeps answering between a step and the loader's next batch."""

    def add_window(self, optimizer: Optimizer) -> Window:
        waiting = StepResult("accumulating", self.scaler.get_scale())
        self.windows.append(Window(optimizer, self.settings.accumulate, waiting))
        return self.windows[-1]

    def backward(self, loss: Tensor, weight: object, **options: Any) -> None:
        windows, several = self.windows, len(self.windows) > 1
        number = self._weigh(weight)
        for window in windows:
            self._admit_backward(window, several)
        self._last_closed = None
        if self.watch.active:
            self.watch.loss(loss)

        # Gradients that are set aside would miss a reduction that starts now.
        last = bool(self.reducers) and any(w.closing for w in windows)
        last = last and not any(w.set_aside for w in windows)
        factor = number if self._weighted else one_unless_zero(number)
        if not self._plain:
            factor = self.units.loss_factor(factor, last)
        if self.backend.lazy and not (self._plain and weight is None):
            factor = self.units.on_device(factor)
        if isinstance(factor, Tensor) or factor != 1.0:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor

        before = [window.take_stamp() for window in windows] if several else []
        with ExitStack() as stack:
            for reducer in self.reducers:
                stack.enter_context(reducer.during_backward(last, self.alone))
            # A mean over no items is NaN, which a factor of 0 does not cancel.
            if self.backend.lazy and weight is not None:
                counts = self.units.on_device(factor) > 0  # in every graph alike
                self._filter_gradients(stack, lambda gradient: torch.where(counts, gradient, 0.0))
            elif isinstance(number, float) and number == 0 and not self.backend.lazy:
                self._filter_gradients(stack, torch.zeros_like)
            loss.backward(**options)
            for index, window in enumerate(windows):
                window.backwards += 1
                window.latest_weight = number
                if not several or window.take_stamp() != before[index]:
                    window.reached.append(number)
        if not self._plain:
            for window in windows:
                window.stamp = window.take_stamp()

    def step(self, window: Window) -> None:
        if window.closed_early and not window.backwards:
            window.closed_early = False  # close_window has ended this micro-batch already
            return
        closing = window.closing
        self.end_micro_batch(window)
        if closing:
            self._close(window)
        else:
            window.last_step = StepResult("accumulating", self.scaler.get_scale())
        self.backend.flush()

    def zero_grad(self, window: Window, set_to_none: bool) -> None:
        window.stale = False
        if window.set_aside:
            window.take_back(keep_new=False)
        elif window.count == 0:
            window.zero_gradients(set_to_none)
            window.forget_micro_batch()
            window.settled, window.edited = None, False
            window.stamp = 0 if set_to_none or self._plain else window.take_stamp()
        elif window.reached:
            misuse.warn_of_zero_grad()

    def zero_grad_of(self, parameters: set[Tensor], set_to_none: bool) -> None:
        """A model's `zero_grad`. The model may hold all, some or none of a window's parameters."""
        loose = set(parameters)
        for window in self.windows:
            owned = set(window.parameters())
            loose -= owned
            ours = owned & parameters
            if not ours:
                continue
            if window.count and not window.set_aside:
                window.stale = False
            elif all(s.grad is None for p in owned - ours for s in (p, window.hidden.get(p, p))):
                self.zero_grad(window, set_to_none)
            else:
                clear([s for p in ours for s in (p, window.hidden.get(p, p))], set_to_none=True)
                window.stamp = window.take_stamp()
        clear(loose, set_to_none)

    def close_window(self, windows: list[Window]) -> None:
        for window in windows:
            if window.set_aside and len(self.windows) > 1:
                window.take_back(keep_new=False)
            if window.backwards and (len(self.windows) == 1 or (window.count and window.reached)):
                self.end_micro_batch(window)
                window.closed_early = True
        windows = [window for window in windows if window.count]
        for window in windows:
            if window.clips:
                self.updater.settle(window, window.weight)
        for clip in {clip: None for window in windows for clip in window.clips}:
            clip()
        for window in windows:
            self._close(window)
            # The loop's own zero_grad came while the window was open, and did nothing.
            self.zero_grad(window, set_to_none=True)
        for callback in self.after_early_close:
            callback()
        self.backend.flush()

    def closes_window(self) -> bool:
        if self._last_closed is not None:
            return self._last_closed
        if len(self.windows) == 1:
            misuse.check_waiting_for_close(self.windows[0])
        current = [w for w in self.windows if w.reached and not w.stale]
        if not current:
            in_use = [w for w in self.windows if w not in self.units.idle]
            current = sorted(in_use, key=lambda window: window.steps)[:1]
        return any(w.closing for w in current) if current else self.settings.accumulate == 1

    # What prepared loaders report

    def batch_drawn(self, token: Hashable, last: bool, filler: bool) -> None:
        if torch.is_grad_enabled():  # an evaluation loop has no say
            self._last_closed = None
            for window in self.windows:
                if filler and token in window.marks and token in window.passes:
                    misuse.warn_of_drawing_ahead()
                lag = window.lags.get(token, 0)
                window.lags[token] = lag + 1
                # Unless the loop takes one step per batch, its last step is known only afterwards.
                window.marks[token] = Mark(last and not lag, filler)

    def pass_ended(self, token: Hashable, exhausted: bool) -> bool | None:
        """Return whether the loop trained on that pass, or None if it has not trained at all."""
        trained = [window for window in self.windows if token in window.passes]
        for window in self.windows:
            window.marks.pop(token, None)
            window.passes.discard(token)
            window.lags.pop(token, None)
        if trained:
            self._last_closed = None
        # The loop passed over the last batch, or stepped on it more than once.
        if exhausted and any(window.count for window in trained):
            self.close_window(trained)
        return bool(trained) if any(window.steps for window in self.windows) else None

    # The parts of a step, which closures and clips by hand also use

    def pending_weight(self, window: Window) -> Number:
        """Check the micro-batch in progress, and return its weight."""
        if self._plain and not window.backwards:
            return 1.0  # a plain backward is exact here
        if not self._plain and window.settled is None:
            misuse.check_before_step(window)
        if window.set_aside:
            window.take_back(keep_new=True)
        if not self._weighted:
            return one_unless_zero(sum(window.reached) if window.reached else window.latest_weight)
        return micro_batch_weight(window)

    def end_micro_batch(self, window: Window) -> None:
        for rival in window.rivals:
            if not self._plain:
                misuse.check_turns(window, rival)
            rival.forget_micro_batch()
        window.weight = window.weight + self.pending_weight(window)
        if window.marks:
            self._last_closed = window.closing
            window.passes.update(window.marks)
            window.marks = {}
        window.count += 1
        window.steps += 1
        for token in window.lags:
            window.lags[token] -= 1
        window.stale, window.closed_early = True, False
        window.forget_micro_batch()

    def finish(self, window: Window, result: StepResult) -> None:
        """Record how a window ended, and open the next."""
        window.last_step = result
        window.reopen()
        window.updates += result.status == "applied"
        judged = self.settings.guard and result.reason != ZERO_WEIGHT
        overflowed = result.reason == NONFINITE
        at_floor = self.scaler.at_floor()
        if self.units.scaling or len(self.windows) > 1:
            self.units.window_closed(window, overflowed if judged else None)
        if judged:
            self.watch.record(window, not overflowed, result.scale, at_floor)

    def _close(self, window: Window) -> None:
        verdict = self.updater.judge(window, window.weight)
        if verdict.result.status == "applied":
            try:
                self.updater.apply(window, verdict)
            except BaseException:
                window.reopen()  # so that a loop which catches the error can go on
                raise
        self.finish(window, verdict.result)

    def _weigh(self, weight: object) -> Number:
        earlier = self.windows[0].reached if len(self.windows) == 1 else []
        if weight is None:
            return earlier[0] if earlier else 0.0 if self._on_filler() else 1.0
        number = parse_weight(weight)
        if self._on_filler():
            return 0.0
        if earlier:
            require_same(earlier[0], number, strictly=self._weighted)
        return number

    def _on_filler(self) -> bool:
        return any(mark.filler for window in self.windows for mark in window.marks.values())

    def _admit_backward(self, window: Window, several: bool) -> None:
        if not self._plain:
            misuse.check_before_backward(window)
        if window.settled is not None:
            # More gradients are coming after a clip by hand, so go back to the window's units.
            multiplier = window.settled.multiplier
            if isinstance(multiplier, Tensor) or multiplier:
                self.units.multiply(window.gradients(), 1 / multiplier)
            window.settled = None
        if not window.backwards:
            window.clips = []
        # In a GAN, the generator's loss also reaches the critic, whose zero_grad drops that.
        if several and window.count and window.stale and not window.set_aside:
            window.put_aside()

    def _filter_gradients(self, stack: ExitStack, hook: Callable[[Tensor], Tensor]) -> None:
        for window in self.windows:
            for slot in window.slots():
                if getattr(slot, "requires_grad", True):
                    stack.callback(slot.register_hook(hook).remove)
