"""`own_slices` names the block that each rank holds, on every mesh."""

import itertools

import pytest
import torch
from torch import nn

import halfstep
from halfstep._shards import local_part, own_slices


def check_boxes():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    rt = halfstep.Runtime("cpu-bf16")
    torch.manual_seed(0)

    def check(tensor, whole):
        assert torch.equal(local_part(tensor).flatten(), whole[own_slices(tensor)].flatten())

    for sizes in (1, 2, 2), (2, 2, 1), (2, 1, 2), (1, 4, 1):
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard", "tensor"))
        for shape in (8, 4), (5, 3), (1, 2):
            whole = torch.randn(shape)
            for placements in itertools.product((Replicate(), Shard(0), Shard(1)), repeat=3):
                check(distribute_tensor(whole, mesh, placements, src_data_rank=None), whole)
        for width, data in itertools.product((8, 6, 2), ("shard", ("replicate", "shard"))):
            model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 5), nn.Linear(5, 1))
            wholes = [parameter.detach().clone() for parameter in model.parameters()]
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            fully_shard(parallelize_module(model, mesh["tensor"], plan), mesh=mesh[data])
            for parameter, whole in zip(model.parameters(), wholes, strict=True):
                check(parameter, whole)
                # Where shards of shards are uneven, the full_tensor of torch 2.8 is wrong.
                assert width != 8 or torch.equal(parameter.full_tensor(), whole)
    with pytest.raises(ValueError, match="no block"):
        own_slices(DTensor.from_local(torch.ones(2), mesh["shard"], [Partial()]))
    rt.close()


def test_each_rank_knows_its_block():
    assert own_slices(torch.ones(2, 3)) == (slice(0, 2), slice(0, 3))
    halfstep.launch(check_boxes, 4)
