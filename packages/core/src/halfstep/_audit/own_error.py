"""Separates the error that a module adds from the error that it inherits.

During a low-precision forward, each call is repeated in fp32 on the very same inputs. In that
repeat its children return what they returned the first time, so only its own arithmetic differs.
"""

import copy
import functools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from halfstep._audit.sandbox import Generators
from halfstep._audit.summaries import Sketch, floats_in, relative_error, worst
from halfstep._divergence.trace import hookable_modules
from halfstep._runtime.keep_fp32 import HALF_DTYPES, widen
from halfstep._tree import map_leaves, map_tensors, tensors_in


@dataclass
class _ChildCall:
    module: nn.Module
    inputs: list[Sketch]
    outputs: list[Tensor] | None = None
    """None if they are not finite, as they would then spoil the repeat."""


@dataclass
class _Frame:
    name: str
    arguments: Any
    generators: Generators
    children: list[_ChildCall] = field(default_factory=list)


class OwnErrors:
    """Where a module overflows, the forward goes on with its fp32 result, to find the next one."""

    def __init__(self, device: torch.device) -> None:
        self.errors: dict[str, float | None] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        """Of the outputs: the narrowest, if they differ."""
        self._device = device
        self._stack: list[_Frame] = []
        self._replay: _Replay | None = None
        self._handles: list[RemovableHandle] = []

    @property
    def running(self) -> str | None:
        """The innermost unfinished module. After an exception, that is the one that raised."""
        return self._stack[-1].name if self._stack else None

    def add(self, model: nn.Module) -> None:
        for name, module in hookable_modules(model):
            enter = functools.partial(self._enter, name)
            self._handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            self._handles.append(module.register_forward_hook(self._leave, prepend=True))

    def loss(self, loss: Tensor) -> None:
        pass

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._replay:
            self._replay.enter(module, (args, kwargs))
            return
        if self._stack:
            self._stack[-1].children.append(_ChildCall(module, _sketches((args, kwargs))))
        self._stack.append(_Frame(name, _snapshot((args, kwargs)), Generators(self._device)))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._replay:
            return self._replay.leave(output)
        frame = self._stack.pop()
        dtypes = [tensor.dtype for tensor in floats_in(output)]
        if dtypes and self.dtypes.get(frame.name) not in HALF_DTYPES:
            self.dtypes[frame.name] = min(dtypes, key=lambda dtype: dtype.itemsize)
        sketches = _sketches(output)
        error, exact = self._repeat(module, frame, sketches)
        self.errors[frame.name] = worst([error, self.errors.get(frame.name)])
        if error == math.inf:
            # Later code may differentiate it, as a gradient penalty does.
            output = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), exact)
        if self._stack and (error == math.inf or all(sketch.finite for sketch in sketches)):
            self._stack[-1].children[-1].outputs = [t.detach().clone() for t in tensors_in(output)]
        return output

    def _repeat(
        self, module: nn.Module, frame: _Frame, outputs: list[Sketch]
    ) -> tuple[float | None, Any]:
        if frame.arguments is None:
            return None, None
        after = Generators(self._device)
        frame.generators.restore()
        replay = self._replay = _Replay(iter(frame.children))
        args, kwargs = frame.arguments
        try:
            fp32 = torch.autocast(self._device.type, enabled=False)
            with fp32, torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exact = module.forward(*args, **kwargs)
        except Exception:  # It cannot be called twice, so its own error stays unknown.
            return None, None
        finally:
            self._replay = None
            after.restore()
        return worst([*replay.errors, _error(outputs, _sketches(exact))]), exact


class _Replay:
    """Compares what a module hands to its children, and answers for them."""

    def __init__(self, children: Iterator[_ChildCall]) -> None:
        self.errors: list[float | None] = []
        self._children = children
        self._child: _ChildCall | None = None
        self._depth = 0

    def enter(self, module: nn.Module, arguments: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            child = next(self._children, None)
            self._child = child if child and child.module is module else None
            if self._child:
                self.errors.append(_error(self._child.inputs, _sketches(arguments)))

    def leave(self, output: Any) -> Any:
        self._depth -= 1
        if self._depth or not self._child or self._child.outputs is None:
            return output
        recorded, self._child.outputs = self._child.outputs, None
        if [t.shape for t in recorded] != [t.shape for t in tensors_in(output)]:
            return output
        return map_tensors(lambda _: widen(recorded.pop(0)), output)


def _sketches(tree: Any) -> list[Sketch]:
    return [Sketch(tensor, masks=True) for tensor in floats_in(tree)]


def _error(values: list[Sketch], references: list[Sketch]) -> float | None:
    return worst(relative_error([pair]) for pair in zip(values, references, strict=False))


def _snapshot(arguments: Any) -> Any:
    """An fp32 copy, as the call may change its arguments: a tensor in place, or a cache."""
    memo: dict[int, Any] = {}

    def duplicate(leaf: Any) -> Any:
        return leaf if callable(leaf) else copy.deepcopy(leaf, memo)

    try:
        with _WideCopies():
            return map_leaves(duplicate, _fresh_containers(arguments))
    except Exception:  # Some objects cannot be copied.
        return None


def _fresh_containers(tree: Any) -> Any:
    """`map_leaves` hands back empty containers as they are, and a call may fill them."""
    if type(tree) in (tuple, list):
        return type(tree)(map(_fresh_containers, tree))
    if type(tree) is dict:
        return {key: _fresh_containers(value) for key, value in tree.items()}
    return tree


class _WideCopies(TorchFunctionMode):
    """Makes `deepcopy` detach and widen tensors, wherever they hide."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0].detach()
        return tensor.float() if tensor.dtype in HALF_DTYPES else tensor.clone()
