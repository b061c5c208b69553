"""Collectives between XLA replicas.

Sums of device tensors stay in the graph. All else is read by the host anyway, so it goes over gloo,
where a new shape costs no compile and a wait can time out. Without gloo, as under
`torch_xla.launch`, it uses the device too. XLA's CPU device cannot sum, and uses gloo alone.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor, nn

from halfstep import BackendUnavailableError
from halfstep.backends import MeanReducer, ProcessGroupCollectives
from halfstep_xla._runtime import flush

_OPS = {"sum": xm.REDUCE_SUM, "mean": xm.REDUCE_SUM, "min": xm.REDUCE_MIN, "max": xm.REDUCE_MAX}


class XlaCollectives:
    def __init__(self, timeout: float | None) -> None:
        replicas = 1 if xr.is_spmd() else xr.world_size()
        self.in_graph = replicas > 1
        self._host: ProcessGroupCollectives | None = None
        if not dist.is_initialized() or "gloo" in dist.get_backend():
            host = ProcessGroupCollectives("gloo", "cpu", timeout)
            if host.world_size == replicas or (xr.device_type() == "CPU" and replicas == 1):
                self._host = host
            elif host.world_size > 1:
                raise BackendUnavailableError(
                    f"The job has {host.world_size} processes, but XLA sees {replicas} replicas. "
                    "Start one process per device, and make the Runtime before any XLA tensor."
                )
        self.rank: int = self._host.rank if self._host else xr.global_ordinal()
        self.local_rank: int = self._host.local_rank if self._host else xr.local_ordinal()
        self.world_size: int = self._host.world_size if self._host else replicas

    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Tensor:
        if op not in _OPS:
            raise ValueError(f"Unknown reduction {op!r}. Choose from {', '.join(_OPS)}.")
        if self.world_size == 1 and tensor.is_floating_point():
            return tensor.detach().clone()
        summable = self.in_graph and tensor.device.type == "xla" and tensor.is_floating_point()
        if self._host and not summable:
            return self._host.all_reduce(_settled(tensor), op)
        result = xm.all_reduce(_OPS[op], tensor.detach().to(torch_xla.device()))
        return (result / self.world_size if op == "mean" else result).to(tensor.device)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if self._host:
            return self._host.all_gather(_settled(tensor))
        row = tensor.detach().to(torch_xla.device()).unsqueeze(0)
        return xm.all_gather(row, dim=0, pin_layout=False).to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self._host:
            return self._host.broadcast(_settled(tensor), source)
        # torch-xla's own broadcast multiplies and sums, which spreads any rank's NaN.
        return self.all_gather(tensor)[source]

    def barrier(self) -> None:
        flush(wait=True)
        if self._host:
            self._host.barrier()
        else:
            xm.rendezvous("halfstep")  # the "xla" process group's barrier does nothing

    def close(self) -> None:
        if self._host:
            self._host.close()


class XlaReducer(MeanReducer):
    def __init__(self, module: nn.Module, collectives: Any, device: torch.device) -> None:
        MeanReducer(module.buffers(), collectives, device)  # to start them equal
        super().__init__(module.parameters(), collectives, device)

    def average(self) -> None:
        if not self.collectives.in_graph:  # type: ignore[attr-defined]
            super().average()
        elif gradients := [p.grad for p in self.parameters if p.grad is not None]:
            xm.all_reduce(xm.REDUCE_SUM, gradients, scale=1 / self.collectives.world_size)


def _settled(tensor: Tensor) -> Tensor:
    """Cut the graph before the host reads, or the work behind the tensor would run twice."""
    if tensor.device.type == "xla":
        flush(wait=False)
    return tensor
