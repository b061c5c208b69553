"""`Module.load_state_dict`, in a time that is linear in the number of layers.

torch searches all of a module's keys once for each child, which is slow for a flat list of
thousands of layers. This makes the same calls, and deals the keys out in one pass.
"""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn


class _Misfits(NamedTuple):
    """What torch passes to a post-hook."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(model: nn.Module, state: dict[str, Any]) -> None:
    is_torchs = getattr(model.load_state_dict, "__func__", None) is nn.Module.load_state_dict
    needed = "_load_from_state_dict", "_load_state_dict_post_hooks", "_modules"
    if not is_torchs or not all(hasattr(model, name) for name in needed):
        model.load_state_dict(state)
        return
    versions, misfits = getattr(state, "_metadata", {}), _Misfits([], [])
    errors: list[str] = []

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        version = versions.get(prefix[:-1], {})
        module._load_from_state_dict(own, prefix, version, True, *misfits, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items():
            name, dot, _ = key[len(prefix) :].partition(".")
            by_child[key[: len(prefix)] + name + dot][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[f"{prefix}{name}."], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, misfits)

    load(model, copy.copy(state), "")
    errors += [f"{key} is missing." for key in misfits.missing_keys]
    errors += [f"{key} is unexpected." for key in misfits.unexpected_keys]
    if errors:
        raise ValueError(f"{type(model).__name__} refused its state: {' '.join(errors[:20])}")
