"""Names the leaves of a nested value, so that the ranks can compare and join theirs."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep._protocols import Collectives
from halfstep._ranks.exchange import by_rank, exchange
from halfstep._shards import is_sharded
from halfstep._tree import Whole, map_named, map_tensors, tensors_in


class TensorOutline(NamedTuple):
    """What the other ranks need to know of a tensor before it travels."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    requires_grad: bool = False

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} of shape {self.shape}"


@dataclasses.dataclass
class Samples:
    """Python objects, one per sample, which are joined as the rows of a tensor are."""

    items: list[Any]
    on_cpu: list[bool]
    """For each tensor among them, where it was before it travelled."""

    def back_on(self, device: torch.device) -> list[Any]:
        places = ("cpu" if on_cpu else device for on_cpu in self.on_cpu)
        return list(map_tensors(lambda tensor: tensor.to(next(places), copy=True), self.items))


def is_samples(name: str, tree: Any) -> bool:
    """A list with no tensor in it, or the tuple of strings that collating gives."""
    if type(tree) is tuple:
        return bool(tree) and all(isinstance(item, (str, bytes)) for item in tree)
    return isinstance(tree, list) and not tensors_in(tree)


def named_leaves(tree: Any, whole: Whole) -> dict[str, Any]:
    """The leaves by path."""
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> Any:
        found[name] = _plain(leaf)
        return leaf

    map_named(note, tree, whole)
    return found


def with_leaves(tree: Any, whole: Whole, leaves: Mapping[str, Any]) -> Any:
    """A copy of `tree` with the leaves of those names in place of its own."""
    return map_named(lambda name, _: leaves[name], tree, whole)


def outline(leaf: Any) -> Any:
    """The leaf as the other ranks first hear of it. Small things come whole."""
    if isinstance(leaf, Tensor):
        if is_sharded(leaf) or leaf.layout != torch.strided:
            return "a sharded or sparse tensor"
        return TensorOutline(
            leaf.dtype, tuple(leaf.shape), leaf.requires_grad and torch.is_grad_enabled()
        )
    if leaf is None or isinstance(leaf, (numbers.Real, Samples)):
        return leaf
    return f"a {type(leaf).__name__}"


def kind(outlined: Any) -> str:
    if isinstance(outlined, numbers.Real):
        return "a number"
    return "a list of objects" if isinstance(outlined, Samples) else str(outlined)


def compare(
    collectives: Collectives, operation: str, leaves: Mapping[str, Any]
) -> dict[str, list[Any]]:
    """Every rank's outline of each leaf, in one order that all ranks share."""
    mine = {name: outline(leaf) for name, leaf in leaves.items()}
    ranks = exchange(collectives, operation, mine)
    names = sorted(set().union(*ranks))
    return {name: [rank.get(name, "nothing") for rank in ranks] for name in names}


def require_alike(
    operation: str, name: str, column: list[Any], kinds: set[str], fix: str = ""
) -> None:
    tensors = sum(isinstance(entry, TensorOutline) for entry in column)
    if len(kinds) > 1 or 0 < tensors < len(column):
        found = by_rank([kind(entry) for entry in column])
        raise ValueError(f"{operation} cannot join {name}, which is {found}.{fix}")
    if isinstance(column[0], str):
        raise TypeError(
            f"{operation} cannot join {name}, which is {column[0]}. Use gather_objects for it."
        )


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, (list, tuple)):
        return Samples(list(leaf), [tensor.is_cpu for tensor in tensors_in(leaf)])
    if type(leaf).__module__ == "numpy" and hasattr(leaf, "ndim") and leaf.dtype.kind in "biufc":
        return torch.from_numpy(leaf.copy()) if leaf.ndim else leaf.item()
    return leaf
