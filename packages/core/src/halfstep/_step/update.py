"""The close of a window: reduce once, take one verdict for all ranks, clip, update."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._gradients import Gradients, Number, norm
from halfstep._step import misuse
from halfstep._step.units import Units
from halfstep._step.window import Settled, StepResult, Window

NONFINITE = "non-finite gradients"
ZERO_WEIGHT = "zero total weight"


class Verdict(NamedTuple):
    result: StepResult
    gradients: Gradients
    factor: Number
    """What the gradients are still to be multiplied by: scale, weight and clip in one."""


class Updater:
    def __init__(self, units: Units, max_grad_norm: float | None, guard: bool) -> None:
        self.units, self.backend = units, units.backend
        self.max_grad_norm, self.guard = max_grad_norm, guard

    def judge(self, window: Window, weight: Number) -> Verdict:
        """Decide on the window's update, in one pass over the gradients and at most one read."""
        settled = window.settled
        if settled is None:
            self._reduce(window)
        gradients = window.gradients()
        wanted = self.guard or self.max_grad_norm is not None
        size, total = self._measure(gradients if wanted else None, weight)
        if settled is None:
            size, total, unit = self._read(size, total, self.units.unit)
            self.units.unit = unit
            factor = self.units.multiplier(total)
            if isinstance(size, Tensor) and self.backend.lazy:
                factor = self.units.on_device(factor)
            size = reported = None if size is None else size * factor
        else:
            size, total, reported = self._read(size, total, settled.norm)
            factor = 1.0

        scale = self.units.scaler.get_scale()
        if not self.backend.dry_run():
            if isinstance(total, float) and total <= 0:
                return Verdict(StepResult("skipped", scale, None, ZERO_WEIGHT), gradients, factor)
            if self.guard and not math.isfinite(size + reported):
                return Verdict(StepResult("skipped", scale, reported, NONFINITE), gradients, factor)
        partial = window.size > 1 or window.reducers
        if window.edited and (partial or isinstance(factor, Tensor) or factor != 1.0):
            misuse.warn_of_edit()
        if self.max_grad_norm is not None:
            factor = factor * clip_coefficient(size, self.max_grad_norm)
        return Verdict(StepResult("applied", scale, reported), gradients, factor)

    def apply(self, window: Window, verdict: Verdict) -> None:
        optimizer: Any = window.optimizer
        factor = verdict.factor
        needless = isinstance(factor, float) and factor in (0.0, 1.0)
        if needless or self.backend.lazy or not _divides_by_itself(optimizer):
            self.units.multiply(verdict.gradients, factor)
            optimizer.step()
            return
        # The attribute through which GradScaler, too, hands a divisor to fused optimizers.
        optimizer.grad_scale = self.units.on_device(1.0 / factor)
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale

    def settle(self, window: Window, weight: Number) -> None:
        """Turn the window's gradients into the true ones now, and read nothing."""
        if window.settled is not None:
            return
        self._reduce(window)
        gradients = window.gradients()
        size, total = self._measure(gradients, weight)
        multiplier = self.units.multiplier(total)
        if self.backend.lazy:
            multiplier = self.units.on_device(multiplier)
        gradients.multiply(multiplier)
        window.settled = Settled(size * multiplier, total, multiplier)

    def _reduce(self, window: Window) -> None:
        if window.reducers:
            self.units.share_unit()
            for reducer in window.reducers:
                reducer.reduce()
            for each in self.units.windows:
                each.stamp = each.take_stamp()

    def _measure(self, gradients: Gradients | None, weight: Number) -> tuple[Any, Number]:
        """The gradients' norm and the window's weight, over all ranks and equal on each."""
        device, ranks = self.backend.device, self.backend.collectives
        if ranks.world_size == 1:
            return (None if gradients is None else norm(gradients.local, device)), weight
        if gradients is None:
            return None, ranks.all_reduce(self.units.on_device(weight), "sum")
        share = gradients.square_share(device, ranks.world_size)
        square, total = ranks.all_reduce(torch.stack([share, self.units.on_device(weight)]), "sum")
        return square.sqrt(), total

    def _read(self, *numbers: Any) -> list[Any]:
        """Bring the numbers to the host together, if the guard needs them."""
        tensors = [number for number in numbers if isinstance(number, Tensor)]
        if not self.guard or not tensors:
            return list(numbers)
        several = len(tensors) > 1
        joined = torch.stack(tensors) if several else tensors[0]
        self.backend.flush()  # or a lazy device would compute the backward twice
        values = iter(joined.tolist() if several else [joined.tolist()])
        return [next(values) if isinstance(n, Tensor) else n for n in numbers]


def clip_coefficient(size: Number, limit: float) -> Number:
    ratio = limit / (size + 1e-6)
    return ratio.clamp(max=1.0) if isinstance(ratio, Tensor) else min(ratio, 1.0)


def _divides_by_itself(optimizer: Optimizer) -> bool:
    return (
        getattr(optimizer, "_step_supports_amp_scaling", False)
        # A subclass's own step, and hooks, would see gradients that are not yet divided.
        and type(optimizer).__module__.startswith("torch.optim.")
        and not optimizer._optimizer_step_pre_hooks
        and all(group.get("fused") for group in optimizer.param_groups)
    )
