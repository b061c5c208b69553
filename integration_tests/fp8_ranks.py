"""What each rank does in test_fp8_ranks.py."""

import copy
import functools
import pickle

import pytest
import torch
from fp8_helpers import backends_for, mlp
from torch import nn

import halfstep
from halfstep.testing import run_checks


def batch_of(rank, micro_batch):
    generator = torch.Generator().manual_seed(2 * rank + micro_batch)
    return torch.randn(1 + 16 * rank + 5 * micro_batch, 32, generator=generator) * (1 + rank)


def loss_of(model, batch):
    return model(batch).sub(batch).square().sum(-1).mean()


def flat(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return nn.utils.parameters_to_vector(whole).detach()


def update(backend, shard):
    rt, model = halfstep.Runtime(backend, accumulate=2, shard=shard), mlp(32)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    for micro_batch in range(2):
        batch = batch_of(rt.rank, micro_batch)
        rt.backward(loss_of(model, batch), weight=len(batch))
        optimizer.step()
        optimizer.zero_grad()
    return flat(model) - flat(mlp(32))


def input_scale(backend):
    model = backend.place(mlp(32))
    with backend.autocast():
        model(torch.full((32,), 1.0 + backend.collectives.rank))
    return backend.state_dict()["fp8_scales"]["0.0"]["forward_scale"][0].item()


def work():
    results = {"updates": {}, "checks": []}
    job = halfstep.get_backend("cpu-bf16").collectives
    for recipe in "tensorwise", "delayed":
        with backends_for(recipe) as make:
            for shard in False, True:
                results["updates"][recipe, shard] = update(make(), shard)
            # The suite's gradients jump elevenfold between passes, and delayed scales lag behind.
            headroom = {"margin": 4} if recipe == "delayed" else {}
            results["checks"] += run_checks(functools.partial(make, **headroom))

    alone = [torch.distributed.new_group([rank]) for rank in range(2)][job.rank]
    with backends_for("delayed") as make:
        backend = make(amax_reduction_group=alone)
        results["scales"] = {
            "world": input_scale(make()),
            "no reduction": input_scale(make(reduce_amax=False)),
            "own group": input_scale(copy.deepcopy(backend)),
        }
        with pytest.warns(UserWarning, match="amax_reduction_group"):
            pickle.dumps(backend)
    return results
