"""The step, written once: what `backward`, `step` and `zero_grad` do to the windows."""

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._divergence.watch import Watch
from halfstep._errors import HalfstepError
from halfstep._gradients import Number
from halfstep._step.units import Units
from halfstep._step.update import NONFINITE, ZERO_WEIGHT, Updater
from halfstep._step.weights import larger, micro_batch_weight, parse_weight, require_same
from halfstep._step.window import Mark, StepResult, Window
from halfstep.backends._protocols import Backend, Reducer, Scaler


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
        self._plain = not self._weighted and not self.units.scaling
        self._last_closed: bool | None = None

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
        factor = number if self._plain else self.units.loss_factor(number, last)
        if self.backend.lazy and not (self._plain and weight is None):
            factor = self.units.on_device(factor)
        if isinstance(factor, Tensor) or factor != 1.0:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor

        before = [window.take_stamp() for window in windows] if several else []
        with ExitStack() as stack:
            for reducer in self.reducers:
                stack.enter_context(reducer.during_backward(last, self.alone))
            if isinstance(number, float) and number == 0 and not self.backend.lazy:
                self._mute(stack)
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
            _zero_grad(window.optimizer, set_to_none)
            for slot in window.hidden.values():
                slot.grad = None
            window.forget_micro_batch()
            window.settled = None
            window.stamp = 0 if set_to_none or self._plain else window.take_stamp()
        elif window.reached:
            warnings.warn(
                "zero_grad() cannot take a backward out of an open window, so its gradients stay. "
                "To leave a batch out, do not call rt.backward, or pass it weight=0.",
                stacklevel=3,
            )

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
        current = [w for w in self.windows if w.reached and not w.stale]
        if not current:
            in_use = [w for w in self.windows if w not in self.units.idle]
            current = sorted(in_use, key=lambda window: window.steps)[:1]
        return any(w.closing for w in current) if current else self.settings.accumulate == 1

    def batch_drawn(self, token: Hashable, last: bool, filler: bool) -> None:
        if torch.is_grad_enabled():  # an evaluation loop has no say
            self._last_closed = None
            for window in self.windows:
                window.marks[token] = Mark(last, filler)

    def pass_ended(self, token: Hashable, exhausted: bool) -> bool | None:
        """Return whether the loop trained on that pass, or None if it has not trained at all."""
        trained = [window for window in self.windows if token in window.passes]
        for window in self.windows:
            window.marks.pop(token, None)
            window.passes.discard(token)
        if trained:
            self._last_closed = None
        # The loop passed over the last batch, or stepped on it more than once.
        if exhausted and any(window.count for window in trained):
            self.close_window(trained)
        return bool(trained) if any(window.steps for window in self.windows) else None

    def pending_weight(self, window: Window) -> Number:
        """Check the micro-batch in progress, and return its weight."""
        if self._plain and not window.backwards:
            return 1.0  # a plain backward is exact here
        if not self._plain and window.settled is None and window.take_stamp() != window.stamp:
            if not window.reached and window.take_stamp():
                raise HalfstepError(
                    "These gradients did not come from rt.backward(loss), so they lack the loss "
                    "scale and weight that this step divides by. Replace loss.backward() with it. "
                    "A copy of a prepared optimizer must go through rt.prepare first."
                )
            window.edited = True
        if window.set_aside:
            window.take_back(keep_new=True)
        if not self._weighted and len(window.reached) > 1:
            return functools.reduce(larger, window.reached)
        return micro_batch_weight(window)

    def end_micro_batch(self, window: Window) -> None:
        for rival in window.rivals:
            if not self._plain and (rival.count or (rival.stale and not window.backwards)):
                raise HalfstepError(
                    "Two optimizers share parameters, and both claim the same gradients. Give each "
                    "parameter to one, or let them take turns of whole windows "
                    "(rt.close_window() ends one)."
                )
            rival.forget_micro_batch()
        window.weight = window.weight + self.pending_weight(window)
        if window.marks:
            self._last_closed = window.closing
            window.passes.update(window.marks)
            window.marks = {}
        window.count += 1
        window.steps += 1
        window.stale, window.closed_early = True, False
        window.forget_micro_batch()

    def finish(self, window: Window, result: StepResult) -> None:
        """Record how a window ended, and open the next."""
        window.last_step = result
        window.count, window.weight, window.settled, window.edited = 0, 0.0, None, False
        window.clips = []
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
            self.updater.apply(window, verdict)
        self.finish(window, verdict.result)

    def _weigh(self, weight: object) -> Number:
        only = self.windows[0] if len(self.windows) == 1 else None
        if weight is None:
            number = only.reached[0] if only and only.reached else 1.0
        else:
            number = parse_weight(weight)
        if not self._weighted:
            number = (number > 0).float() if isinstance(number, Tensor) else float(number > 0)
        if any(mark.filler for window in self.windows for mark in window.marks.values()):
            return 0.0
        if only and only.reached and self._weighted:
            require_same(only.reached[0], number)
        return number

    def _admit_backward(self, window: Window, several: bool) -> None:
        if window.settled is not None:
            # More gradients are coming after a clip by hand, so go back to the window's units.
            multiplier = window.settled.multiplier
            if isinstance(multiplier, Tensor) or multiplier:
                self.units.multiply(window.gradients(), 1 / multiplier)
            window.settled = None
        if not window.backwards:
            window.clips = []
        if window.count and window.stamp and not window.set_aside:
            if all(slot.grad is None for slot in window.slots()):
                raise HalfstepError(
                    "An open window's gradients were cleared. Call zero_grad() on the optimizer "
                    "or model that rt.prepare returned, not on the original."
                )
            # In a GAN, the generator's loss also reaches the critic, whose zero_grad drops that.
            if several and window.stale:
                window.put_aside()

    def _mute(self, stack: ExitStack) -> None:
        """A mean over no items is NaN, which a factor of 0 does not cancel."""
        for window in self.windows:
            for slot in window.slots():
                if getattr(slot, "requires_grad", True):
                    stack.callback(slot.register_hook(torch.zeros_like).remove)


def _zero_grad(optimizer: Optimizer, set_to_none: bool) -> None:
    if type(optimizer).zero_grad is Optimizer.zero_grad or (
        "set_to_none" in inspect.signature(optimizer.zero_grad).parameters
    ):
        optimizer.zero_grad(set_to_none=set_to_none)
        return
    kept = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
    optimizer.zero_grad()
    for parameter, gradient in kept.items():
        parameter.grad = None if set_to_none or gradient is None else gradient.detach().zero_()
