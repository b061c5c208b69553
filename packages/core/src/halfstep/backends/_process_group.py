"""The collectives of torch.distributed."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep._errors import HalfstepError
from halfstep._protocols import ReduceOp
from halfstep._ranks import calls, group
from halfstep._ranks.faults import waiting
from halfstep._ranks.side_group import side_group
from halfstep._ranks.threads import take_core_share

_OPS = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX"}
# What every transport can carry. Other dtypes travel as bytes.
_CARRIED = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8)


class ProcessGroupCollectives:
    """`Collectives` on the default process group, which it opens if a launcher asks for one.

    `group_backend` names the transport, such as "gloo". `timeout` is in seconds. Sums of integers
    and bools are int64, and their means are floats. A copy uses the group but never closes it.
    """

    views_as_bytes = True

    def __init__(
        self, group_backend: str, device: torch.device | str, timeout: float | None = None
    ) -> None:
        if timeout is not None and not (
            isinstance(timeout, (int, float)) and 0 < timeout < math.inf
        ):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.device = torch.device(device)
        self.timeout = timeout
        group.hold(self, group_backend, self.device, timeout)
        self._find_place()
        if self.world_size > 1 and self.device.type == "cpu":
            take_core_share(int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size)))

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        if op not in _OPS:
            raise ValueError(f"Unknown reduction {op!r}. Choose from {', '.join(_OPS)}.")
        exact = not (tensor.is_floating_point() or tensor.is_complex())
        if exact:
            dtype = torch.int64
        elif op == "mean" and tensor.itemsize < 4:
            dtype = torch.float32  # The sum can overflow where the mean does not.
        else:
            dtype = tensor.dtype
        result = tensor.detach().to(
            self.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
        if self._joined:
            with self._waiting("all_reduce", result, op):
                dist.all_reduce(result, getattr(dist.ReduceOp, _OPS[op]))
        if op == "mean":
            result = result / self.world_size
        keeps_dtype = not exact or op in ("min", "max")
        return result.to(tensor.device, tensor.dtype if keeps_dtype else result.dtype)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if not self._joined:
            return tensor.detach().unsqueeze(0).clone()
        mine = self._outgoing(tensor)
        result = mine.new_empty(self.world_size, len(mine))
        with self._waiting("all_gather", mine):
            dist.all_gather(list(result), mine)
        return _incoming(result, tensor, (self.world_size, *tensor.shape))

    def all_gather_on_host(self, message: Tensor) -> Tensor:
        if self.device.type != "cpu" and self.world_size > 1:
            with self._waiting("all_gather", message, "host"):
                if (side := side_group(self.device, self.timeout)) is not None:
                    result = message.new_empty(self.world_size, len(message))
                    dist.all_gather(list(result), message, group=side)
                    return result
        return self.all_gather(message)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if not 0 <= source < self.world_size:
            raise ValueError(f"source must be a rank from 0 to {self.world_size - 1}: {source}.")
        if not self._joined:
            return tensor.detach().clone()
        result = self._outgoing(tensor)
        with self._waiting("broadcast", result, f"source={source}"):
            dist.broadcast(result, source)
        return _incoming(result, tensor, tensor.shape)

    def barrier(self) -> None:
        if self._joined:
            on_host = self.device.type == "cpu" or self.device.index is None
            with self._waiting("barrier"):
                dist.barrier(device_ids=None if on_host else [self.device.index])

    def close(self) -> None:
        group.release(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be opened in another job, or in none.
        vars(self).update(state)
        self._find_place()

    def _find_place(self) -> None:
        self._joined = group.exists()
        self.rank = dist.get_rank() if self._joined else 0
        self.world_size = dist.get_world_size() if self._joined else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank)) if self._joined else 0

    def _waiting(self, operation: str, load: Tensor | None = None, option: str = "") -> Any:
        if not dist.is_initialized():
            raise HalfstepError(f"Cannot run {operation}: the process group has been closed.")
        calls.check(f"{operation}({option})" if option else operation, load, self.timeout)
        return waiting(operation, self.timeout)

    def _outgoing(self, tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        return copy.view(-1) if copy.dtype in _CARRIED else copy.view(-1).view(torch.uint8)


def _incoming(flat: Tensor, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not like.numel():
        return like.new_empty(shape)
    return flat.view(like.dtype).view(shape).to(like.device)
