"""Puts stored tensors where their live counterparts are, whole or as this rank's shard."""

from typing import Any

import torch
from torch import Tensor

from halfstep._checkpoint.subclasses import is_wrapper
from halfstep._checkpoint.tensor_files import Stored
from halfstep._shards import is_sharded, own_slices


def read_shard(stored: Stored, like: Any) -> Tensor:
    """A DTensor that is cut like `like`, in the dimensions of equal size. Nothing is sent."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    mesh = like.device_mesh
    alike = [dim for dim, size in enumerate(stored.shape) if like.shape[dim : dim + 1] == (size,)]
    try:
        own = own_slices(like)
    except ValueError:
        placements = like.placements if stored.shape == like.shape else [Replicate()] * mesh.ndim
        return distribute_tensor(
            stored.read().to(like.device), mesh, placements, src_data_rank=None
        )
    box = tuple(own[d] if d in alike else slice(0, size) for d, size in enumerate(stored.shape))
    placements = [p if getattr(p, "dim", None) in alike else Replicate() for p in like.placements]
    stride = torch.empty(stored.shape, device="meta").stride()
    local = stored.read(box).to(like.device)
    return DTensor.from_local(local, mesh, placements, shape=stored.shape, stride=stride)


def read_like(stored: Stored, like: Any, device: torch.device) -> Tensor:
    """Read to where `like` is. Without one, to `device` if the tensor was saved from a device."""
    if is_sharded(like):
        return read_shard(stored, like)
    if isinstance(like, Tensor) and not torch.nn.parameter.is_lazy(like):
        return place_like(stored.read(), like)
    return stored.read().to(device if stored.on_device else "cpu")


def place_like(tensor: Tensor, like: Tensor) -> Tensor:
    alike = all(getattr(tensor, key) == getattr(like, key) for key in ("layout", "dtype", "shape"))
    plain = not (like.is_sparse or is_wrapper(like) or is_wrapper(tensor))  # or copy_ would convert
    if alike and plain and not (like.is_cpu and like.is_contiguous()):
        # A clone keeps a lazy device's sharding, and strides, which fused optimizers rely on.
        return like.detach().clone().copy_(tensor)
    return tensor.to(like.device)
