"""Names the leaves of a nested value, so that the ranks can compare and join theirs."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep._tree import tensors_in


class Layout(NamedTuple):
    """What the other ranks need to know of a tensor before it travels."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} of shape {self.shape}"


@dataclasses.dataclass
class Samples:
    """Python objects, one per sample, which are joined as the rows of a tensor are."""

    items: list[Any]


def is_samples(tree: Any) -> bool:
    """A list with no tensor in it, or the tuple of strings that collating gives."""
    if type(tree) is tuple:
        return bool(tree) and all(isinstance(item, (str, bytes)) for item in tree)
    return isinstance(tree, list) and not tensors_in(tree)


def named_leaves(tree: Any, whole: Callable[[Any], bool]) -> dict[str, Any]:
    """The leaves by path. A container that is `whole` counts as one leaf."""
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> Any:
        found[name] = Samples(list(leaf)) if whole(leaf) else _plain(leaf)
        return leaf

    _map_named(note, tree, whole, "x")
    return found


def with_leaves(tree: Any, whole: Callable[[Any], bool], leaves: Mapping[str, Any]) -> Any:
    """A copy of `tree` with the leaves of those names in place of its own."""
    return _map_named(lambda name, _: leaves[name], tree, whole, "x")


def outline(leaf: Any) -> Any:
    """The leaf as the other ranks first hear of it. Small things come whole."""
    if isinstance(leaf, Tensor):
        if type(leaf).__name__ == "DTensor" or leaf.layout != torch.strided:
            return "a sharded or sparse tensor"
        return Layout(leaf.dtype, tuple(leaf.shape))
    if leaf is None or isinstance(leaf, (numbers.Real, Samples)):
        return leaf
    return f"a {type(leaf).__name__}"


def kind(outlined: Any) -> str:
    if isinstance(outlined, numbers.Real):
        return "a number"
    return "a list of objects" if isinstance(outlined, Samples) else str(outlined)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if type(leaf).__module__ == "numpy" and hasattr(leaf, "ndim") and leaf.dtype.kind in "biufc":
        return torch.from_numpy(leaf.copy()) if leaf.ndim else leaf.item()
    return leaf


def _map_named(
    function: Callable[[str, Any], Any], tree: Any, whole: Callable[[Any], bool], name: str
) -> Any:
    def visit(step: str, child: Any) -> Any:
        return _map_named(function, child, whole, name + step)

    if isinstance(tree, Mapping):
        result: Any = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, child in tree.items():
            result[key] = visit(f"[{key!r}]", child)
        return result
    if isinstance(tree, (list, tuple)) and not whole(tree):
        items = [visit(f"[{index}]", child) for index, child in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            child = visit(f".{field.name}", getattr(tree, field.name, None))
            object.__setattr__(result, field.name, child)
        return result
    return function(name, tree)
