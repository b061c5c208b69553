"""What a run sets on its models besides their tensors: which parameters train, modes, and numbers.

A switch that the saved run flipped after `prepare` is flipped again. Any other difference may be
the resumed program's own choice, so it stays and is reported.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from halfstep._checkpoint.undo import Undo

Owner = nn.Module | Optimizer
Settings = dict[str, Any]
"""Values by address, such as "head.weight.requires_grad" or "dropout.p"."""

_SWITCHES = ("requires_grad", "training")


def read(owner: Owner) -> Settings:
    return {address: _value(holder, name) for address, holder, name in _places(owner)}


def capture(owner: Owner, as_prepared: Settings) -> dict[str, Any]:
    now = read(owner)
    return {
        "off": [key for key, value in now.items() if value is False and _name(key) in _SWITCHES],
        "changed": {
            key: value
            for key, value in now.items()
            # The switches of a layer that came later count as the run's own work.
            if value != as_prepared.get(key, None if _name(key) in _SWITCHES else value)
        },
    }


def restore(owner: Owner, saved: Mapping[str, Any], undo: Undo) -> None:
    places = {address: (holder, name) for address, holder, name in _places(owner)}
    # A model's own mode is the loop's to set, and its layers' modes mean nothing in evaluation.
    in_training = getattr(owner, "training", False) and "training" not in saved["off"]
    for address, value in saved["changed"].items():
        holder, name = places.get(address, (None, None))
        if name == "requires_grad" or (name == "training" and in_training):
            undo.by(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value is True)


def differences(owner: Owner, saved: Mapping[str, Any]) -> list[str]:
    now, off = read(owner), set(saved["off"])
    there = {key: key not in off for key in now if _name(key) in _SWITCHES} | saved["changed"]
    if "training" in off:
        there = {key: value for key, value in there.items() if _name(key) != "training"}
    elif not now.get("training"):  # then a call of train() is still to come
        now |= {key: True for key in now if _name(key) == "training"}
    return [
        f"{key} is {value} there and {now[key]} here"
        for key, value in there.items()
        if now.get(key, value) != value
    ]


def _places(owner: Owner) -> Iterator[tuple[str, Any, str]]:
    """Each setting's address, the object that holds it, and its name there."""
    if isinstance(owner, Optimizer):
        for number, group in enumerate(owner.param_groups):
            for at, parameter in enumerate(group["params"]):
                yield f"param_groups.{number}.{at}.requires_grad", parameter, "requires_grad"
        return
    for path, parameter in owner.named_parameters():
        yield f"{path}.requires_grad", parameter, "requires_grad"
    for path, layer in owner.named_modules():
        for name, value in vars(layer).items():
            if type(value) in (bool, int, float) and not name.startswith("_"):
                yield f"{path}.{name}".lstrip("."), layer, name


def _value(holder: Any, name: str) -> Any:
    value = getattr(holder, name)
    return value if value == value else "nan"  # which equals itself


def _name(address: str) -> str:
    return address.rpartition(".")[2]
