"""An optimizer's state dict, with what is needed to check it and to put it on any device."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._checkpoint.placement import read_like
from halfstep._checkpoint.tensor_files import Stored
from halfstep._checkpoint.undo import Undo
from halfstep._checkpoint.values import require_list, resolve
from halfstep._shards import is_sharded
from halfstep._text import some

_IMPLEMENTATION = ("fused", "foreach", "capturable")
"""Settings that choose kernels, and so belong to the live backend."""

Names = Mapping[Tensor, str]


def capture(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    return describe(optimizer, names) | {"state": optimizer.state_dict()}


def describe(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """`names` covers the prepared models. Any other parameter has its value saved here."""
    return {
        "type": type(optimizer).__name__,
        "parameters": [
            {"name": names.get(p), "shape": list(p.shape), "dtype": p.dtype}
            | ({} if p in names else {"value": p})
            for p in _parameters(optimizer)
        ],
    }


def kind_of(described: Mapping[str, Any]) -> object:
    return described["type"], [record["name"] for record in described["parameters"]]


def add_saved_groups(
    optimizer: Optimizer, saved: Mapping[str, Any], names: Names, undo: Undo
) -> None:
    """Add the groups that the saved run added on its way. `check` reports any that cannot be."""
    taken = set(_parameters(optimizer))
    free = {name: parameter for parameter, name in names.items() if parameter not in taken}
    records = saved["parameters"][len(taken) :]
    for group in require_list(saved["state"]["param_groups"])[len(optimizer.param_groups) :]:
        own, records = records[: len(group["params"])], records[len(group["params"]) :]
        if not own or any(record["name"] not in free for record in own):
            return
        added = {record["name"]: free.pop(record["name"]) for record in own}
        named = "param_names" in optimizer.param_groups[0]
        optimizer.add_param_group({"params": list(added.items() if named else added.values())})
        undo.by(lambda: optimizer.param_groups.pop())


def check(optimizer: Optimizer, saved: Mapping[str, Any], names: Names, label: str) -> None:
    if saved["type"] != type(optimizer).__name__:
        raise ValueError(f"{label} is {saved['type']} there and {type(optimizer).__name__} here.")
    there = [len(group["params"]) for group in saved["state"]["param_groups"]]
    here = [len(group["params"]) for group in optimizer.param_groups]
    if there != here:
        raise ValueError(
            f"{label} has parameter groups of sizes [{some(there)}] there and {here} here. Give it "
            "the saved groups, or call rt.load_weights to start it afresh."
        )
    differences = []
    for record, live in zip(saved["parameters"], _parameters(optimizer), strict=True):
        if record["name"] != names.get(live):
            loose = "a parameter of no model"
            differences.append(f"{record['name'] or loose} there for {names.get(live, loose)} here")
        elif "value" in record and record["shape"] != list(live.shape):
            differences.append(f"a shape of {record['shape']} there for {list(live.shape)} here")
    if differences:
        raise ValueError(f"{label} has other parameters, or another order: {some(differences)}.")


def restore(optimizer: Optimizer, saved: Mapping[str, Any], undo: Undo) -> None:
    parameters = _parameters(optimizer)
    device = parameters[0].device if parameters else torch.device("cpu")
    before = optimizer.state_dict()  # no copy: loading replaces tensors, and writes into none
    undo.by(_load, optimizer, before, set(parameters))

    state = dict(saved["state"])
    entries = dict(state.pop("state"))
    state = resolve(state, functools.partial(read_like, device=device), before)
    state["state"] = {}
    lives = iter(parameters)
    known: dict[object, Tensor] = {}
    for group, live in zip(state["param_groups"], before["param_groups"], strict=True):
        same_kernels = all(group.get(key) == live.get(key) for key in _IMPLEMENTATION)
        _adapt(group, live)
        for index, parameter in zip(group["params"], lives, strict=False):
            if index in entries:
                entry = entries.pop(index)
                state["state"][index] = _read_entry(entry, parameter, same_kernels, known)
    state["state"] |= resolve(entries, functools.partial(read_like, device=device))

    records = list(zip(parameters, saved["parameters"], strict=True))
    _load(optimizer, state, {p for p, record in records if p.dtype == record["dtype"]})
    for parameter, record in records:
        if "value" in record:
            data = parameter.detach()
            undo.by(data.copy_, data.clone())
            data.copy_(read_like(record["value"], parameter, parameter.device))


def _adapt(group: dict[str, Any], live: Mapping[str, Any]) -> None:
    """Keep the saved settings, in the form that the live optimizer has them in."""
    for key in _IMPLEMENTATION:
        group.pop(key, None)
    for key, own in live.items():
        value = group.setdefault(key, own)
        if isinstance(own, Tensor) and isinstance(value, (int, float)):
            group[key] = own.new_tensor(value)
        elif key == "lr" and isinstance(value, Tensor) and not isinstance(own, Tensor):
            group[key] = value.item()


def _read_entry(entry: Any, parameter: Tensor, same_kernels: bool, known: dict[Any, Any]) -> Any:
    def read(stored: Stored, _: Any) -> Tensor:
        follows = stored.shape and (stored.shape == parameter.shape or is_sharded(parameter))
        return read_like(stored, parameter if follows else None, parameter.device)

    entry = resolve(entry, read, known=known)
    if not same_kernels and isinstance(entry, dict) and isinstance(entry.get("step"), Tensor):
        entry["step"] = entry["step"].cpu()  # torch moves it back if the live kernels need that
    return entry


def _load(optimizer: Optimizer, state: dict[str, Any], exact: set[Tensor]) -> None:
    optimizer.load_state_dict(state)
    # torch casts all state to the parameter's dtype, and garbles strings.
    indices = [index for group in state["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, _parameters(optimizer), strict=True):
        given, taken = state["state"].get(index), optimizer.state.get(parameter)
        if not isinstance(given, dict) or not isinstance(taken, dict):
            continue
        for key, value in given.items():
            if isinstance(value, str) and key in taken:
                taken[key] = value
            elif isinstance(value, Tensor) and isinstance(cast := taken.get(key), Tensor):
                # State of the weight's shape follows it into another dtype.
                follows = parameter not in exact and value.shape == parameter.shape
                taken[key] = cast if follows or cast.dtype == value.dtype else value.to(cast.device)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
