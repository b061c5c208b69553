"""Checks the weight that a backward is given, and finds the weight of a micro-batch."""

import math
import numbers

from torch import Tensor

from halfstep._gradients import Number
from halfstep._step.window import Window


def parse_weight(weight: object) -> Number:
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            raise ValueError(f"weight must be one number, not a tensor of {tuple(weight.shape)}.")
        if weight.device.type != "cpu":
            return weight.detach().reshape(()).float()
        weight = weight.item()
    if not isinstance(weight, numbers.Real):
        raise TypeError(f"weight must be a number, such as a count of tokens, not {weight!r}.")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {weight!r}.")
    return float(weight)


def micro_batch_weight(window: Window) -> Number:
    """A micro-batch that did not reach the optimizer still counts, as it would in one batch."""
    if not window.reached:
        return window.latest_weight
    for weight in window.reached[1:]:
        require_same(window.reached[0], weight)
    return window.reached[0]


def require_same(first: Number, second: Number) -> None:
    if first is not second and first != second:
        raise ValueError(
            f"A micro-batch has one weight, but its backward calls gave {float(first):g} and "
            f"{float(second):g}. Their losses add up, so pass each the same weight; or call "
            "optimizer.step() between them, to make them separate micro-batches."
        )


def larger(first: Number, second: Number) -> Number:
    """The maximum, by arithmetic that serves floats and tensors alike."""
    return (first + second + abs(first - second)) / 2
