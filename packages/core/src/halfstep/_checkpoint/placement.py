"""Puts stored tensors where their live counterparts are, whole or as this rank's shard."""

from typing import Any

import torch
from torch import Tensor

from halfstep._checkpoint.subclasses import StoredSubclass, is_wrapper
from halfstep._checkpoint.tensor_files import Stored
from halfstep._shards import is_sharded


def is_split_by_rows(tensor: Any) -> bool:
    """Whether joining all ranks' shards, in rank order, gives this DTensor."""
    from torch.distributed.tensor import Shard

    ranks = list(range(torch.distributed.get_world_size()))
    return tensor.placements == (Shard(0),) and tensor.device_mesh.mesh.tolist() == ranks


def read_shard(stored: Stored, like: Any) -> Tensor:
    """A DTensor that is spread like `like`, without any communication."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    mesh = like.device_mesh
    if is_split_by_rows(like) and stored.shape[:1] == like.shape[:1]:
        count = stored.shape[0]
        chunk = -(-count // mesh.size())
        start = min(chunk * mesh.get_local_rank(), count)
        local = stored.read(range(start, min(start + chunk, count))).to(like.device)
        stride = torch.empty(stored.shape, device="meta").stride()
        return DTensor.from_local(local, mesh, like.placements, shape=stored.shape, stride=stride)
    if isinstance(stored, StoredSubclass):
        raise stored.cannot_be_cut()
    placements = like.placements if stored.shape == like.shape else [Replicate()] * mesh.ndim
    return distribute_tensor(stored.read().to(like.device), mesh, placements, src_data_rank=None)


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
