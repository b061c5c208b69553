"""Walks the containers that batches and model outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to all that is not a mapping, list, tuple or dataclass.

    Containers keep their types. One in which nothing changed is returned as it is.
    """
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        changed = _changed(function, tree)
        if not changed:
            return tree
        result: Any = copy.copy(tree) if isinstance(tree, MutableMapping) else dict(tree)
        for key, value in changed.items():
            result[key] = value
        return result
    if isinstance(tree, torch.nn.utils.rnn.PackedSequence):
        # Its batch sizes must stay on the CPU.
        data, *indices = map_leaves(function, [tree.data, *tree[2:]])
        return type(tree)(data, tree.batch_sizes, *indices)
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, item) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
        changed = _changed(function, fields)
        result = copy.copy(tree) if changed else tree
        for name, value in changed.items():
            object.__setattr__(result, name, value)
        return result
    return function(tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return found


def _changed(function: Callable[[Any], Any], items: Mapping[Any, Any]) -> dict[Any, Any]:
    pairs = ((key, old, map_leaves(function, old)) for key, old in items.items())
    return {key: new for key, old, new in pairs if new is not old}
