"""Optimizers, such as LOMO, that update each parameter during backward and keep no gradients."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep._step.engine import Engine
from halfstep._step.verdict import NONFINITE, ZERO_WEIGHT, Verdict
from halfstep._step.window import Window


def updates_in_backward(optimizer: Optimizer) -> bool:
    return callable(getattr(optimizer, "fused_backward", None))


def refuse_what_it_cannot_do(
    optimizer: Optimizer, engine: Engine, accumulates: bool, others: int, guard_was_asked: bool
) -> None:
    clips = engine.settings.max_grad_norm is not None
    conflicts = {
        "accumulate. Set accumulate=1": accumulates,
        "take max_grad_norm. Pass clip_grad_norm to it instead": clips,
        "round stochastically. Leave weights='bf16' out": engine.settings.bf16_weights,
        "undo an fp16 overflow. Use bf16": engine.units.scaling,
        "skip on its gradients. Leave skip_nonfinite unset": guard_was_asked,
        "average gradients over ranks. Run one process": engine.backend.collectives.world_size > 1,
        "share a Runtime with another optimizer. Give it its own": others > 0,
    }
    for conflict, present in conflicts.items():
        if present:
            name = type(optimizer).__name__
            raise ValueError(f"{name} updates during backward, so it cannot {conflict}.")


def backward_and_update(
    engine: Engine, window: Window, loss: Tensor, weight: object, options: Mapping[str, Any]
) -> None:
    optimizer: Any = window.optimizer
    if options:
        raise ValueError(
            f"{type(optimizer).__name__} runs the backward, and takes no {list(options)}."
        )
    engine.averages.begin(window)
    if engine.watch.active:
        engine.watch.loss(loss)
    totals = engine.totals(loss, 1.0 if weight is None else engine.numbers.weight(weight))
    verdict, reason = Verdict(1.0, None, None, totals.weight, totals.loss), None
    if totals.weight == 0:
        reason = ZERO_WEIGHT
    elif engine.settings.guard and not math.isfinite(loss.detach()):
        reason = NONFINITE
    else:
        if getattr(optimizer, "clip_grad_norm", None):
            optimizer.grad_norm(loss)  # a first backward, which only measures
        optimizer.fused_backward(loss, optimizer.param_groups[0]["lr"])
    engine.finish(window, verdict, reason)
    engine.backend.flush()
