"""Checksums of batches, by which ranks and resumed runs tell whether they see the same data."""

import pathlib
import types
import zlib
from typing import Any

import torch

from halfstep._tree import map_leaves

_MOST_NESTED_OBJECTS = 3


def fingerprint_of(tree: Any, depth: int = 0) -> int:
    checksum = 0

    def add(leaf: Any) -> Any:
        nonlocal checksum
        checksum = zlib.crc32(_content(leaf, depth), checksum)
        return leaf

    map_leaves(add, tree)
    return checksum


def _content(leaf: Any, depth: int) -> Any:
    """An object counts by what it holds, since its repr may show an address."""
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_meta or leaf.is_nested:
            return b""
        return leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy()
    if isinstance(leaf, (str, bytes, int, float, pathlib.PurePath)):
        return ascii(leaf).encode()
    holds_objects = getattr(getattr(leaf, "dtype", None), "hasobject", False)
    if hasattr(leaf, "tobytes") and not holds_objects:
        return leaf.tobytes()
    if depth == _MOST_NESTED_OBJECTS or callable(leaf):
        return b""
    inside = leaf.tolist() if holds_objects else _attributes(leaf)
    return fingerprint_of(inside, depth + 1).to_bytes(4, "little") if inside else b""


def _attributes(instance: Any) -> list[Any]:
    declared = (item for base in type(instance).__mro__ for item in vars(base).items())
    slots = [name for name, kind in declared if isinstance(kind, types.MemberDescriptorType)]
    in_slots = [getattr(instance, name, None) for name in slots]
    return [*getattr(instance, "__dict__", {}).values(), *in_slots]
