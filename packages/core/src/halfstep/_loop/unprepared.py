"""Notices optimizers and schedulers that take part in the loop without having been prepared."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep._loop import habits
from halfstep._step.engine import Engine
from halfstep._step.window import Window, fingerprint


class OtherOptimizers:
    """Sees every optimizer of the process step, through torch's hook, while the Runtime lives."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.stepping = False
        """Whether a prepared optimizer is, which may step others inside it."""
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._listening = False

    def before_backward(self) -> dict[Optimizer, int]:
        if not self._listening:
            self._listening, notice = True, weakref.WeakMethod(self._notice)
            hook = register_optimizer_step_pre_hook(lambda o, *_: (m := notice()) and m(o))
            weakref.finalize(self, hook.remove)
        if not self._engine.windows:
            habits.warn_of_unprepared_optimizer(None)
        if not self._seen:
            return {}
        seen, self._seen = self._seen, weakref.WeakSet()
        return {optimizer: _fingerprint(optimizer) for optimizer in seen}

    def after_backward(self, before: dict[Optimizer, int]) -> None:
        """One whose gradients this backward changed is part of this loop."""
        for optimizer, was in before.items():
            if self._engine.windows and _fingerprint(optimizer) != was:
                habits.warn_of_unprepared_optimizer(type(optimizer).__name__)

    def _notice(self, optimizer: Optimizer) -> None:
        if self.stepping or torch.compiler.is_compiling() or self._engine.plain:
            return
        window = next((w for w in self._engine.windows if w.optimizer is optimizer), None)
        if window is None:
            self._seen.add(optimizer)
        elif window.reached:
            habits.warn_of_original_optimizer()


class OtherSchedulers:
    """Sees one optimizer's learning rates move when no prepared scheduler moved them."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._rates: list[Any] | None = None

    def note(self) -> None:
        rates = (group.get("lr") for group in self._window.optimizer.param_groups)
        self._rates = [(id(r), r._version) if isinstance(r, Tensor) else r for r in rates]

    def forget(self) -> None:
        self._rates = None

    def check(self, may_tick_per_micro_batch: bool) -> None:
        """Call it as a micro-batch ends. A change after an applied update may well be right."""
        before = self._rates
        self.note()
        if before is None or before == self._rates or len(before) != len(self._rates or ()):
            return
        # Schedulers leave this key. A rate that the loop sets by hand is the loop's own affair.
        if "initial_lr" in self._window.optimizer.param_groups[0]:
            result = self._window.last_step

            def judge() -> None:
                if result.status != "applied" or may_tick_per_micro_batch:
                    habits.warn_of_unprepared_scheduler()

            self._window.after_verdict(judge)


def _fingerprint(optimizer: Optimizer) -> int:
    return fingerprint(p for group in optimizer.param_groups for p in group["params"])
