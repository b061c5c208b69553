"""Typed JSON. The types listed here are all that a file can make, so reading one runs no code."""

import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep._checkpoint.files import MAX_NESTING
from halfstep._checkpoint.tensor_files import Stored, checked_shape
from halfstep._errors import CheckpointError
from halfstep._shards import Box
from halfstep._text import printable

Store = Callable[[Tensor, str], dict[str, Any]]
"""Takes a dense tensor and its address, and returns the node that stands for it."""
Fetch = Callable[[dict[str, Any]], Stored]

DTYPES = {str(d)[6:]: d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}
_ARRAY_DTYPE = re.compile(r"[<>|][biufcmMSU]\d+(\[\w+\])?")


class StoredSparse(Stored):
    """A sparse tensor. Its parts are in memory, but its shape is only a claim, so it waits too."""

    is_plain = False

    def __init__(self, node: dict[str, Any], fetch: Fetch) -> None:
        stored = fetch(node["values"])
        self.name, self.dtype, self.on_device = stored.name, stored.dtype, stored.on_device
        self.shape = checked_shape(node["shape"])
        indices, values = fetch(node["indices"]).take(), stored.take()
        with torch.sparse.check_sparse_tensor_invariants():
            self._tensor = torch.sparse_coo_tensor(
                indices, values, self.shape, device="cpu", is_coalesced=node["coalesced"]
            )

    def read(self, box: Box | None = None) -> Tensor:
        if box is not None:
            raise ValueError(f"{self.name} is sparse, and cannot be cut into shards.")
        return self._tensor


def encode(value: Any, address: str, store: Store, depth: int = 0) -> Any:
    """Turn `value` into JSON nodes. `address` names it in errors, as in `extra['best']`."""

    def child(item: Any, key: object) -> Any:
        return encode(item, f"{address}[{key!r}]", store, depth + 1)

    def raw(data: bytes) -> Any:
        return store(torch.from_numpy(np.frombuffer(data, np.uint8).copy()), address)

    kind = type(value)
    if depth > MAX_NESTING:
        raise refusal(address[:80], "it nests too deeply, or contains itself")
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**63 else {"$": "int", "hex": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "text": repr(value)}
    if kind is list:
        return [child(item, index) for index, item in enumerate(value)]
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: child(item, key) for key, item in value.items()}
    if isinstance(value, Tensor):
        if value.layout != torch.sparse_coo:
            return store(value, address)
        return {
            "$": "sparse",
            "shape": list(value.shape),
            "coalesced": value.is_coalesced(),
            "indices": child(value._indices(), "indices"),
            "values": child(value._values(), "values"),
        }
    if kind in _MAPPINGS.values() or kind is defaultdict:
        items = [[child(_plain(k, address), k), child(item, k)] for k, item in value.items()]
        if kind is not defaultdict or value.default_factory is None:
            return {"$": _TAGS.get(kind, "dict"), "items": items}
        if value.default_factory not in _FACTORIES.values():
            raise refusal(address, "its default_factory is code. Convert it to a dict")
        return {"$": "default_dict", "factory": value.default_factory.__name__, "items": items}
    if kind in (set, frozenset):
        return {"$": _TAGS[kind], "items": [child(_plain(k, address), k) for k in value]}
    if kind in _TAGS:
        return {"$": _TAGS[kind], "items": child(list(value), "items")}
    if kind is deque:
        return {"$": "deque", "maxlen": value.maxlen, "items": child(list(value), "items")}
    if kind is complex:
        return {"$": "complex", "items": child([value.real, value.imag], "items")}
    if kind is bytes:
        return {"$": "bytes", "data": raw(value)}
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if not _ARRAY_DTYPE.fullmatch(array.dtype.str):
            raise refusal(address, f"NumPy's dtype {array.dtype} is not supported")
        shape = list(array.shape) if kind is np.ndarray else None
        return {
            "$": "numpy",
            "dtype": array.dtype.str,
            "shape": shape,
            "data": raw(array.tobytes()),
        }
    if kind is torch.dtype or kind is torch.device:
        return {"$": kind.__name__, "text": str(value).removeprefix("torch.")}
    if isinstance(value, Path):
        return {"$": "path", "text": str(value)}
    raise refusal(
        address,
        f"a {kind.__name__} would need pickle. "
        "Convert it to tensors, arrays, numbers, strings, and lists or dicts of them",
    )


def decode(node: Any, fetch: Fetch) -> Any:
    """The value of a node, in which tensors are `Stored`: `resolve` reads them."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode(item, fetch) for key, item in node.items()}
    items: Any = decode(require_list(node["items"]), fetch) if "items" in node else None
    match node["$"]:
        case "tensor" | "subclass":
            return fetch(node)
        case "sparse":
            return StoredSparse(node, fetch)
        case "int":
            return int(node["hex"], 16)
        case "float":
            return float(node["text"])
        case "complex":
            return complex(*items)
        case "deque":
            return deque(items, node["maxlen"])
        case "default_dict":
            return defaultdict(_FACTORIES[node["factory"]], dict(map(require_list, items)))
        case "bytes":
            return fetch(node["data"]).take().numpy().tobytes()
        case "numpy" if _ARRAY_DTYPE.fullmatch(node["dtype"]):
            array = fetch(node["data"]).take().numpy().tobytes()
            flat = np.frombuffer(array, node["dtype"]).copy()
            return flat[0] if node["shape"] is None else flat.reshape(node["shape"])
        case "dtype":
            return DTYPES[node["text"]]
        case "device":
            return torch.device(node["text"])
        case "path":
            return Path(node["text"])
        case tag if tag in _SEQUENCES:
            return _SEQUENCES[tag](items)
        case tag if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(map(require_list, items)))
    raise ValueError(f"a value has the unknown type {node['$']!r}")


def resolve(
    value: Any,
    read: Callable[[Stored, Any], Tensor] = lambda stored, like: stored.read(),
    like: Any = None,
    known: dict[object, Tensor] | None = None,
) -> Any:
    """Replace each `Stored` by `read(stored, what stands at the same place in like)`.

    A tensor that is named twice is read once, unless `like` has two tensors of its shape there.
    Calls that pass the same `known` share their tensors too.
    """
    known = {} if known is None else known
    if isinstance(value, Stored):
        sized = isinstance(like, Tensor) and not torch.nn.parameter.is_lazy(like)
        place = value, id(like) if sized and like.shape == value.shape else None
        if place not in known:
            known[place] = read(value, like)
        return known[place]
    if isinstance(value, dict):
        result, others = value.copy(), like if isinstance(like, dict) else {}
        for key, item in value.items():
            result[key] = resolve(item, read, others.get(key), known)
        return result
    if type(value) in (list, tuple, deque):
        others = dict(enumerate(like)) if isinstance(like, (list, tuple, deque)) else {}
        items = [resolve(item, read, others.get(at), known) for at, item in enumerate(value)]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return value


def require_list(node: Any) -> list[Any]:
    """Anything else could take for ever to iterate, as an empty array of many rows does."""
    if not isinstance(node, list):
        raise TypeError(f"a {type(node).__name__} stands in place of a list")
    return node


def refusal(address: str, reason: str) -> CheckpointError:
    return CheckpointError(printable(f"Cannot store {address}: {reason}."))


def _plain(key: Any, address: str) -> Any:
    """A key or set member. A tensor hashes by identity, which no file can keep."""
    if isinstance(key, Tensor):
        raise refusal(address, "it is keyed by a tensor. Use names or positions")
    if isinstance(key, (tuple, frozenset)):
        for part in key:
            _plain(part, address)
    return key
