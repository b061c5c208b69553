"""All that a recording takes for granted, as values that can be compared and hashed."""

import dataclasses
import enum
import pickle
import random
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from halfstep._errors import HalfstepError
from halfstep._tree import map_named

CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, numpy.generic)
_QUICK = frozenset(CONSTANTS)
_TABLES = frozenset({dict, OrderedDict, set})  # a layer has a dozen, nearly all empty
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)


def cannot_record(module: nn.Module, reason: str) -> HalfstepError:
    return HalfstepError(
        f"graphs=True cannot record {type(module).__name__}: {reason}. Change that, or leave "
        "graphs out. compile='blocks' saves launches too."
    )


def of_inputs(inputs: Any, module: nn.Module) -> Hashable:
    """Tensors count by their shapes, since a replay copies them in. All else counts by value."""
    found: list[Any] = []

    def note(path: str, leaf: Any) -> None:
        if isinstance(leaf, Tensor) and not leaf.is_cpu and leaf.layout is torch.strided:
            found.append((path, leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad))
        elif isinstance(leaf, CONSTANTS):
            found.append((path, type(leaf), leaf))
        else:
            kind = "tensor that is sparse or on the CPU" if isinstance(leaf, Tensor) else None
            reason = f"{path} is a {kind or type(leaf).__name__}, which a replay would not read"
            raise cannot_record(module, reason)

    for path, part in zip(("args", "kwargs"), inputs, strict=True):
        map_named(note, part, lambda *_: False, path)
    return tuple(found)


def of_model(module: nn.Module) -> tuple[Hashable, list[Tensor]]:
    """Every attribute of every layer, and the parameters that train."""
    reader = _Reader()
    state = tuple([reader.read(vars(layer)) for layer in module.modules()])
    return state, [t for t in reader.tensors.values() if t.requires_grad and t.is_leaf]


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, and those that are plain attributes."""
    reader = _Reader()
    for layer in module.modules():
        reader.read(vars(layer))
    return list(reader.tensors.values())


def what_differs(module: nn.Module, before: Any, after: Any) -> str:
    """The name of an attribute in which two results of `of_model` differ."""
    for (name, _), old, new in zip(
        module.named_modules(prefix="model"), before, after, strict=False
    ):
        for attribute, _ in sorted({*old} ^ {*new}, key=lambda item: item[0]):
            if attribute in ("_parameters", "_buffers", "_modules"):
                held = ({*(dict(each)[attribute] or ())} for each in (old, new))
                attribute = min(key for key, _ in set.symmetric_difference(*held))
            return f"{name}.{attribute}"
    return "the model"


class _Reader:
    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._configs: dict[int, Hashable] = {}

    def read(self, value: Any) -> Any:
        """It runs before every forward, so the commonest cases come first."""
        if isinstance(value, dict):
            return tuple(
                [
                    (key, v if type(v) in _QUICK else self.read(v))
                    for key, v in value.items()
                    if type(v) not in _TABLES or v
                ]
            )
        if isinstance(value, nn.Module):
            return type(value), id(value)
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            if value.is_cpu or type(value) not in (Tensor, nn.Parameter) or value.is_sparse:
                return id(value), value._version * value.is_cpu, value.requires_grad
            return value.data_ptr(), value.shape, value.stride(), value.dtype, value.requires_grad
        if isinstance(value, (list, tuple, set)):
            return tuple([v if type(v) in _QUICK else self.read(v) for v in value])
        if isinstance(value, _GENERATORS):
            return pickle.dumps(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # such as a config
            if id(value) not in self._configs:
                self._configs[id(value)] = None  # in case it refers to itself
                self._configs[id(value)] = self.read(getattr(value, "__dict__", None))
            return self._configs[id(value)]
        is_key = isinstance(value, Hashable) and not isinstance(value, weakref.ref)
        return value if is_key else id(value)
