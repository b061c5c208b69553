"""Gradient averaging by DistributedDataParallel.

DDP decides in its forward whether the next backward reduces, but only `rt.backward` knows. So DDP
wraps a holder of the parameters, whose empty forward runs just before that backward. The model is
called directly, any number of times and through any of its methods.
"""

import functools
import inspect
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from halfstep._protocols import Collectives
from halfstep._ranks.faults import waiting
from halfstep._text import suggest
from halfstep.backends._reducers import (
    SoloReducer,
    beside_the_model,
    copy_from_main,
    sparse_weights,
)

_FIXED_OPTIONS = {"module", "device_ids", "output_device", "process_group", "device_mesh"}
_OPTIONS = {*inspect.signature(DistributedDataParallel).parameters, "comm_hook"} - _FIXED_OPTIONS
_NEEDLESS_OPTIONS = ("find_unused_parameters", "static_graph")
_BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")  # the newer name, and the older
_LEAST_BUCKET_TO_CUT = 2**20  # in bytes. Dynamo refuses a smaller one.


def check_options(options: Mapping[str, Any]) -> None:
    for name in options.keys() - _OPTIONS:
        raise ValueError(
            f"ddp= cannot take {name!r}.{suggest(name, _OPTIONS)} "
            f"Choose from {', '.join(sorted(_OPTIONS))}."
        )


class _Holder(nn.Module):
    def __init__(self, parameters: list[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        # Its gradient marks the parameters that this rank used, and rides in the last bucket.
        self.used = nn.Parameter(torch.zeros(len(parameters), device=device))
        self.held = nn.ParameterList(parameters)

    def forward(self, _: None) -> None:
        pass


class _Touch(torch.autograd.Function):
    """Tells DDP that parameters are ready, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[-1].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class DdpReducer(SoloReducer):
    def __init__(
        self,
        module: nn.Module,
        collectives: Collectives,
        device: torch.device,
        options: Mapping[str, Any],
        timeout: float | None,
    ) -> None:
        self._module, self._collectives, self._device = module, collectives, device
        self._options, self._timeout = dict(options), timeout
        for name in _NEEDLESS_OPTIONS:
            if self._options.pop(name, False):
                logging.getLogger("halfstep").info(
                    "ddp %s is ignored: unused parameters are always handled.", name
                )
        # DDP would share buffers between the forward and the backward that needs them.
        self._share_buffers = False not in [self._options.pop(n, True) for n in _BUFFER_OPTIONS]
        self._options[next(name for name in _BUFFER_OPTIONS if name in _OPTIONS)] = False
        self._comm_hook = self._options.pop("comm_hook", None)
        self._parameters: list[nn.Parameter] = []
        self._trained: set[Tensor] = set()
        self._kinds: dict[nn.Parameter, tuple[torch.Size, torch.dtype]] = {}
        self._hooks: list[Any] = []
        self._ready: set[int] = set()
        self._owed = True
        self._buffers: set[Tensor] = set()
        self.refresh(())

    def refresh(self, keep_fp32: Collection[str]) -> None:
        """Make what is new equal on all ranks, and build DDP over what trains now."""
        module, first = self._module, not self._kinds
        kinds = {p: (p.shape, p.dtype) for p in module.parameters()}
        changed = [p for p, kind in kinds.items() if self._kinds.get(p) != kind]
        for parameter in changed:
            if parameter in self._trained:
                _forget_shape(parameter)
        self._kinds = kinds
        self._build()
        # DDP has shared those that it holds, the first time, unless it was told not to.
        shared = set(self._parameters) if first else set()
        for parameter in changed:
            if parameter not in shared:
                copy_from_main([parameter], self._collectives, self._device)
        new = [buffer for buffer in module.buffers() if buffer not in self._buffers]
        copy_from_main(new, self._collectives, self._device)
        self._buffers = set(module.buffers())

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self._ddp: Any = None

    def during_compiled_forward(self) -> AbstractContextManager[Any]:
        """One compiled backward gives all its gradients at its end, so nothing could overlap it.

        Dynamo cuts the graph at DDP's buckets, but only if it believes itself in DDP's forward.
        """
        inside = getattr(self._ddp, "_inside_ddp_forward", None)
        if inside is None or self._ddp.bucket_bytes_cap < _LEAST_BUCKET_TO_CUT:
            return nullcontext()
        return inside()

    @contextmanager
    def during_backward(self, last: bool, alone: bool) -> Iterator[None]:
        self._owed = True
        # Two models' buckets could fill in different orders on different ranks.
        overlapping = last and alone and self._arm()
        try:
            with self._tables.during_backward(last, alone):
                yield
        except torch.OutOfMemoryError:
            if overlapping:  # The other ranks wait for this one's buckets.
                self._finish()
            raise
        if overlapping:
            self._finish()

    def reduce(self) -> None:
        if self._owed and self._arm():
            self._finish()
        self._tables.reduce()

    def _build(self) -> None:
        self.close()
        module, sparse = self._module, sparse_weights(self._module)
        trained = [p for p in module.parameters() if p.requires_grad]
        self._trained = set(trained)
        self._parameters = [p for p in trained if p not in sparse]
        tables = [p for p in trained if p in sparse]
        self._tables = beside_the_model(tables, module, self._collectives, self._device)
        if self._parameters:
            self._holder = _Holder(self._parameters, self._device)
            with waiting("the broadcast of the model's weights", self._timeout):
                self._ddp = DistributedDataParallel(self._holder, **self._options)
            if self._comm_hook is not None:
                self._ddp.register_comm_hook(None, self._comm_hook)
        # From now on, DDP's own broadcast would spoil what a forward has saved.
        self._options["init_sync"] = False
        self._hooks = [
            get_gradient_edge(p).node.register_hook(functools.partial(_note, self._ready, index))
            for index, p in enumerate(self._parameters)
        ]

    def _arm(self) -> bool:
        if any(p.requires_grad and p not in self._trained for p in self._module.parameters()):
            self._build()  # something was unfrozen
        if not self._parameters:
            return False
        with torch.enable_grad(), waiting("the reduction of gradients", self._timeout):
            self._ddp(None)
        self._ready.clear()
        return True

    def _finish(self) -> None:
        """Release the parameters that backward did not reach, which completes the reduction."""
        used = [p.grad is not None for p in self._parameters]
        flags = self._holder.used
        flags.grad = torch.ones_like(flags) if all(used) else torch.tensor(used).to(flags)
        late = [p for index, p in enumerate(self._parameters) if index not in self._ready]
        frozen = [p for p in late if not p.requires_grad]
        with torch.enable_grad(), waiting("the reduction of gradients", self._timeout):
            for parameter in frozen:
                parameter.requires_grad_(True)
            _Touch.apply(*late, flags).backward()
            for parameter in frozen:
                parameter.requires_grad_(False)
        if not all(used):
            for parameter, anywhere in zip(self._parameters, flags.grad.tolist(), strict=True):
                if not anywhere:
                    parameter.grad = None
        if self._share_buffers:
            copy_from_main(self._module.buffers(), self._collectives, self._device)
        self._owed = False


def _note(ready: set[int], index: int, *_: Any) -> None:
    ready.add(index)


def _forget_shape(parameter: Tensor) -> None:
    """Autograd's node for a parameter keeps its old shape until it sees another dtype."""
    values = parameter.data
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values
