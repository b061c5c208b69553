"""Which part of a tensor this rank holds."""

import itertools
import math
import sys
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

Box = tuple[slice, ...]
"""A block of a tensor: one slice for each dimension, with a start and a stop."""


class Grid(NamedTuple):
    """A tensor cut into boxes."""

    edges: list[list[int]]
    """For each dimension, where its parts begin, and last its size."""
    ranks: list[int]
    """Who holds each box."""

    def boxes(self) -> list[Box]:
        spans = ([slice(*pair) for pair in itertools.pairwise(each)] for each in self.edges)
        return list(itertools.product(*spans))


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes a second, and none can exist until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def own_class(module: object) -> type:
    """The class that it had before FSDP2 gave it another."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return next(each for each in type(module).__mro__ if not issubclass(each, fsdp))


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor, once its values have arrived."""
    if type(tensor) in (Tensor, nn.Parameter):  # Each update asks this of every parameter.
        return cast(Tensor, tensor)
    if is_sharded(tensor):
        with torch.no_grad():  # or to_local takes a view, which a subclass may lack
            tensor = tensor.to_local()
    module = sys.modules.get("torch.distributed._functional_collectives")
    pending = module is not None and isinstance(tensor, module.AsyncCollectiveTensor)
    return cast(Tensor, tensor.wait() if pending else tensor)


def plain_part(tensor: Tensor) -> Tensor:
    """`local_part`, out of a wrapper that only changes how FSDP2 gathers it, as fp8's does."""
    local: Any = local_part(tensor)
    if hasattr(local, "fsdp_pre_all_gather") and hasattr(local, "__tensor_flatten__"):
        inner, *others = (getattr(local, name) for name in local.__tensor_flatten__()[0])
        if not others and (inner.shape, inner.dtype) == (local.shape, local.dtype):
            return cast(Tensor, inner)
    return cast(Tensor, local)


def placed_like(local: Tensor, like: Any) -> Tensor:
    """The tensor of which this rank holds `local`, if it is cut as `like` is."""
    if not is_sharded(like):
        return local
    spread = like.device_mesh, like.placements
    whole = sys.modules["torch.distributed.tensor"].DTensor
    return cast(Tensor, whole.from_local(local, *spread, shape=like.shape, stride=like.stride()))


def own_slices(tensor: Any) -> Box:
    """The box of the whole tensor that `local_part` holds: `whole[own_slices(tensor)]`.

    A ValueError says that the local part is no such box.
    """
    box = [range(size) for size in tensor.shape]
    if is_sharded(tensor):
        mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
        for dim, axes in enumerate(_cutting_axes(tensor)):
            for axis in axes:
                box[dim] = _chunk(box[dim], mesh.size(axis), coordinate[axis])
        shape = local_part(tensor).shape
        if tuple(map(len, box)) != shape and (shape.numel() or all(box)):
            raise _no_box(tensor)
    return tuple(slice(each.start, each.stop) for each in box)


def grid_of(tensor: Any) -> Grid:
    """How a DTensor is cut, and the first of the ranks that hold each box."""
    mesh, by_dim = tensor.device_mesh, _cutting_axes(tensor)
    edges = []
    for size, axes in zip(tensor.shape, by_dim, strict=True):
        spans = [range(size)]
        for count in map(mesh.size, axes):
            spans = [_chunk(span, count, index) for span in spans for index in range(count)]
        edges.append([0, *itertools.accumulate(map(len, spans))])
    cutting = list(itertools.chain(*by_dim))
    copying = [axis for axis in range(mesh.ndim) if axis not in cutting]
    ranks = mesh.mesh.permute(copying + cutting)[(0,) * len(copying)]
    return Grid(edges, ranks.flatten().tolist())


def _cutting_axes(tensor: Any) -> list[list[int]]:
    """For each dimension, the axes of the mesh that cut it, in the order in which they do."""
    mesh = tensor.device_mesh
    by_dim: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_partial() or mesh.get_coordinate() is None:
            raise _no_box(tensor)
        if placement.is_replicate():
            continue
        later = by_dim[placement.dim]
        # A strided shard, as FSDP2 makes of a tensor-parallel one, is cut after the later axes.
        factor = getattr(placement, "split_factor", 1)
        if factor not in (1, math.prod(map(mesh.size, later))):
            raise _no_box(tensor)
        later.insert(0 if factor == 1 else len(later), axis)
    return by_dim


def _chunk(span: range, count: int, index: int) -> range:
    size = -(-len(span) // count)
    return span[size * index :][:size]


def _no_box(tensor: Any) -> ValueError:
    return ValueError(
        f"This rank's part of a DTensor with placements {tensor.placements} is no block of the "
        "whole tensor. Redistribute it to Shard or Replicate placements."
    )
