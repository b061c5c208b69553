"""Runs chosen modules outside autocast."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from halfstep._tree import map_tensors

HALF_DTYPES = (torch.float16, torch.bfloat16)
_COMMON_ID = -1


def matching_names(module: nn.Module, patterns: Iterable[str]) -> list[str]:
    """The full names of the modules that match. A shared module is listed under all its names."""
    wanted = _as_list(patterns)
    named = list(module.named_modules(remove_duplicate=False))
    chosen = {
        id(child)
        for name, child in named
        if any(name == pattern or fnmatchcase(name, pattern) for pattern in wanted)
    }
    return [name for name, child in named if id(child) in chosen]


def check_patterns(modules: Sequence[nn.Module], patterns: Iterable[str]) -> None:
    """Raise for a pattern that matches nothing in any of the modules."""
    for pattern in _as_list(patterns):
        if any(matching_names(module, [pattern]) for module in modules):
            continue
        names = list(dict.fromkeys(name for m in modules for name, _ in m.named_modules() if name))
        # The usual slip is to leave out the start of the name.
        nearest = [name for name in names if fnmatchcase(name, f"*.{pattern}")][:3]
        nearest = nearest or difflib.get_close_matches(pattern, names, n=3, cutoff=0)
        hint = f"The nearest names are {', '.join(map(repr, nearest))}. " if nearest else ""
        raise ValueError(
            f"The keep_fp32 pattern {pattern!r} matches no module. {hint}"
            "A pattern must match a whole name from model.named_modules(); '*' matches all. "
            "If it is meant for another model, prepare the two in one call."
        )


def run_in_fp32(
    module: nn.Module, names: Collection[str], device_type: str
) -> list[RemovableHandle]:
    """Hook the named modules so that they leave autocast and take their inputs in fp32.

    Their 16-bit weights are widened for good, which loses nothing. So call this before sharding.
    """
    handles = []
    for child in kept_modules(module, names):
        for tensor in (*child.parameters(recurse=False), *child.buffers(recurse=False)):
            if tensor.dtype in HALF_DTYPES:
                tensor.data = tensor.data.float()
        if not isinstance(child, torch.jit.ScriptModule):
            region = _Fp32Region(device_type)
            handles.append(child.register_forward_pre_hook(region.enter, with_kwargs=True))
            handles.append(child.register_forward_hook(region.leave, always_call=True))
    return list(map(_with_the_common_id, handles))


def _with_the_common_id(handle: Any) -> RemovableHandle:
    """Compiled code checks these hooks' ids, so blocks can share it only if theirs are alike."""
    tables = [ref() for ref in (handle.hooks_dict_ref, *getattr(handle, "extra_dict_ref", ()))]
    if len(tables) > 1 and _COMMON_ID not in tables[0]:
        for table in tables:
            if handle.id in table:
                table[_COMMON_ID] = table.pop(handle.id)
        handle.id = _COMMON_ID
    return handle


def kept_modules(module: nn.Module, names: Collection[str]) -> list[nn.Module]:
    kept: dict[int, nn.Module] = {}
    for name in names:
        parent = module.get_submodule(name.rpartition(".")[0])
        # It uses the weights of its `out_proj` without calling it.
        top = parent if isinstance(parent, nn.MultiheadAttention) else module.get_submodule(name)
        # Descendants too: a container may be iterated over, and never called.
        kept.update((id(child), child) for child in top.modules())
    return list(kept.values())


def kept_names(module: nn.Module) -> list[str]:
    """The modules that `run_in_fp32` has hooked."""
    return [
        name
        for name, child in module.named_modules()
        for hook in child._forward_hooks.values()
        if isinstance(getattr(hook, "__self__", None), _Fp32Region)
    ]


class _Fp32Region:
    """A pair of hooks that switch autocast off for one call."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.was_enabled: list[bool] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        enabled = torch.is_autocast_enabled(self.device_type)
        self.was_enabled.append(enabled)
        if not enabled:
            return None
        torch.set_autocast_enabled(self.device_type, False)
        return map_tensors(widen, args), map_tensors(widen, kwargs)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        # Empty if an earlier hook raised before `enter` ran.
        if self.was_enabled and self.was_enabled.pop():
            torch.set_autocast_enabled(self.device_type, True)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def _as_list(patterns: Iterable[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"keep_fp32 takes module names such as 'blocks.*.norm', "
                f"not a {type(pattern).__name__}."
            )
    return listed
