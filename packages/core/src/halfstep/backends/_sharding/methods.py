"""Runs a sharded model's own methods, such as `generate`, which FSDP does not know of.

FSDP gathers the root's weights only in the root's forward. Here they are gathered when the method
first calls a layer, so a method that calls none communicates nothing.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from halfstep._ranks.exchange import exchange
from halfstep._tree import tensors_in
from halfstep.backends._sharding.calls import CheckedCalls
from halfstep.backends._sharding.internals import Unit
from halfstep.backends._sharding.mesh import Ranks

_DONE = -1


def run(
    method: Callable[[], Any],
    units: Sequence[Unit],
    ranks: Ranks,
    checked: CheckedCalls,
    on_first_layer: Callable[[], None],
) -> Any:
    with ExitStack() as stack:
        call = _Call(units, ranks, stack)

        def begin(*_: Any) -> None:
            if not call.has_begun:
                on_first_layer()
                if not torch.is_grad_enabled():
                    stack.enter_context(checked.paused())
                call.begin()

        for layer in units[-1].module.modules():
            if layer._parameters or layer._modules:
                _before(layer, begin, stack)
        try:
            outputs = _run_or_repeat(method, call, begin)
        except BaseException:
            call.end(None)
            raise
        call.serve_the_others()
        return call.end(outputs)


def _run_or_repeat(method: Callable[[], Any], call: "_Call", begin: Callable[[], None]) -> Any:
    """A method that computes with a weight before it calls a layer shows that only by failing."""
    try:
        return method()
    except RuntimeError as error:
        if call.has_begun or type(error) is not RuntimeError:
            raise
        begin()
        if not tensors_in(outputs := method()):  # It meant to write, and has changed only a copy.
            raise
        return outputs


class _Call:
    """Without gradients, ranks may call any units: each says which it needs, and all gather it."""

    def __init__(self, units: Sequence[Unit], ranks: Ranks, stack: ExitStack) -> None:
        *self._units, self._root = units
        self._ranks, self._stack = ranks, stack
        self.has_begun = self._serves = False
        for index, unit in enumerate(self._units):
            _before(unit.module, functools.partial(self._need, index), stack)
        hook = self._root.module.register_forward_pre_hook(
            self._before_own_forward, prepend=True, with_kwargs=True
        )
        stack.callback(hook.remove)

    def begin(self) -> None:
        self.has_begun, self._serves = True, not torch.is_grad_enabled()
        self._stack.enter_context(self._root.staying_gathered())
        self._root.begin_forward()

    def serve_the_others(self) -> None:
        while self._serves and self._gather_what_is_asked(_DONE):
            pass

    def end(self, outputs: Any) -> Any:
        if self.has_begun:
            outputs = self._root.end_forward(outputs)
            self._stack.close()
            for unit in (*self._units, self._root):
                if self._serves or unit.reshards_after_forward:
                    unit.module.reshard()
        return outputs

    def _before_own_forward(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        """Its backward frees the root's weights, so the part that led to it must gather again."""
        if torch.is_grad_enabled():
            self._root.end_forward((args, kwargs))

    def _need(self, index: int, *_: Any) -> None:
        if self._serves and not self._units[index].is_gathered:
            self._gather_what_is_asked(index)

    def _gather_what_is_asked(self, own: int) -> bool:
        asked = set(exchange(self._ranks.collectives, "a sharded model's method", own)) - {_DONE}
        for index in sorted(asked):
            unit = self._units[index]
            keep = index == own or unit.is_gathered or not unit.reshards_after_forward
            unit.module.reshard()
            unit.module.unshard()
            if not keep:
                unit.module.reshard()
        return bool(asked)


def _before(layer: nn.Module, hook: Callable[..., None], stack: ExitStack) -> None:
    """Ahead of FSDP's own hook, and of those added earlier."""
    stack.callback(layer.register_forward_pre_hook(hook, prepend=True).remove)
