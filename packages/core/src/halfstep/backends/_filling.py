"""Takes the values out of a model, so that it can be sharded empty, and fills the shards."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._protocols import Collectives
from halfstep._shards import is_sharded, local_part, own_slices
from halfstep.backends._repair import adopt

_BLOCK_BYTES_ON_CPU, _BLOCK_BYTES = 2**19, 2**25


def is_ordinary(parameter: Tensor) -> bool:
    """Whole and dense, and of no class that gives its memory another meaning."""
    return type(parameter) is nn.Parameter and parameter.layout is torch.strided


def empty_out(module: nn.Module, but: Collection[Tensor] = frozenset()) -> dict[str, Tensor]:
    """Put meta parameters in place of the ordinary ones, and return those by name."""
    taken: dict[str, Tensor] = {
        name: p for name, p in module.named_parameters() if is_ordinary(p) and p not in but
    }
    adopt(module, {p: meta_twin(p) for p in taken.values()})
    return taken


def put_back(module: nn.Module, taken: Mapping[str, Tensor]) -> None:
    adopt(module, {module.get_parameter(name): p for name, p in taken.items()})


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def meta_twin(parameter: Tensor) -> nn.Parameter:
    twin = nn.Parameter(meta_like(parameter), parameter.requires_grad)
    vars(twin).update(vars(parameter))
    return twin


def allocate(module: nn.Module, device: torch.device) -> None:
    """Give memory to the tensors on the meta device. A sharded one gets it for its shard alone."""
    made: dict[Tensor, Tensor] = {}
    for layer in module.modules():
        tables: Iterable[Any] = layer._parameters, layer._buffers
        for table in tables:
            for name, old in table.items():
                if old is not None and old.is_meta:
                    table[name] = made[old] if old in made else _allocated(old, device)
                    made[old] = table[name]


def _allocated(old: Tensor, device: torch.device) -> Tensor:
    new = torch.empty_like(old, device=device)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
        if not is_sharded(old):
            vars(new).update(vars(old))
    return new


@torch.no_grad()
def fill(target: Tensor, whole: Tensor) -> None:
    local = local_part(target)
    if local.numel():
        local.copy_(whole[own_slices(target)])


@torch.no_grad()
def fill_from_main(target: Tensor, whole: Tensor, collectives: Collectives) -> None:
    """From rank 0's `whole`, a block of rows at a time. The other ranks' is not read."""
    local, box = local_part(target), own_slices(target)
    if not box:
        local, whole, box = local[None], whole[None], (slice(0, 1),)
    if not whole.numel():
        return
    room = _BLOCK_BYTES_ON_CPU if local.is_cpu else _BLOCK_BYTES
    own, step = box[0], max(1, room // (whole[0].numel() * local.itemsize))
    for start in range(0, len(whole), step):
        block = whole[start : start + step]
        if collectives.rank:
            block = torch.zeros(block.shape, dtype=local.dtype, device=local.device)
        block = collectives.broadcast(block.to(local.device, local.dtype))
        first, stop = max(start, own.start), min(start + step, own.stop)
        if first < stop and local.numel():
            rows = block[(slice(first - start, stop - start), *box[1:])]
            local[first - own.start : stop - own.start] = rows
