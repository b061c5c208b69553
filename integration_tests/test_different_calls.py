"""Ranks that fall out of step under shard=True get an error that names their calls."""

import time

import pytest
import torch
from loader_helpers import Host
from torch import nn
from torch.utils.data import DataLoader

import halfstep
from halfstep._ranks.forecast import Forecast

pytestmark = pytest.mark.ranks


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(4, 9)])

    def forward(self, head=0):
        return self.heads[head](torch.ones(2, 4)).sum()


def train(slip, folder):
    rt = halfstep.Runtime(Host(timeout=60), accumulate=2, shard={"wrap": "heads.*"})
    model = Branches()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for step, _ in enumerate(rt.prepare(DataLoader(range(16)))):
        slips = slip if (step, rt.rank) == (5, 1) else None
        if slips == "passed-over batch":
            continue
        if slips == "export":
            rt.export(model, folder / "model.safetensors")
        if slips == "barrier":
            rt.barrier()
        loss = model({"twin layer": 1, "wider layer": 2}.get(slips, 0))
        if slips == "extra forward":
            model()
        if slips == "gather":
            rt.gather(loss.detach())
        rt.backward(loss)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("slip", "call"),
    [
        ("passed-over batch", "(the loader|backward)"),
        ("extra forward", "the forward"),
        ("twin layer", "heads.1"),
        ("wider layer", "heads.2"),
        ("gather", "gather"),
        ("barrier", "barrier"),
        ("export", "export"),
    ],
)
def test_a_rank_that_slips_is_named_with_its_call(slip, call, tmp_path):
    message = rf"different calls: .*{call}[^;]* on rank 1"
    with pytest.raises(halfstep.HalfstepError, match=message):
        halfstep.launch(train, 2, (slip, tmp_path))


def test_a_steady_loop_is_foreseen_and_so_compares_nothing():
    window = ["forward", "backward"] * 3 + ["forward", "last backward", "reduce"]
    forecast, surprises = Forecast(), []
    for period in range(5):
        for call in window * 10 + ["gather"]:
            surprises += [period] * (forecast.next_call() != call)
            forecast.learn(call)
    assert set(surprises) == {0, 1}


@pytest.mark.parametrize(
    ("absence", "timeout", "message"),
    [(0, 60, "Lost contact with another rank during gather"), (3600, 3, "reached gather within")],
)
def test_a_rank_that_ends_or_hangs_is_not_awaited_for_ever(absence, timeout, message):
    def work():
        Host().collectives.close()  # Meet first, so that only the gather can run out of time.
        rt = halfstep.Runtime(Host(timeout=timeout), shard=True)
        rt.prepare(Branches())
        return time.sleep(absence) if rt.rank else rt.gather(1)

    with pytest.raises(halfstep.HalfstepError, match=message):
        halfstep.launch(work, 2)


def test_ranks_in_different_exchanges_all_raise_and_go_on():
    def work():
        rt = halfstep.Runtime(Host(), shard=True)
        model = rt.prepare(Branches())
        with pytest.raises(ValueError, match="different calls"):
            (rt.gather, rt.gather_objects)[rt.rank](1)
        return model().item()

    first, second = halfstep.launch(work, 2)
    assert first == second
