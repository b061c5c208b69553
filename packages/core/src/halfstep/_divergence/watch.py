"""Counts skipped updates. When they persist, it traces the next steps and raises."""

import warnings
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import get_args

from torch import Tensor, nn

from halfstep._divergence.blame import Fault, blame
from halfstep._divergence.error import Phase
from halfstep._divergence.message import divergence_error
from halfstep._divergence.trace import Trace
from halfstep._errors import warn
from halfstep._protocols import Backend
from halfstep._ranks.operations import gather_objects

SKIPS_BEFORE_WATCHING = 16
HOPELESS_SKIPS = 4
"""How many watched updates in a row must fail in a way that no lower loss scale can mend."""
MANY_SKIPS = 25


@dataclass
class _Streak:
    """One optimizer's skips since its last applied update."""

    skips: int = 0
    hopeless: int = 0
    scales: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    faults: list[Fault] = field(default_factory=list)
    """What this rank has seen since the optimizer's last window."""


class Watch:
    """Its state depends only on `record`'s arguments, so all ranks arm and raise together."""

    def __init__(self, backend: Backend) -> None:
        self.active = False
        self._backend = backend
        self._models: list[tuple[nn.Module, bool]] = []
        self._streaks: dict[Hashable, _Streak] = {}
        self._skipped_at: dict[Hashable, deque[int]] = {}
        """Each optimizer's count of applied updates at its latest skips."""
        self._trace = Trace()

    def add_model(self, module: nn.Module, compiled: bool) -> None:
        self._models.append((module, compiled))
        self._hook_again()

    def remove_model(self, module: nn.Module) -> None:
        self._models = [each for each in self._models if each[0] is not module]
        self._hook_again()

    def forget(self, key: Hashable) -> None:
        self._streaks.pop(key, None)
        self._skipped_at.pop(key, None)
        self._set_active(any(s.skips >= SKIPS_BEFORE_WATCHING for s in self._streaks.values()))

    def is_about_to_trace(self) -> bool:
        """Whether the next verdict must be known before the next forward."""
        return any(s.skips + 1 >= SKIPS_BEFORE_WATCHING for s in self._streaks.values())

    def loss(self, loss: Tensor) -> None:
        """Note the unscaled loss of a backward that is about to run."""
        self._trace.loss(loss)

    def count_skip(self, key: Hashable, applied: int, reason: str) -> None:
        skips = self._skipped_at.setdefault(key, deque(maxlen=MANY_SKIPS))
        skips.append(applied)
        if len(skips) == MANY_SKIPS and applied - skips[0] < MANY_SKIPS:
            skips.clear()
            warn(
                f"Most recent updates were skipped, the latest for this reason: {reason}. Look at "
                "optimizer.last_step to find those batches, and check their data."
            )

    def record(self, key: Hashable, finite: bool, scale: float, at_floor: bool) -> None:
        """Note how a window ended. `at_floor` says that backing off can help no more."""
        if finite and not self._streaks:
            return
        streak = self._streaks.setdefault(key, _Streak())
        if self.active:
            faults = [fault for one in self._trace.take() if (fault := blame(one))]
            for other in self._streaks.values():
                other.faults += faults
        faults, streak.faults = streak.faults, []
        if finite:
            del self._streaks[key]
            if at_floor and streak.skips == SKIPS_BEFORE_WATCHING:
                self._warn_if_only_compiled_code_failed()
        else:
            streak.skips += 1
            streak.scales.append(float(scale))
            if streak.skips > SKIPS_BEFORE_WATCHING:
                self._judge(streak, faults, at_floor)
        self._set_active(any(s.skips >= SKIPS_BEFORE_WATCHING for s in self._streaks.values()))

    def _judge(self, streak: _Streak, faults: list[Fault], at_floor: bool) -> None:
        own = min(faults, key=_phase_order, default=None)
        everyone = gather_objects(self._backend.collectives, own)
        found = [(fault, rank) for rank, fault in enumerate(everyone) if fault is not None]
        fault, rank = min(found, key=lambda pair: _phase_order(pair[0]), default=(None, 0))
        # The loss scale enters only in backward.
        hopeless = at_floor or (fault is not None and fault.phase != "backward")
        streak.hopeless = streak.hopeless + 1 if hopeless else 0
        if streak.hopeless >= HOPELESS_SKIPS:
            self._streaks.clear()
            self._set_active(False)
            raise divergence_error(fault, rank, streak.skips, streak.scales, self._caveats())

    def _hook_again(self) -> None:
        if self.active:
            self._set_active(False)
            self._set_active(True)

    def _set_active(self, active: bool) -> None:
        if active == self.active:
            return
        self.active = active
        self._trace.close()
        self._trace = Trace()
        for module, compiled in self._models:
            if active and not (compiled and self._backend.lazy):
                self._trace.add(module)

    def _caveats(self) -> list[str]:
        caveats = []
        if any(compiled for _, compiled in self._models):
            caveats.append(
                "A compiled model on a lazy device cannot be traced, so a fault inside it shows as "
                "one in the loss. Run with compile=False to get the module's name."
                if self._backend.lazy
                else "The compiled model ran eagerly while it was watched."
            )
        modules = (child for module, _ in self._models for child in module.modules())
        if any(hasattr(m, "_orig_mod") or getattr(m, "_compiled_call_impl", None) for m in modules):
            caveats.append("Parts that you compiled yourself cannot be traced inside.")
        norms = (
            name
            for module, _ in self._models
            for name, buffer in module.named_buffers()
            if name.endswith("running_var") and not buffer.isfinite().all()
        )
        if spoiled := next(norms, None):
            caveats.append(f"Forward spoiled statistics such as {spoiled!r}, which were put back.")
        return caveats

    def _warn_if_only_compiled_code_failed(self) -> None:
        if not self._backend.lazy and any(compiled for _, compiled in self._models):
            warnings.warn(
                f"The compiled model skipped {SKIPS_BEFORE_WATCHING} updates in a row, and gave "
                "finite gradients as soon as it ran eagerly. If this repeats, try compile=False.",
                stacklevel=2,
            )


def _phase_order(fault: Fault) -> int:
    return get_args(Phase).index(fault.phase)
