"""The units that open windows keep their gradients in.

A backward multiplies its loss by `scale * weight / (unit * accumulate)`. The unit follows the
weights, so that token counts in the millions stay inside fp16's range, and the ranks agree on it
before they add their gradients. When the unit or the scale moves, held gradients are converted.
"""

import torch
from torch import Tensor

from halfstep._gradients import Gradients, Number
from halfstep._protocols import Backend, Scaler
from halfstep._step.window import Window

_TINY = 1e-30


class Units:
    def __init__(
        self, backend: Backend, scaler: Scaler, windows: list[Window], accumulate: int
    ) -> None:
        self.backend, self.scaler, self.windows = backend, scaler, windows
        self.accumulate = accumulate
        self.world_size = backend.collectives.world_size
        self.scaling = scaler.is_enabled()
        self.unit: Number = 1.0
        self.unit_is_shared = not self.scaling or self.world_size == 1

        # An iteration ends when every optimizer that is in use has closed a window.
        self.closed: set[Window] = set()
        self.idle: set[Window] = set()
        self.overflowed: bool | None = None

    def loss_factor(self, weight: Number, last: bool) -> Number:
        """What to multiply the next loss by. The `last` backward of a window may communicate."""
        on_host = self.world_size == 1 and not isinstance(weight, Tensor)
        # Without scaling there is range to spare, so the unit moves only where that is free.
        if self.scaling or (on_host and not self.backend.lazy):
            self._follow(weight, share=last)
        return self.scaler.get_scale() * weight / (self.unit * self.accumulate)

    def share_unit(self) -> None:
        if not self.unit_is_shared:
            self._follow(0.0, share=True)

    def multiplier(self, total_weight: Number) -> Number:
        """What turns reduced gradients into those of the whole window as one batch."""
        ratio = self.unit * (self.accumulate * self.world_size / self.scaler.get_scale())
        if isinstance(total_weight, Tensor):
            return torch.where(total_weight > 0, ratio / total_weight, 0.0)
        return ratio / total_weight if total_weight > 0 else 0.0

    def on_device(self, number: Number) -> Tensor:
        if isinstance(number, Tensor):
            return number
        if self.backend.lazy:
            # A scalar may be baked into the graph, and then a new value compiles again.
            return torch.tensor([number]).to(self.backend.device)[0]
        return torch.full((), number, dtype=torch.float32, device=self.backend.device)

    def multiply(self, gradients: Gradients, factor: Number) -> None:
        gradients.multiply(self.on_device(factor) if self.backend.lazy else factor)

    def window_closed(self, window: Window, overflowed: bool | None) -> None:
        """Move the scale, once per iteration. None stands for a window without a verdict."""
        if window in self.closed:
            self.idle = set(self.windows) - self.closed
        self.closed.add(window)
        self.idle.discard(window)
        if overflowed is not None:
            self.overflowed = overflowed or bool(self.overflowed)
        if len(self.closed) + len(self.idle) < len(self.windows):
            return
        # Growth can wait for an optimizer that lags behind. A back-off cannot.
        alone = self.world_size == 1
        if not self.overflowed and any(w.count or (alone and w.reached) for w in self.idle):
            return
        if self.overflowed is not None:
            self.move_scale(self.overflowed)
        self.closed, self.overflowed = set(), None

    def move_scale(self, overflowed: bool) -> None:
        before = self.scaler.get_scale()
        self.scaler.advance(overflowed)
        if self.scaler.get_scale() != before:
            self._convert_held(self.scaler.get_scale() / before)

    def _follow(self, weight: Number, share: bool) -> None:
        holding = any(window.holds_gradients for window in self.windows)
        unit = self.unit if holding else _TINY
        if isinstance(weight, Tensor) or isinstance(unit, Tensor):
            unit = torch.maximum(self.on_device(unit), self.on_device(weight))
        elif weight > unit * self.accumulate:
            unit = weight
        if self.world_size > 1:
            self.unit_is_shared = share
            if share:
                unit = self.backend.collectives.all_reduce(self.on_device(unit), "max")
        if holding and unit is not self.unit:
            self._convert_held(self.unit / unit)
        self.unit = unit

    def _convert_held(self, ratio: Number) -> None:
        holders = [w for w in self.windows if w.holds_gradients and w.settled is None]
        slots = {slot: None for w in holders for slot in (*w.slots(), *w.set_aside.values())}
        self.multiply(Gradients(slots), ratio)
        for window in holders:
            window.stamp = window.take_stamp()
