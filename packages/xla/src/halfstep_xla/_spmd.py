"""SPMD: one program over all of the host's devices, in which the compiler adds the collectives."""

from typing import Any

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def split_batch(tensor: Tensor) -> Tensor:
    if tensor.ndim and len(tensor) >= xr.global_runtime_device_count():
        _split(tensor, 0)
    return tensor


def shard_parameters(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.ndim:
            _split(parameter, max(range(parameter.ndim), key=parameter.size))


class ShardsJoinedOnHost(TorchFunctionMode):
    """To read a split tensor, torch-xla would compile a program that joins it, every time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = func is Tensor.cpu or (func is Tensor.to and args[1:2] == ("cpu",))
        if leaves and _is_at_rest_in_shards(args[0]):
            args = _joined(args[0]), *args[1:]
        return func(*args, **kwargs or {})


def _is_at_rest_in_shards(tensor: Tensor) -> bool:
    return (
        tensor.device.type == "xla"
        and not torch_xla._XLAC._check_tensor_need_materialization([tensor])[0]
        and "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor)
    )


def _joined(tensor: Tensor) -> Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for shard in xs.XLAShardedTensor(tensor).local_shards:
        part = whole[tuple(shard.indices)]
        part.copy_(shard.data[tuple(map(slice, part.shape))])  # without its padding
    return whole


def _split(tensor: Tensor, dimension: int) -> None:
    count = xr.global_runtime_device_count()
    mesh = xs.Mesh(list(range(count)), (count,), ("data",))
    xs.mark_sharding(
        tensor, mesh, tuple("data" if d == dimension else None for d in range(tensor.ndim))
    )
