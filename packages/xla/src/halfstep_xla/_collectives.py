"""Collectives between XLA replicas.

Device tensors are summed on the device. All else is read by the host anyway, so it goes over gloo,
where a new shape costs no compile and a wait can time out. Without gloo, as under
`torch_xla.launch`, it uses the device too. XLA's CPU device cannot sum, and uses gloo alone.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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
        self.on_device = replicas > 1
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
        summable = self.on_device and tensor.device.type == "xla" and tensor.is_floating_point()
        if self._host and not summable:
            return self._host.all_reduce(_flushed(tensor), op)
        mine = tensor.detach().to(torch_xla.device())
        with _graph_of_its_own():
            result = xm.all_reduce(_OPS[op], mine)
        return (result / self.world_size if op == "mean" else result).to(tensor.device)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if self._host:
            return self._host.all_gather(_flushed(tensor))
        row = tensor.detach().to(torch_xla.device()).unsqueeze(0)
        with _graph_of_its_own():
            # To pin the layout, torch-xla would pad by rank, and each rank's graph would differ.
            rows = xm.all_gather(row, dim=0, pin_layout=False)
        return rows.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self._host:
            return self._host.broadcast(_flushed(tensor), source)
        if not (tensor.is_floating_point() or tensor.dtype is torch.uint8):
            return self.all_gather(tensor)[source]  # Neuron would sum them in fp32
        # torch-xla's own broadcast multiplies by zero, which spreads any rank's NaN.
        return self.all_reduce(tensor if self.rank == source else torch.zeros_like(tensor))

    def barrier(self) -> None:
        flush(wait=True)
        if self._host:
            self._host.barrier()
        else:  # the "xla" process group's barrier does nothing
            self.all_reduce(torch.zeros(1, device="cpu"))

    def close(self) -> None:
        if self._host:
            self._host.close()


class XlaReducer(MeanReducer):
    def __init__(self, module: nn.Module, collectives: Any, device: torch.device) -> None:
        MeanReducer(module.buffers(), collectives, device)  # to start them equal
        super().__init__(module.parameters(), collectives, device)
        flush(wait=False)  # or the copies would become part of the first step's graph

    def average(self) -> None:
        if not self.collectives.on_device:  # type: ignore[attr-defined]
            super().average()
        elif gradients := [p.grad for p in self.parameters if p.grad is not None]:
            scale = 1 / self.collectives.world_size
            megabytes = int(os.environ.get("ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB") or 0)
            with _graph_of_its_own():
                if megabytes > 0:
                    xm.all_reduce_bucketized_gradients(gradients, scale, None, True, megabytes)
                else:
                    xm.all_reduce(xm.REDUCE_SUM, gradients, scale=scale)


@contextmanager
def _graph_of_its_own() -> Iterator[None]:
    """For a collective on the device.

    The ranks' graphs before it may differ, as with a short batch, and Neuron fails unless those
    with a collective are equal. Left waiting after it, it would run on whichever rank reads first.
    """
    flush(wait=False)
    yield
    flush(wait=False)


def _flushed(tensor: Tensor) -> Tensor:
    """Cut the graph before the host reads, or the work behind the tensor would run twice."""
    if tensor.device.type == "xla":
        flush(wait=False)
    return tensor
