"""Stops optimizers and schedulers that take part in the loop without having been prepared."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep._loop import mistakes
from halfstep._step import step_hooks
from halfstep._step.backward_hooks import nodes_behind
from halfstep._step.engine import Engine
from halfstep._step.window import Window


class OtherOptimizers:
    """Refuses the step of any optimizer on gradients that only a prepared one can use."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._backwards = engine, 0
        self._ours: Any = WeakTensorKeyDictionary()
        self._in_models: list[Tensor] = []
        self._some_are_narrow = False

    def track(self, parameters: list[Tensor], narrow: bool, reduced: bool) -> None:
        """The prepared models'. Some may train in 16 bits, or need to be reduced over the ranks."""
        self._in_models, self._some_are_narrow, self._backwards = parameters, narrow, 0
        staying = [p for p in parameters if reduced or p in self._ours]
        self._ours.clear()
        if staying:
            self._claim(staying)

    def after_backward(self, loss: Tensor) -> None:
        """It looks at the 1st, 2nd, 4th, 8th... for the parameters that get gradients."""
        if self._some_are_narrow or not self._any_step_is_right():
            self._backwards += 1
            if self._backwards.bit_count() == 1:
                self._claim([n.variable for n in nodes_behind([loss]) if hasattr(n, "variable")])
                self._claim([p for window in self._engine.windows for p in window.parameters()])
                self._claim([p for p in self._in_models if p.grad is not None])

    def before_step(self, optimizer: Optimizer) -> None:
        if self._engine.updater.at_work:
            return
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        ours = [p for p in parameters if p.grad is not None and p in self._ours]
        loses_bits = self._some_are_narrow and any(p.element_size() == 2 for p in ours)
        if ours and (loses_bits or not self._any_step_is_right()):
            name = type(optimizer).__name__
            raise mistakes.unprepared_optimizer(f"This {name} is not what rt.prepare returned")

    def _any_step_is_right(self) -> bool:
        return self._engine.plain and self._engine.settings.max_grad_norm is None

    def _claim(self, parameters: list[Tensor]) -> None:
        self._ours.update(dict.fromkeys(parameters))
        step_hooks.watch_all_steps(self)


class OtherSchedulers:
    """Sees the learning rates of an optimizer move that has no prepared scheduler."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._rates: list[Any] | None = None

    def forget(self) -> None:
        self._rates = None

    def check(self, may_tick_per_micro_batch: bool) -> None:
        """Call it as a micro-batch ends. A change after an applied update may well be right."""
        groups, before = self._window.optimizer.param_groups, self._rates
        # Schedulers leave this key. A rate that the loop sets by hand is the loop's own affair.
        if "initial_lr" not in groups[0]:
            return
        rates = (group.get("lr") for group in groups)
        self._rates = now = [(id(r), r._version) if isinstance(r, Tensor) else r for r in rates]
        moved = before is not None and before != now[: len(before)]
        if moved and (may_tick_per_micro_batch or self._window.last_step.status != "applied"):
            raise mistakes.unprepared_scheduler()
