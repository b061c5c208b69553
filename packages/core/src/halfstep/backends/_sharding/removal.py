"""Takes FSDP off a model, which torch has no call for, to copy the model or wrap it anew."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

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
        self._classes = {m: was for m, was in self._classes.items() if type(m) is not was}
        self._tables = [(table, set(table) - before) for table, before in self._tables]

    @contextmanager
    def hidden(self) -> Iterator[None]:
        tables = [(table, list(table.items())) for table, _ in self._tables]
        classes = {module: type(module) for module in self._classes}
        self._take_off()
        try:
            yield
        finally:
            for table, items in tables:
                table.clear()  # since hooks run in the table's order
                table.update(items)
            for module, sharded in classes.items():
                module.__class__ = sharded

    def remove(self) -> None:
        try:
            from torch.distributed._composable_state import _module_state_mapping
        except ImportError as error:
            raise HalfstepError(
                f"On torch {torch.__version__}, a sharded model cannot change in mid-run. Change "
                "it before rt.prepare, or upgrade halfstep."
            ) from error
        for module, original in self._classes.items():
            if type(module) is not original:
                _module_state_mapping.pop(module, None)
        self._take_off()

    def _take_off(self) -> None:
        for table, added in self._tables:
            for key in added:
                table.pop(key, None)
        for module, original in self._classes.items():
            if type(module) is not original:
                module.__class__ = original


def _hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [
        value for name, value in vars(module).items() if "hook" in name and isinstance(value, dict)
    ]
