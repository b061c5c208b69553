"""A model's weights and buffers, under the keys of its own state dict."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._checkpoint.placement import read_shard
from halfstep._checkpoint.subclasses import StoredSubclass, class_name, map_plain
from halfstep._checkpoint.tensor_files import Stored
from halfstep._checkpoint.undo import Undo
from halfstep._checkpoint.values import StoredSparse, resolve
from halfstep._shards import is_sharded, local_part
from halfstep._text import some


def capture(model: nn.Module) -> dict[str, Any]:
    # With keep_vars, tied weights are one object, and are stored once.
    return dict(model.state_dict(keep_vars=True))


def capture_buffers(model: nn.Module) -> dict[str, Any]:
    """What may differ by rank, such as BatchNorm's statistics."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return {
        key: value
        for key, value in capture(model).items()
        if key not in parameters and not isinstance(value, nn.Parameter) and not is_sharded(value)
    }


def check(
    model: nn.Module, saved: Mapping[str, Any], label: str, left_out: Collection[str] = ()
) -> list[str]:
    """Raise ValueError if `saved` does not fit. Returns what will not carry over exactly."""
    live = capture(model)
    staying = {id(live.pop(key)): key for key in left_out if key in live}
    reshaped, untied, retyped, reclassed = [], [], [], []
    first_keys: dict[int, str] = {}
    resizable = _resizable(model)
    for key, tensor in live.items():
        if key not in saved or not isinstance(tensor, Tensor) or key.endswith("_extra_state"):
            continue
        stored = saved[key]
        if not isinstance(stored, Stored):
            reshaped.append(f"{key} is no tensor in the checkpoint")
            continue
        if id(tensor) not in resizable and stored.shape != tensor.shape:
            reshaped.append(f"{key} is {list(stored.shape)} there and {list(tensor.shape)} here")
        elif stored.dtype != tensor.dtype:
            retyped.append(f"{key} ({stored.dtype} to {tensor.dtype})")
        here = class_name(type(local_part(tensor)))
        if isinstance(stored, StoredSubclass) and stored.kind != here:
            reclassed.append(f"{key} is a {stored.kind} there and a {here} here")
        if id(tensor) in staying:
            untied.append(f"{key} and {staying[id(tensor)]}")
        first = first_keys.setdefault(id(tensor), key)
        if not (reshaped or isinstance(stored, StoredSparse) or _equal(stored, saved[first])):
            untied.append(f"{key} and {first}")
    problems = {
        "Missing from the checkpoint": [key for key in live if key not in saved],
        "Only in the checkpoint": [key for key in saved if key not in live],
        "Shapes differ": reshaped,
        "Classes differ": reclassed,
        "Tied here, but different in the checkpoint": untied,
    }
    if any(problems.values()):
        found = (f"{title}: {some(items)}." for title, items in problems.items() if items)
        raise ValueError(f"{label} differs. {' '.join(found)}")
    return [f"{label} has other dtypes, so values are converted: {some(retyped)}"] * bool(retyped)


def restore(model: nn.Module, saved: Mapping[str, Any], undo: Undo) -> None:
    """What `saved` leaves out is loaded into itself, which copies nothing."""
    live = model.state_dict(keep_vars=True)
    distinct = {id(value): value for key, value in live.items() if key in saved}
    copies = {key: _backup(value) for key, value in distinct.items()}
    before = {key: copies[id(value)] for key, value in live.items() if key in saved}
    undo.by(_load, model, before, live)
    _load(model, resolve(dict(saved), _read, live), live)


def _resizable(model: nn.Module) -> set[int]:
    """The ids of tensors that may take a saved shape: lazy ones, and buffers whose layer loads them
    in its own way, as a quantization observer does. The layer refuses what it cannot take."""
    usual = nn.Module._load_from_state_dict
    loaders = (m for m in model.modules() if type(m)._load_from_state_dict is not usual)
    lazy = filter(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])
    return {*map(id, lazy), *(id(b) for m in loaders for b in m.buffers(recurse=False))}


def _equal(one: Stored, other: Stored) -> bool:
    return one is other or torch.equal(one.read(), other.read())


def _read(stored: Stored, like: Any) -> Tensor:
    return read_shard(stored, like) if is_sharded(like) else stored.read()


def _backup(value: Any) -> Any:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return value
    if is_sharded(value):
        return value.detach().clone()
    # A wrapper's own copy may share its inner tensors.
    return map_plain(lambda plain: plain.to("cpu", copy=True), value.detach())


def _load(model: nn.Module, state: dict[str, Any], template: Any) -> None:
    # A state dict carries each layer's version, without which old conversions would run.
    versioned = copy.copy(template)
    versioned.update(state)
    misfits = model.load_state_dict(versioned, strict=False)
    if missing := getattr(misfits, "missing_keys", ()):
        raise ValueError(f"{type(model).__name__} lacks {some(missing)}.")
    # A quantized layer saves its scales, and does not take them back.
    if passed_over := [key for key in getattr(misfits, "unexpected_keys", ()) if key in state]:
        live = model.state_dict()
        if other := [key for key in passed_over if not is_same(live.get(key), state[key])]:
            raise ValueError(
                f"{type(model).__name__} cannot load {some(other, 5)}, and has other values there. "
                "Build and quantize the same base as the saved run did."
            )


def is_same(live: Any, saved: Any) -> bool:
    both = isinstance(live, Tensor) and isinstance(saved, Tensor)
    return both and torch.equal(live.cpu(), saved.cpu())
