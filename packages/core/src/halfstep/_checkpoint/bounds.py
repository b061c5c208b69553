"""Refuses saved state that would cost far more to use than its files hold.

Reading is bounded already: every byte belongs to one tensor, and all mentions of a tensor share
it. What remains is state that halfstep or torch goes on to copy, convert or iterate.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from halfstep._checkpoint.subclasses import StoredSubclass
from halfstep._checkpoint.tensor_files import Stored
from halfstep._checkpoint.values import require_list

_SPARE_ELEMENTS = 1 << 22
_ROW = 256
"""What it costs to take one row out of a tensor, in elements."""


def check(state: Any, label: str, parameters: Sequence[Tensor] = ()) -> None:
    """Raise ValueError if `state` claims far more than its bytes and `parameters` account for."""
    live = sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
    spare = _SPARE_ELEMENTS + 16 * live
    seen = set()
    for array in _arrays(state):
        size = math.prod(array.shape)
        if not size:
            spare -= _ROW * math.prod(itertools.takewhile(bool, array.shape))
        elif isinstance(array, Stored) and not array.is_plain:
            spare -= _ROW * size * (size > 2 * live)
        else:
            spare += -size if id(array) in seen else 4 * size
            seen.add(id(array))
    if spare < 0:
        raise ValueError(
            f"{label} would take far more memory than its files hold, as it repeats tensors or "
            "gives them huge shapes. Load another checkpoint."
        )


def check_engine(state: Mapping[str, Any], parameters: Sequence[Sequence[Tensor]]) -> None:
    """`parameters` has a list for each optimizer. Gradients must have their shapes."""
    layers = dict.fromkeys(("gradients", "set_aside"))
    check(
        {**state, "windows": [each | layers for each in require_list(state["windows"])]}, "The step"
    )
    for window, own in zip(state["windows"], parameters, strict=False):
        for layer in (window[key] for key in layers if window[key] is not None):
            for slots, parameter in zip(require_list(layer), own, strict=True):
                if len(require_list(slots)) > 2 or not all(
                    _fits(each, parameter) for each in slots
                ):
                    raise ValueError("A saved gradient does not have the shape of its parameter.")
        if any(type(window[key]["micro_batches"]) is not int for key in ("ended", "current")):
            raise ValueError("A count of micro-batches is no whole number.")


def _fits(gradient: Any, parameter: Tensor) -> bool:
    return gradient is None or (isinstance(gradient, Stored) and gradient.shape == parameter.shape)


def _arrays(value: Any) -> Iterator[Any]:
    """Every mention of a tensor or an array, inside tensor subclasses too."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, (Stored, np.ndarray)):
            yield value
        if isinstance(value, StoredSubclass):
            waiting.append(value.parts)
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, (list, tuple, deque)):
            waiting += value
