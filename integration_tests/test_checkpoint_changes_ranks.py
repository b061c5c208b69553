"""On two ranks, saving disturbs nothing, and what the run changed on its way comes back."""

import pytest
import torch
from checkpoint_helpers import assert_same
from loader_helpers import Host
from torch import nn

import halfstep


def train(shard, steps, between=lambda rt, model, step: None, resume=None):
    rt = halfstep.Runtime(Host(), accumulate=2, shard=shard)
    rt.seed(0, per_rank=True)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].requires_grad_(False)
    model, optimizer = rt.prepare(model, torch.optim.Adam(model[1:].parameters(), 0.1))
    if resume:
        rt.load(resume)
    for step in steps:
        if step == 2:
            optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters())})
            model[1].requires_grad_(False)
        loss = model(torch.randn(2, 3)).square().mean()
        between(rt, model, None)
        rt.backward(loss)
        between(rt, model, None)
        optimizer.step()
        optimizer.zero_grad()
        between(rt, model, step)
    return [p.detach() for p in model.parameters()]


def compare(shard, folder):
    def write(rt, model, step):
        rt.export(model, folder / "model.safetensors")
        rt.save(folder / str(step), keep=1)

    expected = train(shard, range(6))
    assert_same(train(shard, range(6), write), expected)
    assert_same(train(shard, range(5, 6), resume=folder / "4"), expected)


@pytest.mark.parametrize("shard", [False, True])
def test_saves_anywhere_change_nothing_and_unfreezing_resumes(tmp_path, shard):
    halfstep.launch(compare, 2, (shard, tmp_path))
