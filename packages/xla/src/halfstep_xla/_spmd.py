"""SPMD: one program over all of the host's devices, in which the compiler adds the collectives."""

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn


def split_batch(tensor: Tensor) -> Tensor:
    if tensor.ndim and len(tensor) >= xr.global_runtime_device_count():
        _split(tensor, 0)
    return tensor


def shard_parameters(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.ndim:
            _split(parameter, max(range(parameter.ndim), key=parameter.size))


def _split(tensor: Tensor, dimension: int) -> None:
    count = xr.global_runtime_device_count()
    mesh = xs.Mesh(list(range(count)), (count,), ("data",))
    xs.mark_sharding(
        tensor, mesh, tuple("data" if d == dimension else None for d in range(tensor.ndim))
    )
