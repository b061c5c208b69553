"""Arithmetic on lists of gradients, whether dense, sparse or sharded."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep._shards import is_sharded, local_part

if TYPE_CHECKING:
    from halfstep._protocols import Collectives

Number = float | Tensor
"""A float on the host, or a 0-d tensor that stays on the device."""

_SMALL, _LARGE, _ROWS_TO_WIDEN = 4096, 2**17, 256


class Gradients:
    """The gradients in some slots, as plain tensors that share their memory."""

    def __init__(self, slots: Iterable[Any]) -> None:
        self.whole: list[Tensor] = []
        self.shards: dict[int, list[Tensor]] = {}
        """By the number of different parts that the ranks hold. Each part may have replicas."""
        for slot in slots:
            gradient = slot.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                # Repeated indices must be summed before a norm or a clamp means anything.
                slot.grad = gradient = coalesced(gradient)
                self.whole.append(gradient._values())
            elif type(gradient) is Tensor or not is_sharded(gradient):
                self.whole.append(gradient)
            else:
                self.shards.setdefault(_parts(gradient), []).append(local_part(gradient))

    @property
    def local(self) -> list[Tensor]:
        return sum(self.shards.values(), self.whole)

    @torch.no_grad()
    def multiply(self, factor: Number) -> None:
        tensors = self.local
        if not tensors or (isinstance(factor, float) and factor == 1.0):
            return
        if isinstance(factor, Tensor) and any(t.device != factor.device for t in tensors):
            for tensor in tensors:
                tensor.mul_(factor.to(tensor.device))
        else:
            torch._foreach_mul_(tensors, factor)

    @torch.no_grad()
    def clamp(self, limit: float) -> None:
        for tensor in self.local:
            tensor.clamp_(-limit, limit)

    def square_share(self, device: torch.device, world_size: int) -> Tensor:
        """This rank's term of the squared norm: the ranks' terms add up to it."""
        share = norm(self.whole, device).square() / world_size
        for parts, shards in self.shards.items():
            share = share + norm(shards, device).square() * (parts / world_size)
        return share

    def global_norm(self, device: torch.device, ranks: "Collectives", order: float) -> Tensor:
        if not self.shards:
            return norm(self.whole, device, order)
        own = [
            norm(shards, device, order) * (parts / ranks.world_size) ** (1 / order)
            for parts, shards in self.shards.items()
        ]
        return norm([ranks.all_gather(norm(own, device, order)), *self.whole], device, order)


def coalesced(sparse: Tensor) -> Tensor:
    """Summed in fp32. In bf16, the total of a frequent row would stall after 256 equal terms."""
    if sparse.is_coalesced() or sparse.itemsize >= 4:
        return sparse.coalesce()
    return sparse.float().coalesce().to(sparse.dtype)


def _parts(sharded: Any) -> int:
    sizes = zip(sharded.device_mesh.shape, sharded.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def norm(tensors: list[Tensor], device: torch.device, order: float = 2.0) -> Tensor:
    """The norm of all the tensors' elements, in fp32. It is finite only if they all are."""
    if math.isinf(order):
        tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros((), device=device)
    if tensors[0].is_cpu:
        tensors = _condensed(tensors, order)
    whole = tensors[0] if len(tensors) == 1 else _norm_of_each(tensors, device, order)
    total = torch.linalg.vector_norm(whole, order, **_in_fp32(whole))
    if total.requires_grad or total.dtype is not torch.float32 or total.device != device:
        return total.detach().to(device, torch.float32)
    return total


def _norm_of_each(tensors: list[Tensor], device: torch.device, order: float) -> Tensor:
    parts: list[Tensor] = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype is dtype]
        parts += torch._foreach_norm(alike, order, **_in_fp32(alike[0]))
    return torch.stack([part if part.device == device else part.to(device) for part in parts])


def _in_fp32(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": torch.float32} if tensor.dtype.itemsize < 4 else {}


def _condensed(tensors: list[Tensor], order: float) -> list[Tensor]:
    """Tensors with the same norm, of sizes that suit the CPU.

    For a small tensor the call is all the cost. A large one is summed by one thread, in one fp32
    total that is 0.3% short after 40 million terms. Its rows have neither fault.
    """
    small = [tensor for tensor in tensors if tensor.numel() <= _SMALL]
    condensed = [torch._utils._flatten_dense_tensors(small)] if small else []
    if len(small) == len(tensors):
        return condensed
    for tensor in tensors:
        if tensor.numel() >= _LARGE and tensor.is_cpu and tensor.is_contiguous():
            condensed.append(_norms_of_rows(tensor.detach(), order))
        elif tensor.numel() > _SMALL:
            condensed.append(tensor)
    return condensed


def _norms_of_rows(tensor: Tensor, order: float) -> Tensor:
    """16-bit rows pass through a buffer, which stays in the cache."""
    whole, rest = tensor.view(-1).tensor_split([tensor.numel() // _SMALL * _SMALL])
    blocks: Iterable[Tensor] = [rows := whole.view(-1, _SMALL)]
    if _in_fp32(tensor):
        buffer = torch.empty_like(rows[:_ROWS_TO_WIDEN], dtype=torch.float32)
        blocks = (buffer[: len(block)].copy_(block) for block in rows.split(len(buffer)))
    return torch.cat([*(torch.linalg.vector_norm(b, order, dim=1) for b in blocks), rest.abs()])
