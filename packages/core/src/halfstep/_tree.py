"""Walks the containers that batches and model outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

Whole = Callable[[str, Any], bool]
"""Given the path of a list or tuple, and that itself, whether it counts as one leaf."""


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to all that is not a mapping, list, tuple or dataclass.

    Containers keep their types. One in which nothing changed is returned as it is.
    """
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, *indices = map_leaves(function, [tree.data, *tree[2:]])
        return type(tree)(data, tree.batch_sizes, *indices)
    if (children := _children(tree)) is None:
        return function(tree)
    changed = {}
    for key, old in children:  # Dynamo cannot trace this as a comprehension.
        if (new := map_leaves(function, old)) is not old:
            changed[key] = new
    return _copy_with(tree, changed) if changed else tree


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return found


def map_named(function: Callable[[str, Any], Any], tree: Any, whole: Whole, path: str = "x") -> Any:
    """Like `map_leaves`, but `function` gets each leaf's path too, and all containers are new."""
    children = _children(tree)
    if children is None or (isinstance(tree, (list, tuple)) and whole(path, tree)):
        return function(path, tree)
    step = "[{!r}]" if isinstance(tree, (Mapping, list, tuple)) else ".{}"
    new = {key: map_named(function, old, whole, path + step.format(key)) for key, old in children}
    return _copy_with(tree, new)


def with_new_containers(tree: Any) -> Any:
    """The same leaves, in containers that nothing else has."""
    return map_named(lambda _, leaf: leaf, tree, lambda *_: False)


def renewed(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` inside plain lists, tuples and dicts. The user's own classes stay as is."""
    if type(tree) in (list, tuple):
        return type(tree)(renewed(function, each) for each in tree)
    if type(tree) is dict:
        return {key: renewed(function, each) for key, each in tree.items()}
    return function(tree)


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """By key, index or field name. None for a leaf."""
    if isinstance(tree, Mapping):
        return tree.items()
    if isinstance(tree, (list, tuple)):
        return enumerate(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
    return None


def _copy_with(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, Mapping):
        result: Any = copy.copy(tree) if isinstance(tree, MutableMapping) else dict(tree)
        for key, child in children.items():
            result[key] = child
        return result
    if isinstance(tree, (list, tuple)):
        items = [children.get(index, item) for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    result = copy.copy(tree)
    for name, child in children.items():
        object.__setattr__(result, name, child)
    return result
