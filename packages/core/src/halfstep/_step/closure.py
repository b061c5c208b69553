"""`step(closure)`, for optimizers such as LBFGS that evaluate the loss again as they go."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._step.stepper import Stepper
from halfstep._step.update import NONFINITE
from halfstep._step.window import StepResult, Window


class _Skip(Exception):
    """Leaves the optimizer's `step` from inside its closure."""


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def step_with_closure(stepper: Stepper, window: Window, closure: Callable[[], Any]) -> Any:
    optimizer = window.optimizer
    calls_it_once = type(optimizer).__module__.startswith("torch.optim.") or window.size > 1
    if calls_it_once and not needs_closure(optimizer):
        with torch.enable_grad():
            loss = closure()
        stepper.step(window)
        return loss

    results: list[StepResult] = []

    def make_true() -> bool:
        """Turn the new gradients into the true ones. False means that a retry may help."""
        stepper.end_micro_batch(window)
        verdict = stepper.updater.judge(window, window.weight)
        window.reopen()
        if verdict.result.reason == NONFINITE and not stepper.scaler.at_floor():
            stepper.units.move_scale(overflowed=True)
            return False
        results.append(verdict.result)
        if verdict.result.status == "skipped":
            raise _Skip
        stepper.units.multiply(verdict.gradients, verdict.factor)
        return True

    def evaluate() -> Any:
        nonlocal loss
        while True:
            stepper.zero_grad(window, set_to_none=True)
            window.marks = dict(marks)
            with torch.enable_grad():
                loss = closure()
            weight = stepper.pending_weight(window)
            if make_true():
                return _mean_over_ranks(stepper, loss, weight)

    loss, marks = None, dict(window.marks)
    undo = _snapshot(window) if stepper.settings.guard else lambda: None
    try:
        # Sharpness-aware optimizers start from the gradients of a backward before `step`.
        if window.reached and not needs_closure(optimizer) and not make_true():
            evaluate()
        loss = optimizer.step(evaluate)
    except _Skip:
        undo()
    if not results:
        raise ValueError(f"{type(optimizer).__name__} never called its closure. Call step() bare.")
    stepper.finish(window, results[-1] if results[-1].status == "skipped" else results[0])
    stepper.backend.flush()
    return loss


def _mean_over_ranks(stepper: Stepper, loss: Any, weight: Any) -> Any:
    """A line search must see one loss, or the ranks would part ways."""
    ranks = stepper.backend.collectives
    if ranks.world_size == 1 or loss is None:
        return loss
    weight = stepper.units.on_device(weight)
    share = torch.where(weight > 0, torch.as_tensor(loss).detach().to(weight) * weight, 0.0)
    total, total_weight = ranks.all_reduce(torch.stack([share.reshape(()), weight]), "sum")
    return total / total_weight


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
