"""Which part of a tensor this rank holds."""

import math
import sys
from typing import Any, cast

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes a second, and none can exist until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor, once its values have arrived."""
    with torch.no_grad():  # or to_local takes a view, which a subclass may lack
        local: Any = tensor.to_local() if is_sharded(tensor) else tensor
    module = sys.modules.get("torch.distributed._functional_collectives")
    pending = module is not None and isinstance(local, module.AsyncCollectiveTensor)
    return cast(Tensor, local.wait() if pending else local)


def own_slices(tensor: Any) -> tuple[slice, ...]:
    """The box of the whole tensor that `local_part` holds: `whole[own_slices(tensor)]`.

    Each slice has a start and a stop. A ValueError says that the local part is no such box.
    """
    box = [range(size) for size in tensor.shape]
    if is_sharded(tensor):
        mesh, placements = tensor.device_mesh, tensor.placements
        coordinate = mesh.get_coordinate()
        if coordinate is None or any(each.is_partial() for each in placements):
            raise _no_box(tensor)
        cuts = {axis: each for axis, each in enumerate(placements) if not each.is_replicate()}
        # A strided shard, as FSDP2 makes of a tensor-parallel one, is cut after those that follow.
        strided = [axis for axis in cuts if hasattr(cuts[axis], "split_factor")]
        for axis in [axis for axis in cuts if axis not in strided] + strided[::-1]:
            dim = cuts[axis].dim
            later = [mesh.size(a) for a in cuts if a > axis and cuts[a].dim == dim]
            if axis in strided and cuts[axis].split_factor != math.prod(later):
                raise _no_box(tensor)
            chunk = -(-len(box[dim]) // mesh.size(axis))
            box[dim] = box[dim][chunk * coordinate[axis] :][:chunk]
        shape = local_part(tensor).shape
        if tuple(map(len, box)) != shape and (shape.numel() or all(box)):
            raise _no_box(tensor)
    return tuple(slice(each.start, each.stop) for each in box)


def _no_box(tensor: Any) -> ValueError:
    return ValueError(
        f"This rank's part of a DTensor with placements {tensor.placements} is no block of the "
        "whole tensor. Redistribute it to Shard or Replicate placements."
    )
