"""Calls `loss.backward`: arms the reducers, drops what weighs 0, and adds bf16 rightly."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor

from halfstep._bf16.rounding import Rounding, is_dense_bf16
from halfstep._gradients import Number
from halfstep._protocols import Backend, Reducer, optional
from halfstep._step import backward_hooks as hooks
from halfstep._step.gathers import Gathers
from halfstep._step.numbers import Numbers, Truth, is_known
from halfstep._step.settings import Settings
from halfstep._step.update import Updater
from halfstep._step.window import Window


class Backward:
    def __init__(
        self,
        backend: Backend,
        windows: list[Window],
        numbers: Numbers,
        gathers: Gathers,
        updater: Updater,
    ) -> None:
        self._backend, self._windows, self._numbers = backend, windows, numbers
        self._gathers, self._updater = gathers, updater
        self._overwrites_gradients = optional(backend, "overwrites_gradients")
        self._during_backward = optional(backend, "during_backward")
        self.plain = hooks.PlainBackwards(self._during_backward)
        self._unclaimed: list[weakref.ref[Tensor]] = []
        self._reducers: list[Reducer] = []
        self._one_model, self.always_reducing = True, False
        self.count = 0
        """How many it has run, which keys the noise with which bf16 gradients add up."""

    def connect(self, reducers: list[Reducer], one_model: bool) -> None:
        self._reducers, self._one_model = reducers, one_model
        self.always_reducing = any(optional(each, "always_reduces") for each in reducers)

    def expect(self, parameters: list[Tensor]) -> None:
        """Their gradients are to add up rightly, though their optimizer may not be known yet."""
        self._unclaimed = list(map(weakref.ref, parameters))

    def count_from(self, count: int) -> None:
        self.count = count

    def run(
        self,
        settings: Settings,
        loss: Tensor,
        weight: Number,
        last: bool,
        gathers: Sequence[Any],
        options: Mapping[str, Any],
    ) -> list[Window]:
        """Returns the windows that it reached."""
        copying = hooks.copying_new_gradients if self._overwrites_gradients() else nullcontext
        self.plain.by_the_engine = True
        try:
            with self._during_backward(), copying(self._windows):
                reached = self._run(settings, loss, weight, last, gathers, options)
        finally:
            self.plain.by_the_engine = False
        self.count += 1
        self._gathers.expect_a_loss(
            bool(options.get("retain_graph") or options.get("create_graph"))
        )
        return reached

    def _run(
        self,
        settings: Settings,
        loss: Tensor,
        weight: Number,
        last: bool,
        gathers: Sequence[Any],
        options: Mapping[str, Any],
    ) -> list[Window]:
        windows, several = self._windows, len(self._windows) > 1
        # If this weight alone decides on the update, a skip drops the gradients for free.
        decides = not (settings.weighted or several)
        if decides and (weight != 0 if is_known(weight) else self._numbers.readable):
            counts: Truth = True
        else:
            counts = self._numbers.operand(weight) > 0
        if counts is True and not (several or self._reducers or settings.bf16_weights):
            loss.backward(**options)
            return windows
        before = [window.fingerprint_of_used() for window in windows] if several else []
        adds_nothing = counts is False and not gathers
        unused = {w: hooks.without_gradients(w) for w in windows} if adds_nothing else {}
        # A reduction could start before a gather's backward on one rank, and after it on another.
        alone = last and self._one_model and not (gathers or hooks.starts_another_backward(loss))
        with ExitStack() as stack:
            for reducer in self._reducers:
                stack.enter_context(reducer.during_backward(last, alone))
            if self._gathers.in_use:
                stack.enter_context(self._gathers.during_backward())
            if counts is not True and gathers:
                stack.enter_context(hooks.dropping_own_gradients(counts, loss, gathers))
            with self._collecting(
                settings.bf16_weights, True if gathers else counts, overlaps=alone
            ):
                loss.backward(**options)
            if several:
                pairs = zip(windows, before, strict=True)
                windows = [window for window, was in pairs if window.fingerprint_of_used() != was]
            for window, parameters in unused.items():
                hooks.leave_without_gradients(window, parameters)
        return windows

    def rounding(self, purpose: str) -> Rounding:
        """Its noise differs from backward to backward, and from stream to stream."""
        return Rounding(self._updater.kernels, purpose, self._gathers.ranks.rank, self.count)

    def _collecting(self, rounds: bool, counts: Truth, overlaps: bool) -> ExitStack:
        """Surrounds a backward: drops its gradients unless it `counts`, and adds those in bf16.

        If a reduction `overlaps` the backward, it needs each gradient as soon as that is made.
        """
        stack, windows = ExitStack(), self._windows
        shards = {p: None for window in windows for p in window.hidden}
        # Where launches cost nothing, or whole gradients are dear, memory counts for more.
        launches_count = self._numbers.asynchronous and not self._backend.lazy
        at_once = rounds and launches_count and not (overlaps or shards)
        adding: dict[Tensor, Any] = {p: p for ref in self._unclaimed if (p := ref()) is not None}
        adding |= {p: w.hidden.get(p, p) for w in windows for p in w.parameters()} if rounds else {}
        late = {p: None for p in adding if at_once and is_dense_bf16(p)}
        if counts is not True:
            slots = {s: None for window in windows for s in window.slots() if s not in late}
            stack.enter_context(hooks.dropping_gradients(counts, slots))
        if at_once:
            stack.enter_context((rounding := self.rounding("backward")).adding_after(late))
            if counts is not True:
                counts = self._numbers.tensor(counts) > 0
                stack.enter_context(hooks.dropping_afterwards(counts, late, rounding))
        elif rounds:
            stack.enter_context(self.rounding("backward").adding_during(adding.values()))
            # Replicas of a shard must round alike, so this noise is the same on all ranks.
            shared = Rounding(self._updater.kernels, "shards", self.count)
            stack.enter_context(shared.adding_after(shards if self.always_reducing else ()))
        return stack
