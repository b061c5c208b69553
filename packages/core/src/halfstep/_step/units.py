"""The units that open windows keep their gradients in.

A backward multiplies its loss by `scale * weight / (unit * size)`. The unit follows the weights,
so that token counts in the millions stay inside fp16's range, and the ranks agree on it before
they add their gradients. When the unit or the scale moves, held gradients are converted.
"""

from halfstep._gradients import Gradients, Number
from halfstep._protocols import Collectives, Scaler
from halfstep._step.numbers import Numbers, nonzero, where
from halfstep._step.window import Phase, Window


class Units:
    def __init__(
        self, numbers: Numbers, ranks: Collectives, scaler: Scaler, windows: list[Window]
    ) -> None:
        self._numbers, self._ranks, self._scaler, self._windows = numbers, ranks, scaler, windows
        self.scaling = scaler.is_enabled()
        self.unit: Number = 0.0
        """0 until a weight above 0 sets it, and until then it acts as 1."""
        self.unit_is_shared = True

        # An iteration ends when every optimizer that is in use has closed a window.
        self.closed: set[Window] = set()
        self.idle: set[Window] = set()
        self.overflowed: bool | None = None

    def follow(self, weight: Number, size: int, shared: bool) -> None:
        """Make room for a backward's weight. It is `shared` if ranks add up gradients in it."""
        several = self._ranks.world_size > 1
        # Without scaling there is range to spare, so the unit moves only where that is free.
        if not self.scaling and (several or not self._numbers.is_free(weight)):
            return
        holding = any(w.ended.micro_batches or w.reached for w in self._windows)
        unit = self.unit if holding else 0.0
        unit = where(weight > unit * size, weight, unit)
        if several:
            self.unit_is_shared = shared
            if shared:
                unit = self._ranks.all_reduce(self._numbers.tensor(unit), "max")
        if holding and unit is not self.unit:
            self._convert_held(nonzero(self.unit) / nonzero(unit))
        self.unit = unit

    def share(self, size: int) -> None:
        if not self.unit_is_shared:
            self.follow(0.0, size, shared=True)

    def loss_factor(self, share: Number, size: int) -> Number:
        return self._scaler.get_scale() * share / (nonzero(self.unit) * size)

    def multiplier(self, total_share: Number, size: int) -> Number:
        """What turns reduced gradients into those of the whole window as one batch."""
        ratio = nonzero(self.unit) * (size * self._ranks.world_size / self._scaler.get_scale())
        return ratio / nonzero(total_share)

    def window_closed(self, window: Window, overflowed: bool | None) -> None:
        """Move the scale, once per iteration. None stands for a window without a verdict."""
        if window in self.closed:
            self.idle = set(self._windows) - self.closed
        self.closed.add(window)
        self.idle.discard(window)
        if overflowed is not None:
            self.overflowed = overflowed or bool(self.overflowed)
        if len(self.closed) + len(self.idle) < len(self._windows):
            return
        # Growth can wait for an optimizer that lags behind. A back-off cannot.
        one_rank = self._ranks.world_size == 1
        lagging = any(w.ended.micro_batches or (one_rank and w.reached) for w in self.idle)
        if lagging and not self.overflowed:
            return
        if self.overflowed is not None:
            self.move_scale(self.overflowed)
        self.closed, self.overflowed = set(), None

    def move_scale(self, overflowed: bool) -> None:
        before = self._scaler.get_scale()
        self._scaler.advance(overflowed)
        if self._scaler.get_scale() != before:
            self._convert_held(self._scaler.get_scale() / before)

    def _convert_held(self, ratio: Number) -> None:
        holders = [window for window in self._windows if window.phase is Phase.OPEN]
        slots = {s: None for w in holders for s in (*w.slots(), *(w.set_aside or {}).values())}
        Gradients(slots).multiply(self._numbers.operand(ratio))
        for window in holders:
            window.fingerprint = window.take_fingerprint()
