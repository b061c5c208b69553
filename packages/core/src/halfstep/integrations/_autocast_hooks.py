"""Autocast for the original model, which TRL's Trainers call and generate with."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from halfstep._protocols import Backend
from halfstep._runtime.keep_fp32 import widen
from halfstep._tree import map_tensors


class AutocastHooks:
    """They do nothing in a call that is under autocast already, as a prepared model's are."""

    def __init__(self, backend: Backend, upcast: bool) -> None:
        self._backend, self._upcast = backend, upcast
        self._entered: tuple[nn.Module, AbstractContextManager[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entered": None}

    def add_to(self, module: nn.Module) -> None:
        """In place of those of an earlier Trainer."""
        for table in module._forward_pre_hooks, module._forward_hooks:
            for key, hook in list(table.items()):
                if isinstance(getattr(hook, "__self__", None), AutocastHooks):
                    del table[key]
        if self._backend.precision != "fp32":
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def unwind(self) -> None:
        """Ctrl-C skips the hook that ends a call."""
        if (entered := self._entered) is not None:
            self._entered = None
            entered[1].__exit__(None, None, None)

    def _enter(self, module: nn.Module, args: Any) -> None:
        device_type = self._backend.device.type
        if not (
            torch.compiler.is_compiling() or torch.is_autocast_enabled(device_type) or self._entered
        ):
            self._entered = module, self._backend.autocast()
            self._entered[1].__enter__()

    def _leave(self, module: nn.Module, args: Any, outputs: Any) -> Any:
        if torch.compiler.is_compiling() or self._entered is None or self._entered[0] is not module:
            return None
        self.unwind()
        return map_tensors(widen, outputs) if self._upcast else outputs
