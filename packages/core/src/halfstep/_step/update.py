"""Runs an optimizer by the quickest route that is right, where it can so that the device skips."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._bf16 import one_pass
from halfstep._bf16.kernels import Bf16Kernels
from halfstep._bf16.rounding import Rounding, is_dense_bf16
from halfstep._gradients import Gradients, Number
from halfstep._protocols import Backend, optional
from halfstep._step import fusing, step_hooks
from halfstep._step.fusing import Group
from halfstep._step.numbers import Numbers, is_known
from halfstep._step.window import Window


class Route(NamedTuple):
    """How one update is to run."""

    window: Window
    takes_factor: bool = False
    """Whether the kernels apply scale, weight and clip as they go, and can skip."""
    groups: list[Group] | None = None
    """What torch's step is to see in place of the optimizer's own groups."""
    in_one_pass: list[list[Tensor]] | None = None
    """For each group, the bf16 parameters that halfstep updates itself."""
    op_by_op: bool = False
    """Whether the optimizer's own operations must be rounded stochastically."""


class Updater:
    def __init__(self, backend: Backend, numbers: Numbers, bf16_weights: bool) -> None:
        self._backend, self._numbers = backend, numbers
        self._fuses = optional(backend, "fused_optimizers") and not backend.lazy
        self._bf16_weights = bf16_weights
        self._keywords: Mapping[str, Any] = {}
        self.at_work = False
        """Whether an optimizer that steps now does so at halfstep's call."""

    @functools.cached_property
    def kernels(self) -> Bf16Kernels:
        """Asked for in a step, where all ranks are: the backend may have them agree."""
        return optional(self._backend, "bf16_kernels")() or Bf16Kernels(lazy=self._backend.lazy)

    @contextmanager
    def passing(self, keywords: Mapping[str, Any]) -> Iterator[None]:
        """In this block, the optimizer's own `step` runs, and gets these keywords."""
        self._keywords = keywords
        try:
            yield
        finally:
            self._keywords = {}

    def route(self, window: Window) -> Route:
        optimizer, in_one_pass = window.optimizer, None
        groups = own = optimizer.param_groups
        if any(group.get("fused") for group in groups):
            fusing.follow_layouts(optimizer)
        if self._keywords:
            return Route(window, op_by_op=self._rounds(window))
        # A hook or a wrapper may read the gradients, or change them after the route is chosen.
        stock = step_hooks.has_torchs_step(optimizer) and not step_hooks.has_pre_hooks(optimizer)
        if self._rounds(window):
            if not (stock and one_pass.serves(optimizer) and step_hooks.unwrapped(optimizer)):
                return Route(window, op_by_op=True)
            trained = [[p for p in g["params"] if p.grad is not None] for g in groups]
            in_one_pass = [[p for p in each if p.dtype is torch.bfloat16] for each in trained]
            if not all(is_dense_bf16(p.grad) for each in in_one_pass for p in each):
                return Route(window, op_by_op=True)
            rest = ([p for p in each if p.dtype is not torch.bfloat16] for each in trained)
            groups = [{**g, "params": each} for g, each in zip(groups, rest, strict=True)]
        fused = stock and self._are_fused(optimizer, groups)
        if stock and not fused and self._fuses and step_hooks.unwrapped(optimizer):
            chosen = fusing.with_fused_kernels(optimizer, groups, self._backend.device)
            groups, fused = chosen or groups, chosen is not None
        if fused and window.hidden and step_hooks.unwrapped(optimizer):
            groups = fusing.by_mesh(groups)
        return Route(window, fused, None if groups is own else groups, in_one_pass)

    def step(self, route: Route, gradients: Gradients, factor: Number, *args: Any) -> None:
        """Update with the gradients times `factor`."""
        if (is_known(factor) and factor in (0.0, 1.0)) or not route.takes_factor:
            gradients.multiply(self._numbers.operand(factor))
            self._run(route, args, 1.0)
        else:
            self._run(route, args, factor)

    def step_with(self, window: Window, closure: Callable[[], Any]) -> Any:
        """For an optimizer that evaluates the loss itself."""
        self.at_work = True
        try:
            if self._rounds(window):
                return self._op_by_op(window, closure)
            return window.optimizer.step(closure, **self._keywords)
        finally:
            self.at_work = False

    def can_skip_on_device(self, route: Route) -> bool:
        """A hook, or a step that is not torch's own, would notice an update that is then void."""
        optimizer = route.window.optimizer
        if not self._numbers.asynchronous or step_hooks.has_hooks(optimizer):
            return False
        return step_hooks.has_torchs_step(optimizer) if self._backend.lazy else route.takes_factor

    def step_if(
        self, applies: Tensor, route: Route, gradients: Gradients, factor: Number
    ) -> Callable[[], None]:
        """Update without knowing `applies`. If it turns out false, call the result."""
        optimizer = route.window.optimizer
        states = [state for state in optimizer.state.values() if state]
        lazy = self._backend.lazy
        on_host = self._step_and_select(applies, route, gradients, factor) if lazy else []
        counts = [] if lazy else self._run(route, (), factor, applies)

        def undo() -> None:
            # State that this step created holds nothing, or for fused SGD whatever memory did.
            older = set(map(id, states))
            for parameter in [p for p, state in optimizer.state.items() if id(state) not in older]:
                del optimizer.state[parameter]
            for tensor, before in on_host:
                tensor.copy_(before)
            for count in counts:
                count.sub_(1)

        return undo

    def _run(
        self, route: Route, args: tuple[Any, ...], factor: Number, applies: Tensor | None = None
    ) -> list[Tensor]:
        """Returns the counts of steps that it raised on the host, where no skip reaches them."""
        optimizer = route.window.optimizer
        counts: list[Tensor] = []
        # By these attributes GradScaler, too, talks to fused optimizers.
        attributes = {} if applies is None else {"found_inf": (~applies).float()}
        if not (is_known(factor) and factor == 1.0):
            attributes["grad_scale"] = self._numbers.tensor(1.0 / factor)
        vars(optimizer).update(attributes)
        self.at_work = True
        try:
            if route.op_by_op:
                self._op_by_op(route.window, *args)
            elif self._keywords or route.groups is None:
                optimizer.step(*args, **self._keywords)
            else:
                step = functools.partial(self._in_parts, route, factor, applies, counts)
                step_hooks.run_as_step(step, optimizer, *args)
        finally:
            self.at_work = False
            for name in attributes:
                delattr(optimizer, name)
        return counts

    def _in_parts(
        self,
        route: Route,
        factor: Number,
        applies: Tensor | None,
        counts: list[Tensor],
        optimizer: Any,
        *args: Any,
    ) -> None:
        """Stands in for `step`: our pass over the bf16 parameters, and torch's over the rest."""
        for at, parameters in enumerate(route.in_one_pass or ()):
            group = {**optimizer.param_groups[at], "params": parameters}
            rounding = self._rounding(route.window, at)
            counts += one_pass.step(optimizer, group, rounding, factor, applies)
        if groups := [group for group in route.groups or () if group["params"]]:
            with fusing.standing_in(optimizer, groups):
                type(optimizer).step.__wrapped__(optimizer, *args)

    def _rounds(self, window: Window) -> bool:
        return self._bf16_weights and any(p.dtype is torch.bfloat16 for p in window.parameters())

    def _op_by_op(self, window: Window, *closure: Callable[[], Any]) -> Any:
        from halfstep._bf16 import any_optimizer

        return any_optimizer.step(
            window.optimizer, self._rounding(window, 0), *closure, **self._keywords
        )

    def _rounding(self, window: Window, group: int) -> Rounding:
        return Rounding(self.kernels, "update", window.updates, group)

    def _step_and_select(
        self, applies: Tensor, route: Route, gradients: Gradients, factor: Number
    ) -> list[tuple[Tensor, Tensor]]:
        """A graph chooses between old and new values for free. Returns the host's old ones."""
        optimizer = route.window.optimizer
        trained = [p for p in route.window.parameters() if p.grad is not None]
        state = [value for p in trained for value in optimizer.state.get(p, {}).values()]
        pairs = [(t, t.detach().clone()) for t in (*trained, *state) if isinstance(t, Tensor)]
        self.step(route, gradients, factor)
        with torch.no_grad():
            for tensor, before in pairs:
                if tensor.device == applies.device:
                    tensor.copy_(torch.where(applies, tensor, before))
        return [pair for pair in pairs if pair[0].device != applies.device]

    def _are_fused(self, optimizer: Optimizer, groups: list[Group]) -> bool:
        """Whether torch's step takes a divisor for every parameter that it has."""
        able = not self._backend.lazy and getattr(optimizer, "_step_supports_amp_scaling", False)
        on_cpu = self._numbers.device_type == "cpu"
        for group in groups:
            held = group["params"]
            if held and not (able and group.get("fused") and held[0].is_cpu == on_cpu):
                return False
        return True
