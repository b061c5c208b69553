"""Notices loops that would train wrong, and names the fix."""

import warnings

from halfstep._errors import HalfstepError
from halfstep._step.window import Window


def check_before_backward(window: Window) -> None:
    if window.settled is None and not window.rivals:
        _check_gradients(window, foreign=not window.stamp)
    groups = window.optimizer.param_groups
    stamp = sum(p._version for group in groups for p in group["params"][-1:])
    if window.reached and stamp != window.weights_stamp and not window.rivals:
        warnings.warn(
            "The weights changed since the last rt.backward, but not through a prepared optimizer. "
            "Step the optimizer that rt.prepare returned: the original sees scaled gradients.",
            stacklevel=5,
        )
    window.weights_stamp = stamp


def check_before_step(window: Window) -> None:
    _check_gradients(window, foreign=not window.reached)


def _check_gradients(window: Window, foreign: bool) -> None:
    """`foreign` says that a change can only have come from another backward."""
    stamp = window.take_stamp()
    if stamp == window.stamp:
        return
    if stamp and foreign:
        raise HalfstepError(
            "These gradients did not come from rt.backward(loss), so they lack the loss scale and "
            "weight that this step divides by. Replace loss.backward() with it, or call "
            "zero_grad(). A copy of a prepared optimizer must go through rt.prepare first."
        )
    if not stamp and window.count and not window.set_aside:
        raise HalfstepError(
            "An open window's gradients were cleared. Call zero_grad() on the optimizer or model "
            "that rt.prepare returned, not on the original."
        )
    window.edited = bool(stamp)


def check_turns(window: Window, rival: Window) -> None:
    if rival.count or (rival.stale and not window.backwards):
        raise HalfstepError(
            "Two optimizers share parameters, and both claim the same gradients. Give each "
            "parameter to one, or let them take turns of whole windows: rt.close_window() ends one."
        )


def check_waiting_for_close(window: Window) -> None:
    if not window.steps and window.backwards > 2 * window.size > 2:
        warnings.warn(
            "sync_gradients stays False until optimizer.step() has ended enough micro-batches. "
            "Call step() after every micro-batch: it updates only when the window closes.",
            stacklevel=4,
        )


def warn_of_edit() -> None:
    warnings.warn(
        "Gradients were changed outside rt.backward while scaled or partial, or were left from the "
        "last update. Use rt.backward for every loss, rt.clip_grad_norm_ to clip, and the prepared "
        "optimizer's zero_grad(). Call rt.unscale_gradients() before editing them.",
        stacklevel=6,
    )


def warn_of_zero_grad() -> None:
    warnings.warn(
        "zero_grad() cannot take a backward out of an open window, so its gradients stay. To leave "
        "a batch out, do not call rt.backward, or pass it weight=0.",
        stacklevel=4,
    )


def warn_of_drawing_ahead() -> None:
    warnings.warn(
        "The loop drew this rank's filler batch before it stepped on the previous one, so the next "
        "micro-batch gets the filler's weight of 0. Draw one batch for each step: weight= makes "
        "counting a window's tokens ahead unnecessary.",
        stacklevel=4,
    )
