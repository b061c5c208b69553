"""Optimizers, such as LOMO, that update each parameter during backward and keep no gradients."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep._step.stepper import Stepper
from halfstep._step.update import NONFINITE, ZERO_WEIGHT
from halfstep._step.weights import parse_weight
from halfstep._step.window import StepResult, Window


def updates_in_backward(optimizer: Optimizer) -> bool:
    return callable(getattr(optimizer, "fused_backward", None))


def refuse_what_it_cannot_do(
    optimizer: Optimizer, stepper: Stepper, others: int, guard_was_asked: bool
) -> None:
    settings = stepper.settings
    conflicts = {
        "accumulate. Set accumulate=1": settings.accumulate > 1,
        "take max_grad_norm. Pass clip_grad_norm to it instead": settings.max_grad_norm is not None,
        "undo an fp16 overflow. Use bf16": stepper.units.scaling,
        "skip on its gradients. Leave skip_nonfinite unset": guard_was_asked,
        "average gradients over ranks. Run one process": stepper.units.world_size > 1,
        "share a Runtime with another optimizer. Give it its own": others > 0,
    }
    for conflict, present in conflicts.items():
        if present:
            name = type(optimizer).__name__
            raise ValueError(f"{name} updates during backward, so it cannot {conflict}.")


def backward_and_update(
    stepper: Stepper, window: Window, loss: Tensor, weight: object, **options: Any
) -> None:
    optimizer: Any = window.optimizer
    if options:
        raise ValueError(
            f"{type(optimizer).__name__} runs the backward, and takes no {list(options)}."
        )
    if stepper.watch.active:
        stepper.watch.loss(loss)
    if weight is not None and parse_weight(weight) == 0:
        result = StepResult("skipped", 1.0, reason=ZERO_WEIGHT)
    elif stepper.settings.guard and not math.isfinite(loss.detach()):
        result = StepResult("skipped", 1.0, reason=NONFINITE)
    else:
        if getattr(optimizer, "clip_grad_norm", None):
            optimizer.grad_norm(loss)  # a first backward, which only measures
        optimizer.fused_backward(loss, optimizer.param_groups[0]["lr"])
        result = StepResult("applied", 1.0)
    stepper.finish(window, result)
    stepper.backend.flush()
