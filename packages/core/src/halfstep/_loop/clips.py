"""A clip that the loop asked for, kept so that it can act when the window closes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from halfstep._gradients import Gradients
from halfstep._step.engine import Engine
from halfstep._step.verdict import clip_coefficient
from halfstep._step.window import Phase


class Clip(NamedTuple):
    limit: float
    order: float | None
    """Of the norm, or None to clamp each value."""
    parameters: frozenset[Tensor]

    def apply(self, engine: Engine) -> Tensor | None:
        """Clip those of the gradients that are true by now, and return their norm."""
        windows = [window for window in engine.windows if window.phase is Phase.UNSCALED]
        ready = {p: None for w in windows for p in w.parameters() if p in self.parameters}
        if not ready:
            return None
        untouched = [
            window for window in windows if window.take_fingerprint() == window.fingerprint
        ]
        gradients, size = Gradients(ready), None
        if self.order is None:
            gradients.clamp(self.limit)
        else:
            backend = engine.backend
            size = gradients.global_norm(backend.device, backend.collectives, self.order)
            if not math.isinf(self.limit):
                gradients.multiply(clip_coefficient(size, self.limit))
        engine.note_gradients(untouched)
        return size


def by_norm(parameters: Tensor | Iterable[Tensor], limit: float, order: float) -> Clip:
    _require_limit("max_norm", limit)
    if not order >= 1:
        raise ValueError(f"norm_type must be at least 1, not {order!r}.")
    return Clip(limit, order, _as_set(parameters))


def by_value(parameters: Tensor | Iterable[Tensor], limit: float) -> Clip:
    _require_limit("clip_value", limit)
    return Clip(limit, None, _as_set(parameters))


def _as_set(parameters: Tensor | Iterable[Tensor]) -> frozenset[Tensor]:
    return frozenset([parameters] if isinstance(parameters, Tensor) else parameters)


def _require_limit(name: str, limit: float) -> None:
    if not limit > 0:
        raise ValueError(f"{name} must be positive, not {limit!r}.")
