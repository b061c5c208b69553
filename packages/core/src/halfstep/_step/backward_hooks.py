"""Hooks on an autograd graph or on gradients, which last for one backward."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep._bf16.rounding import Rounding, is_dense_bf16
from halfstep._protocols import optional
from halfstep._step.numbers import Truth
from halfstep._step.window import Window


def nodes_behind(
    tensors: Iterable[Tensor], stop: Callable[[Any], bool] = lambda node: False
) -> Iterator[Any]:
    """The autograd nodes that led to the tensors, as far as those at which to `stop`."""
    return _nodes_from([tensor.grad_fn for tensor in tensors], stop)


def _nodes_from(waiting: list[Any], stop: Callable[[Any], bool]) -> Iterator[Any]:
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if not stop(node):
                waiting += [earlier for earlier, _ in node.next_functions]


def starts_another_backward(loss: Tensor) -> bool:
    """Reentrant checkpointing does, and can then finish one parameter's gradient twice."""
    return any(map(_is_checkpoint, nodes_behind([loss])))


def _is_checkpoint(node: Any) -> bool:
    return "Checkpoint" in type(node).__name__


@contextmanager
def dropping_gradients(counts: Truth, slots: Iterable[Any]) -> Iterator[None]:
    """Drop a backward's gradients unless it `counts`: a factor of 0 does not cancel a NaN."""
    hook: Any = functools.partial(_select, counts)
    with ExitStack() as stack:
        for slot in slots:
            if getattr(slot, "requires_grad", True):
                stack.callback(slot.register_hook(hook).remove)
        yield


@contextmanager
def without_gradients_from(nodes: Iterable[Any]) -> Iterator[None]:
    """Surrounds a backward, in which these nodes get zeros."""

    def hook(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(_select(False, gradient) for gradient in gradients)

    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.register_prehook(hook).remove)
        yield


class PlainBackwards:
    """Gives a plain `loss.backward()` what the backend puts around those that the engine runs.

    Autograd resets a thread's state after each node, so each node enters that context itself.
    """

    def __init__(self, during_backward: Callable[[], Any]) -> None:
        self._during_backward = during_backward
        self.by_the_engine = False

    def cover(self, node: Any) -> None:
        if node is None or self in node.metadata:
            return
        node.metadata[self] = entered = []
        earlier = node.next_functions  # A hook that held its own node would keep the graph alive.

        def enter(_: object) -> None:
            if not self.by_the_engine:
                for each, _ in earlier:
                    if each is not None and each.next_functions:
                        self.cover(each)
                entered.append(self._during_backward())
                entered[-1].__enter__()

        def leave(*_: object) -> None:
            if entered:
                entered.pop().__exit__(None, None, None)

        node.register_prehook(enter)
        node.register_hook(leave)


@contextmanager
def dropping_afterwards(counts: Tensor, slots: Iterable[Any], rounding: Rounding) -> Iterator[None]:
    """The same in one call of the kernels, for slots that hold no earlier gradient."""
    yield
    dense = []
    for slot in slots:
        if (gradient := slot.grad) is not None and is_dense_bf16(gradient):
            dense.append(gradient)
        else:
            slot.grad = _select(counts, gradient)
    rounding.clear_if(~counts, dense)


@contextmanager
def dropping_own_gradients(counts: Truth, loss: Tensor, gathers: Sequence[Any]) -> Iterator[None]:
    """Like `dropping_gradients`, but let through what other ranks' losses send to the gathers."""
    shared = set(_nodes_from(list(gathers), lambda node: False))

    def is_exit(node: Any) -> bool:
        return node in shared or not node.next_functions or _is_checkpoint(node)

    def hook(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(_select(counts, gradient) for gradient in gradients)

    with ExitStack() as stack:
        for node in set(nodes_behind([loss], stop=shared.__contains__)) - shared:
            if any(earlier is not None and is_exit(earlier) for earlier, _ in node.next_functions):
                stack.callback(node.register_hook(hook).remove)
        yield


@contextmanager
def copying_new_gradients(windows: Sequence[Window]) -> Iterator[None]:
    """Autograd keeps a parameter's first gradient where it was made, and adds later ones to it."""
    empty: list[Any] = [*{s: None for w in windows for s in w.slots() if s.grad is None}]
    yield
    if filled := [slot for slot in empty if type(slot.grad) is Tensor]:
        copies = torch._foreach_mul([slot.grad for slot in filled], 1.0)
        for slot, copy in zip(filled, copies, strict=True):
            slot.grad = copy


def without_gradients(window: Window) -> list[Tensor]:
    placeholders = window.placeholders()
    return [
        p
        for p in window.parameters()
        if (p.grad is None or p in placeholders)
        and (p not in window.hidden or window.hidden[p].grad is None)
    ]


def leave_without_gradients(window: Window, parameters: list[Tensor]) -> None:
    """Take back the zeros of a dropped backward, with which momentum and decay would go on."""
    for parameter in parameters:
        window.hidden.get(parameter, parameter).grad = None
    for reducer in window.reducers:
        optional(reducer, "placeholders")().update(reducer.hidden_slots().keys() & parameters)


def _select(counts: Truth, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if not isinstance(counts, Tensor):
        return gradient if counts else torch.zeros_like(gradient)
    counts = counts.to(gradient.device)
    if gradient.is_sparse:
        gradient = gradient.clone()
        gradient._values().masked_fill_(~counts, 0.0)
        return gradient
    return torch.where(counts, gradient, 0.0)
