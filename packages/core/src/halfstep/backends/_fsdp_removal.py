"""Takes FSDP off a model, which torch has no call for, so that the model can be wrapped anew."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from halfstep._errors import HalfstepError


class Traces:
    """The classes, attributes and hooks that modules gain between this and `finish`."""

    def __init__(self, root: nn.Module) -> None:
        self._classes = {module: type(module) for module in root.modules()}
        self._tables = [
            (table, set(table))
            for module in self._classes
            for table in (vars(module), *_hook_tables(module))
        ]

    def finish(self) -> None:
        self._tables = [(table, set(table) - before) for table, before in self._tables]

    def remove(self) -> None:
        try:
            from torch.distributed._composable_state import _module_state_mapping
        except ImportError as error:
            raise HalfstepError(
                f"On torch {torch.__version__}, a sharded model cannot change in mid-run. Change "
                "it before rt.prepare, or upgrade halfstep."
            ) from error
        for table, added in self._tables:
            for key in added:
                table.pop(key, None)
        for module, original in self._classes.items():
            if type(module) is not original:
                _module_state_mapping.pop(module, None)
                module.__class__ = original


@contextmanager
def shards_hidden(root: nn.Module) -> Iterator[None]:
    """Show FSDP empty parameters in place of the shards. Its first gather picks the shards up."""
    places = [
        (module, name, parameter)
        for module in root.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(parameter, DTensor)
    ]
    empty = {
        p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), p.requires_grad)
        for _, _, p in places
    }
    for module, name, parameter in places:
        setattr(module, name, empty[parameter])
    try:
        yield
    finally:
        for module, name, parameter in places:
            setattr(module, name, parameter)


def _hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [
        value for name, value in vars(module).items() if "hook" in name and isinstance(value, dict)
    ]
