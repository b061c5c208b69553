"""Has FSDP2 gather a Linear's weight in fp8.

FSDP2 looks for two functions on a shard. torchao would supply them by a tensor subclass, which
optimizers, checkpoints and every other reader of a weight would then have to know. Here they are
attributes of the plain shard, and the gathered weight is widened again. torchao's cast in the
forward then finds the same maximum, and gives back the fp8 values that travelled.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from halfstep_cuda_fp8._shards import local_part

_FP8 = torch.float8_e4m3fn


def gather_in_fp8(weight: Any) -> None:
    """A weight whose rows do not divide evenly is left alone: FSDP2 replaces its padded shard."""
    cuts = zip(weight.device_mesh.shape, weight.placements, strict=True)
    if weight.shape[0] % math.prod(n for n, cut in cuts if getattr(cut, "dim", None) == 0) == 0:
        vars(local_part(weight)).update(fsdp_pre_all_gather=_narrow, fsdp_post_all_gather=_widen)


@torch.no_grad()
def _narrow(mesh: Any, size: Any, stride: Any, layer: Any, policy: Any) -> tuple[Any, Tensor]:
    weight = layer.weight
    shard = local_part(weight)
    largest = torch.linalg.vector_norm(shard, math.inf).float().reshape(1)
    for dimension, cut in enumerate(weight.placements):
        if not cut.is_replicate():
            dist.all_reduce(largest, dist.ReduceOp.MAX, weight.device_mesh.get_group(dimension))
    scale = amax_to_scale(largest, _FP8)
    # As bytes, since not every transport knows float8.
    return (to_fp8_saturated(shard * scale, _FP8).view(torch.uint8),), scale


@torch.no_grad()
def _widen(
    gathered: tuple[Tensor], scale: Tensor, dtype: torch.dtype, *, out: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    (codes,) = gathered
    # Through .data, as a backward awaits the weight that its forward saved.
    whole = torch.empty_like(codes, dtype=dtype) if out is None else local_part(out).data
    whole.copy_(codes.view(_FP8)).div_(scale)
    if scale.is_cuda:  # It was made on FSDP2's stream, which could reuse its memory too early.
        scale.record_stream(torch.cuda.current_stream())
    codes.untyped_storage().resize_(0)  # FSDP2 would keep them for as long as the weight.
    return whole, [whole]
