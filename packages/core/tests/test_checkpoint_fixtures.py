"""Every release must load these checkpoints. Neither they nor their jobs may ever change."""

from pathlib import Path

import pytest
import torch
from checkpoint_helpers import assert_same
from fixture_jobs import make_gan, make_narrow, play, train_narrow
from safetensors.torch import load_file
from torch import nn, optim

import halfstep
from halfstep._cli.main import main

FIXTURES = Path(__file__).parent / "fixtures"


def make_job(**options):
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", scaler={"init_scale": 128}, **options)
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 2))
    optimizer = optim.AdamW(model.parameters(), lr=0.1, eps=1e-2)
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [2])
    data = torch.arange(96.0).reshape(48, 2).square().sin()
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
    rt.register("noise", noise := torch.Generator())
    return rt, noise, *rt.prepare(model, optimizer, scheduler, loader)


def train(job, count, noisy):
    rt, noise, model, optimizer, scheduler, loader = job
    for _, batch in zip(range(count), loader, strict=False):
        target = batch + noisy * (torch.rand(2, generator=noise) - torch.rand(2))
        rt.backward((model(batch) - target).square().mean(), weight=4)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model[2].weight


def test_one_rank_trains_on_from_the_middle_of_a_window(caplog):
    """Saved after 3 micro-batches. `extra` has the weights that the same job had 3 later."""
    job = make_job(accumulate=2)
    caplog.clear()
    extra = job[0].load(FIXTURES / "checkpoint-v1")
    assert not caplog.text
    assert_same(extra["kinds"], ({1: b"a"}, {2}, float("inf"), 2**64, torch.bfloat16))
    torch.testing.assert_close(train(job, 3, noisy=True), extra["later"], atol=2e-3, rtol=0)
    assert job[4].get_last_lr() == pytest.approx([0.01])


def test_two_sharded_ranks_train_on_as_one():
    """The same, saved by two ranks with shard=True and accumulate=2."""
    job = make_job(accumulate=4)
    extra = job[0].load(FIXTURES / "checkpoint-v1-sharded")
    torch.testing.assert_close(train(job, 6, noisy=False), extra["later"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("calls", [3, 5])
def test_a_gan_plays_on_from_between_a_backward_and_its_step(version, calls):
    """After 3 calls the critic's gradients are set aside, and after 5 they are unscaled."""
    job = make_gan(seed=1)
    extra = job[0].load(FIXTURES / f"checkpoint-v{version}-gan-{calls}")
    torch.testing.assert_close(play(job, range(calls, 16)), extra["later"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["bf16", "bf16-sharded"])
def test_bf16_weights_open_whole_and_train_on(name):
    """Saved after 6 batches, in mid-window. The sharded one had two ranks and accumulate=2."""
    job = make_narrow(seed=1, accumulate=4)
    extra = job[0].load(FIXTURES / f"checkpoint-v2-{name}")
    assert torch.equal(train_narrow(job, []), extra["now"])
    later = train_narrow(job, range(6, 12))
    assert (later - extra["later"]).norm() < 0.15 * (later - extra["now"]).norm()


def test_the_command_joins_the_shards_of_two_ranks(tmp_path):
    folder, job = FIXTURES / "checkpoint-v2-bf16-sharded", make_narrow(seed=1)
    assert main(["export", str(folder), str(tmp_path / "out")]) == 0
    job[1].load_state_dict(load_file(tmp_path / "out"))
    assert torch.equal(train_narrow(job, []), make_narrow(accumulate=4)[0].load(folder)["now"])
