"""Arithmetic on lists of gradients, whether dense, sparse or sharded."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from halfstep._protocols import Collectives

Number = float | Tensor
"""A float on the host, or a 0-d tensor that stays on the device."""

_SMALL = 4096


class Gradients:
    """The gradients in some slots, as plain tensors that share their memory."""

    def __init__(self, slots: Iterable[Any]) -> None:
        self.whole: list[Tensor] = []
        self.shards: list[Tensor] = []
        for slot in slots:
            gradient = slot.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                # Repeated indices must be summed before a norm or a clamp means anything.
                slot.grad = gradient = gradient.coalesce()
                self.whole.append(gradient._values())
            elif type(gradient) is Tensor or not hasattr(gradient, "to_local"):
                self.whole.append(gradient)
            else:
                self.shards.append(gradient.to_local())

    @property
    def local(self) -> list[Tensor]:
        return self.whole + self.shards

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
        return share + norm(self.shards, device).square() if self.shards else share

    def global_norm(self, device: torch.device, ranks: "Collectives", order: float) -> Tensor:
        if not self.shards:
            return norm(self.whole, device, order)
        shards = ranks.all_gather(norm(self.shards, device, order))
        return norm([shards, *self.whole], device, order)


def norm(tensors: list[Tensor], device: torch.device, order: float = 2.0) -> Tensor:
    """The norm of all the tensors' elements, in fp32. It is finite only if they all are."""
    if math.isinf(order):
        tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros((), device=device)
    if tensors[0].is_cpu:
        # The CPU has no fused kernel for a list, and for a small tensor the call is all the cost.
        small = [tensor for tensor in tensors if tensor.numel() <= _SMALL]
        if len(small) > 1:
            large = [t for t in tensors if t.numel() > _SMALL] if len(small) < len(tensors) else []
            tensors = [*large, torch._utils._flatten_dense_tensors(small)]
    if len(tensors) > 1:
        parts = torch._foreach_norm(tensors, order)
        tensors = [torch.stack([p if p.device == device else p.to(device) for p in parts])]
    total = torch.linalg.vector_norm(tensors[0], order)
    if total.requires_grad or total.dtype is not torch.float32 or total.device != device:
        return total.detach().to(device, torch.float32)
    return total
