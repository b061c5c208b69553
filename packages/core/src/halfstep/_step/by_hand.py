"""Unscaling and clipping by hand, which act once, when the window closes."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from halfstep._gradients import Gradients
from halfstep._step.stepper import Stepper
from halfstep._step.update import clip_coefficient
from halfstep._step.window import Window


def unscale(stepper: Stepper, windows: Iterable[Window]) -> None:
    for window in windows:
        if window.closing and window.settled is None:
            stepper.updater.settle(window, window.weight + stepper.pending_weight(window))


def clip_norm(
    stepper: Stepper, parameters: Tensor | Iterable[Tensor], limit: float, order: float
) -> Tensor | None:
    _require_limit("max_norm", limit)
    if not order >= 1:
        raise ValueError(f"norm_type must be at least 1, not {order!r}.")

    def clip(gradients: Gradients) -> Tensor:
        size = gradients.global_norm(stepper.backend.device, stepper.backend.collectives, order)
        if not math.isinf(limit):
            gradients.multiply(clip_coefficient(size, limit))
        return size

    return _at_close(stepper, parameters, clip)


def clip_value(stepper: Stepper, parameters: Tensor | Iterable[Tensor], limit: float) -> None:
    _require_limit("clip_value", limit)
    _at_close(stepper, parameters, lambda gradients: gradients.clamp(limit))


def _at_close(
    stepper: Stepper,
    parameters: Tensor | Iterable[Tensor],
    clip: Callable[[Gradients], Tensor | None],
) -> Tensor | None:
    wanted = {parameters} if isinstance(parameters, Tensor) else set(parameters)
    owned = {w: [p for p in w.parameters() if p in wanted] for w in stepper.windows}
    owned = {window: own for window, own in owned.items() if own}
    if not owned:
        raise ValueError(
            "None of these parameters belongs to a prepared optimizer. Pass model.parameters() "
            "afresh on each call, and prepare the optimizer."
        )
    # Of optimizers that share parameters, only one at a time has its turn.
    for window in list(owned):
        if any(rival in owned and _has_turn(rival, window) for rival in window.rivals):
            del owned[window]

    def clip_settled() -> Tensor | None:
        ready = [p for window, own in owned.items() if window.settled for p in own]
        return clip(Gradients(ready)) if ready else None

    unscale(stepper, owned)
    for window in owned:
        if window.settled is None:
            window.clips.append(clip_settled)
    return clip_settled()


def _has_turn(rival: Window, window: Window) -> bool:
    return (rival.count, not rival.stale, -rival.backwards) >= (
        window.count,
        not window.stale,
        -window.backwards,
    )


def _require_limit(name: str, limit: float) -> None:
    if not limit > 0:
        raise ValueError(f"{name} must be positive, not {limit!r}.")
