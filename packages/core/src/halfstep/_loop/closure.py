"""`step(closure)`, for optimizers that evaluate the loss again as they go, or only look at it."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.stepper import Stepper
from halfstep._step.step_hooks import has_torchs_step
from halfstep._step.verdict import NONFINITE, Verdict
from halfstep._step.window import Window


class _Skip(Exception):
    """Leaves the optimizer's `step` from inside its closure."""


def cannot_accumulate(optimizer: Optimizer) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__} evaluates its closure many times, so it cannot "
        "accumulate. Set accumulate=1, and add the batches up inside the closure."
    )


def step_with_closure(loop: LoopAdapter, stepper: Stepper, closure: Callable[[], Any]) -> Any:
    optimizer = stepper.window.optimizer
    parameter = inspect.signature(type(optimizer).step).parameters.get("closure")
    own_use = isinstance(optimizer, LBFGS) or not has_torchs_step(optimizer)
    if own_use and loop.engine.settings.size == 1 and _takes_a_closure(optimizer):
        return _Evaluations(loop, stepper, closure).run()

    before = stepper.micro_batch.backwards
    with torch.enable_grad():
        loss = closure()
    only_returns_the_loss = stepper.micro_batch.backwards == before > 0
    if parameter and parameter.default is parameter.empty and not only_returns_the_loss:
        raise cannot_accumulate(optimizer)
    loop.step(stepper, give_loss=own_use and only_returns_the_loss and parameter is not None)
    return loss


class _Evaluations:
    """One step in which the optimizer calls the closure, and must find true gradients after it."""

    def __init__(self, loop: LoopAdapter, stepper: Stepper, closure: Callable[[], Any]) -> None:
        self._loop, self._stepper, self._closure = loop, stepper, closure
        self._engine, self._window = loop.engine, stepper.window
        self._verdicts: list[tuple[Verdict, str | None]] = []
        self._ran_backward = self._called = self._backed_off = False
        self._loss: Any = None
        changed = self._window.take_fingerprint() not in (0, self._window.fingerprint)
        self._unjudged = changed and not self._window.reached
        """Whether there are gradients from a plain backward, which the step must not drop."""

    def run(self) -> Any:
        loop, engine, window = self._loop, self._engine, self._window
        engine.catch_up()
        engine.averages.begin(window)
        undo = _snapshot(window) if engine.settings.guard else lambda: None
        try:
            if window.reached and (overflow := self._unscale_and_judge()):
                self._evaluate(overflow)
            self._loss = engine.updater.step_with(window, self._evaluate)
        except _Skip:
            undo()
        except BaseException:
            engine.mark_torn()
            raise
        if not (self._verdicts or self._called):
            name = type(window.optimizer).__name__
            raise ValueError(f"{name} never called its closure. Call step() bare.")
        # An optimizer that needs no gradients has none to judge.
        verdicts = self._verdicts or [(Verdict(1.0, None, None, 1.0, self._reported_loss()), None)]
        engine.note_gradients([window])
        loop.end_micro_batch(self._stepper)
        engine.reopen(window)
        verdict, reason = verdicts[-1] if verdicts[-1][1] else verdicts[0]
        engine.finish(window, verdict, reason, self._backed_off)
        engine.backend.flush()
        return self._loss

    def _evaluate(self, overflow: Verdict | None = None) -> Any:
        engine, stepper, window = self._engine, self._stepper, self._window
        self._called = True
        while True:
            if self._ran_backward or overflow or not (window.reached or self._unjudged):
                stepper.zero_grad(stepper.set_to_none)
            elif window.reached and window.take_fingerprint() != window.fingerprint:
                stepper.forget_micro_batch()  # the optimizer has cleared the gradients itself
            if overflow:
                engine.units.move_scale(overflowed=True)
            before = stepper.micro_batch.backwards, window.take_fingerprint()
            with torch.enable_grad():
                self._loss = self._closure()
            self._ran_backward = before != (
                stepper.micro_batch.backwards,
                window.take_fingerprint(),
            )
            if overflow and not self._ran_backward:  # so a lower scale cannot mend this step
                self._verdicts.append((overflow, NONFINITE))
                self._backed_off = True
                raise _Skip
            new, self._unjudged = self._ran_backward or self._unjudged, False
            if not (new and (overflow := self._unscale_and_judge())):
                return self._mean_over_ranks()

    def _unscale_and_judge(self) -> Verdict | None:
        """Turn the gradients into the true ones. Returns a verdict if a lower scale may help."""
        engine, window = self._engine, self._window
        self._stepper.complete_gradients()
        verdict, reason = engine.judge_now(window)
        if reason == NONFINITE and not engine.scaler.at_floor() and verdict.may_be_overflow():
            return verdict
        self._verdicts.append((verdict, reason))
        if reason:
            raise _Skip
        return None

    def _mean_over_ranks(self) -> Any:
        """A line search must see one loss, or the ranks would part ways."""
        ranks, numbers = self._engine.backend.collectives, self._engine.numbers
        if ranks.world_size == 1 or self._loss is None:
            return self._loss
        totals = self._window.current
        if not totals.micro_batches or not self._loop.manual:
            loss = torch.as_tensor(self._loss)
            totals = self._engine.totals(loss, totals.weight if totals.micro_batches else 1.0)
        terms = torch.stack([numbers.tensor(totals.loss), numbers.tensor(totals.weight)])
        total, weight = ranks.all_reduce(terms, "sum")
        return total / weight

    def _reported_loss(self) -> Any:
        return self._loss.detach() if isinstance(self._loss, Tensor) else self._loss or math.nan


def _takes_a_closure(optimizer: Optimizer) -> bool:
    return len(inspect.signature(type(optimizer).step).parameters) > 1


def _snapshot(window: Window) -> Callable[[], None]:
    """A way back, since an evaluation can fail after the optimizer has moved the weights."""
    optimizer = window.optimizer
    values = {parameter: parameter.detach().clone() for parameter in window.parameters()}
    # A shallow copy keeps LBFGS's history, whose entries never change.
    states = {
        parameter: {k: v.clone() if isinstance(v, Tensor) else copy.copy(v) for k, v in s.items()}
        for parameter, s in optimizer.state.items()
    }

    @torch.no_grad()
    def undo() -> None:
        for parameter, value in values.items():
            parameter.copy_(value)
        optimizer.state.clear()
        optimizer.state.update(states)

    return undo
