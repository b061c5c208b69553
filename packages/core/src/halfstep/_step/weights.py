"""Checks the weight that a backward is given, and finds the weight of a micro-batch."""

import math
import numbers
import warnings

from torch import Tensor

from halfstep._gradients import Number
from halfstep._step.window import Window


def parse_weight(weight: object) -> Number:
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            raise ValueError(f"weight must be one number, not a tensor of {tuple(weight.shape)}.")
        if weight.device.type != "cpu":
            return weight.detach().reshape(()).float()
        weight = weight.reshape(()).tolist()
    if not isinstance(weight, numbers.Real):
        raise TypeError(f"weight must be a number, such as a count of tokens, not {weight!r}.")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {weight!r}.")
    return float(weight)


def one_unless_zero(weight: Number) -> Number:
    return (weight > 0).float() if isinstance(weight, Tensor) else float(weight > 0)


def micro_batch_weight(window: Window) -> Number:
    """A micro-batch that did not reach the optimizer still counts, as it would in one batch."""
    if not window.reached:
        return window.latest_weight
    for weight in window.reached[1:]:
        require_same(window.reached[0], weight)
    return window.reached[0]


def require_same(first: Number, second: Number, strictly: bool = True) -> None:
    if first is not second and first != second:
        message = (
            f"A micro-batch has one weight, but its backward calls gave {float(first):g} and "
            f"{float(second):g}. Their losses add up, so pass each the same weight; or call "
            "optimizer.step() between them, to make them separate micro-batches."
        )
        if strictly:
            raise ValueError(message)
        warnings.warn(message, stacklevel=5)
