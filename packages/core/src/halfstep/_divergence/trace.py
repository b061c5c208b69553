"""Logs what passes through modules and autograd nodes, without reading a value off the device."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from halfstep._shards import local_part
from halfstep._tree import tensors_in


class Reading:
    """Three numbers about one tensor. They stay on its device until `fetch`."""

    broken: bool
    """Whether it holds NaN or +inf."""
    minus_inf: bool
    """Whether it holds -inf, which may be a mask."""
    largest: float
    """The largest finite magnitude."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        values = local_part(tensor).detach()
        if values.is_sparse:
            values = values._values()
        if values.numel() == 0 or values.is_nested or values.layout != torch.strided:
            values = torch.zeros(1, device=values.device)
        elif values.element_size() == 1:
            values = values.float()
        largest = values.nan_to_num(0.0, 0.0, 0.0).abs().max().float()
        broken = ~(values < torch.inf).all()
        self.numbers = torch.stack([broken.float(), (values == -torch.inf).any().float(), largest])

    @property
    def finite(self) -> bool:
        return not (self.broken or self.minus_inf)


def fetch(readings: Iterable[Reading]) -> None:
    """Bring the numbers to the host, with one transfer per device."""
    by_device: dict[torch.device, list[Reading]] = {}
    for reading in readings:
        by_device.setdefault(reading.numbers.device, []).append(reading)
    for group in by_device.values():
        rows = torch.stack([reading.numbers for reading in group]).tolist()
        for reading, (broken, minus_inf, largest) in zip(group, rows, strict=True):
            reading.broken, reading.minus_inf = bool(broken), bool(minus_inf)
            reading.largest = largest


def read(tree: Any) -> list[Reading]:
    return [Reading(tensor) for tensor in tensors_in(tree) if tensor.is_floating_point()]


@dataclass(eq=False)
class Call:
    """One call of a module."""

    name: str
    module: nn.Module
    parent: "Call | None"
    inputs: list[Reading]
    outputs: list[Reading] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    """One autograd node. `call` made it, or is None for code outside the models."""

    name: str
    call: Call | None


@dataclass
class Operation:
    """One run of a node."""

    node: Node
    incoming: list[Reading]
    outgoing: list[tuple[Reading, Node | None]]
    """Each gradient with the node that takes it, or None where it goes to a leaf."""


@dataclass
class TracedLoss:
    """The forward calls that led to one loss, and its backward."""

    events: list[tuple[Call, bool]]
    """Each call twice: as it starts (False) and as it ends (True)."""
    loss: list[Reading]
    operations: list[Operation] = field(default_factory=list)

    def readings(self) -> Iterable[Reading]:
        for call, ended in self.events:
            yield from call.outputs if ended else call.inputs
        yield from self.loss
        for operation in self.operations:
            yield from operation.incoming
            yield from (reading for reading, _ in operation.outgoing)


class Trace:
    """Hooks every module of the models until `close`."""

    def __init__(self) -> None:
        self._events: list[tuple[Call, bool]] = []
        self._latest = self._events
        self._passes: list[TracedLoss] = []
        self._stack: list[Call] = []
        self._handles: list[RemovableHandle] = []
        self._key = object()

    def add(self, model: nn.Module) -> None:
        for name, module in hookable_modules(model):
            enter, leave = _Hook(functools.partial(self._enter, name)), _Hook(self._leave)
            enter.handle = module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
            leave.handle = module.register_forward_hook(leave, always_call=True)
            self._handles += [enter.handle, leave.handle]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def loss(self, loss: Tensor) -> None:
        # One forward may feed several losses.
        self._latest, self._events = self._events or self._latest, []
        self._passes.append(TracedLoss(self._latest, read(loss)))
        self._stack.clear()
        self._claim_nodes(loss, None)

    def take(self) -> list[TracedLoss]:
        """The passes since the last call, with their readings on the host."""
        passes, self._passes = self._passes, []
        fetch(itertools.chain.from_iterable(one.readings() for one in passes))
        return passes

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        parent = self._stack[-1] if self._stack else None
        self._claim_nodes((args, kwargs), parent)
        call = Call(name, module, parent, [] if recomputing() else read((args, kwargs)))
        self._stack.append(call)
        if not recomputing():
            self._events.append((call, False))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._stack or self._stack[-1].module is not module:
            return
        call = self._stack.pop()
        self._claim_nodes(output, call)
        if not recomputing():
            call.outputs = read(output)
            self._events.append((call, True))

    def _claim_nodes(self, tree: Any, call: Call | None) -> None:
        """Hook the autograd nodes behind these tensors that no earlier call has claimed."""
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(tree)]
        claimed = []
        while waiting:
            node = waiting.pop()
            if node is None or hasattr(node, "variable") or self._key in node.metadata:
                continue
            node.metadata[self._key] = Node(node.name(), call)
            claimed.append(node)
            waiting += [following for following, _ in node.next_functions]
        for node in claimed:
            takers = [
                (index, following.metadata.get(self._key))
                for index, (following, _) in enumerate(node.next_functions)
                if following is not None
            ]
            node.register_hook(functools.partial(self._ran, node.metadata[self._key], takers))

    def _ran(self, node: Node, takers: Any, outgoing: Any, incoming: Any) -> None:
        if self._passes:
            sent = [(one, taker) for index, taker in takers for one in read(outgoing[index])]
            self._passes[-1].operations.append(Operation(node, read(incoming), sent))


def hookable_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules()
    return [(name, m) for name, m in modules if not isinstance(m, torch.jit.ScriptModule)]


def recomputing() -> bool:
    """Whether this forward is activation checkpointing's second one, inside backward."""
    return torch._C._current_graph_task_id() != -1


class _Hook:
    """A hook that does not follow its module into a copy."""

    handle: RemovableHandle

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self.function is not None:
            self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        if self.function is not None:
            # The copied handle points into the copy. It is used when `memo` dies with the copying.
            token = _Hook()
            memo[id(token)] = token
            weakref.finalize(token, copy.deepcopy(self.handle, memo).remove)
        return _Hook()
