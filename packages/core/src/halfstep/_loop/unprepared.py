"""Notices optimizers and schedulers that take part in the loop without having been prepared."""

from typing import Any

from torch import Tensor, nn

from halfstep._loop import habits
from halfstep._shards import is_sharded, local_part
from halfstep._step.backward import nodes_behind
from halfstep._step.engine import Engine
from halfstep._step.window import Window


class OtherOptimizers:
    """Sees parameters move that get gradients from `rt.backward` and have no prepared optimizer.

    It looks at the 1st, 2nd, 4th, 8th... backward, and reads only if there are such parameters.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.in_models: list[Tensor] = []
        """The prepared models' parameters. Autograd's graph shows any others."""
        self.some_are_narrow = False
        """Whether some of those are in 16 bits, in which another optimizer would lose updates."""
        self.start_over()

    def start_over(self) -> None:
        self._backwards = 0
        self._sums: dict[Tensor, float] = {}

    def after_backward(self, loss: Tensor) -> None:
        engine = self._engine
        self._backwards += 1
        if self._backwards.bit_count() > 1:
            return
        if not engine.windows:
            habits.warn_of_unprepared_optimizer("No optimizer has been prepared")
            return
        owned = {parameter for window in engine.windows for parameter in window.parameters()}
        leaves = (getattr(node, "variable", None) for node in nodes_behind([loss]))
        loose = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and _has_values(leaf)]
        others = {p: None for p in (*self.in_models, *loose) if p.grad is not None}
        others = {p: None for p in (*others, *self._sums) if p not in owned}
        # Values, since a fused optimizer leaves no other sign.
        local = map(local_part, others)
        sums = engine.numbers.read([engine.numbers.tensor(p.detach().sum().float()) for p in local])
        before, self._sums = self._sums, dict(zip(others, sums, strict=True))
        if moved := [p for p, was in before.items() if self._sums.get(p, was) != was]:
            shape = tuple(moved[0].shape)
            habits.warn_of_unprepared_optimizer(
                f"A parameter of shape {shape} gets gradients and changes, though no prepared "
                "optimizer has it"
            )


class OtherSchedulers:
    """Sees one optimizer's learning rates move when no prepared scheduler moved them."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._rates: list[Any] | None = None

    def allow(self) -> None:
        """A prepared scheduler has ticked."""
        if self._rates is not None:
            self._note()

    def _note(self) -> None:
        rates = (group.get("lr") for group in self._window.optimizer.param_groups)
        self._rates = [(id(r), r._version) if isinstance(r, Tensor) else r for r in rates]

    def forget(self) -> None:
        self._rates = None

    def check(self, may_tick_per_micro_batch: bool) -> None:
        """Call it as a micro-batch ends. A change after an applied update may well be right."""
        before = self._rates
        self._note()
        if before is None or before == self._rates or len(before) != len(self._rates or ()):
            return
        # Schedulers leave this key. A rate that the loop sets by hand is the loop's own affair.
        if "initial_lr" in self._window.optimizer.param_groups[0]:
            result = self._window.last_step

            def judge() -> None:
                if result.status != "applied" or may_tick_per_micro_batch:
                    habits.warn_of_unprepared_scheduler()

            self._window.after_verdict(judge)


def _has_values(parameter: Tensor) -> bool:
    """Sharding frees the copy of a parameter that it gathered for the backward."""
    if parameter.grad is None or is_sharded(parameter):
        return False
    return type(parameter) is not nn.Parameter or parameter.untyped_storage().nbytes() > 0
