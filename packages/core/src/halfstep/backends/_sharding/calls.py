"""Has FSDP's own collectives checked against what the other ranks are doing."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._ranks import calls


class CheckedCalls:
    def __init__(
        self,
        root: nn.Module,
        units: Collection[nn.Module],
        device: torch.device,
        timeout: float | None,
    ) -> None:
        self._phase, self._timeout = "the forward", timeout
        self._by_hooks = self._paused = False
        calls.start_checking(device)
        for name, module in root.named_modules(prefix="model"):
            if module in units:
                self._attach(module, name)

    @contextmanager
    def during_backward(self, last: bool) -> Iterator[None]:
        self._phase = "a window's last backward" if last else "the backward"
        try:
            if self._by_hooks:
                self._check("the model")
            yield
        finally:
            self._phase = "the forward"

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ranks may call different units in this block, as long as they gather the same ones."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _check(self, subject: str, tensor: Tensor | None = None) -> None:
        calls.check(f"{self._phase} ({subject})", tensor, self._timeout)

    def _attach(self, unit: Any, name: str) -> None:
        group = unit._get_fsdp_state()._fsdp_param_group
        gathers = group is not None and group.mesh_info.shard_mesh_size > 1
        if (
            gathers
            and hasattr(group, "_all_gather_comm")
            and hasattr(group, "_reduce_scatter_comm")
        ):
            unit.set_custom_all_gather(_Checked(group._all_gather_comm, partial(self._check, name)))
            unit.set_custom_reduce_scatter(
                _Checked(group._reduce_scatter_comm, partial(self._check, f"{name}'s gradients"))
            )
        elif group is not None:  # torch 2.8 lets nobody at its collectives
            self._by_hooks = True
            check = torch.compiler.disable(lambda *_: None if self._paused else self._check(name))
            unit.register_forward_pre_hook(check, prepend=True)


class _Checked:
    """Stands in for FSDP's all-gather or reduce-scatter."""

    def __init__(self, collective: Any, check: Callable[[Tensor], None]) -> None:
        self._collective, self._check = collective, check
        self.allocate = collective.allocate

    def __call__(self, output_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._check(output_tensor)
        return self._collective(output_tensor, *args, **kwargs)
