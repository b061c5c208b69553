"""Checkpoints in fp8: torchao's real float8 on the CPU, and the Transformer Engine stand-in."""

import pytest
import safetensors.torch
import torch
from checkpoint_helpers import assert_same
from fp8_helpers import backends_for, mlp

import halfstep

pytest.importorskip("torchao")


@pytest.fixture(params=["tensorwise", "delayed"])
def make(request):
    with backends_for(request.param) as make:
        yield make


def start(backend, seed=0, **options):
    rt, model = halfstep.Runtime(backend, accumulate=2, **options), mlp(32, seed=seed)
    rt.seed(seed)
    return rt, *rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))


def train(job, steps):
    rt, model, optimizer = job
    for _ in range(steps):
        batch = torch.randn(16, 32).to(rt.device)
        rt.backward(model(batch).sub(batch).square().sum(-1).mean())
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])


def test_fp8_resumes_bit_for_bit_with_its_scales(tmp_path, make):
    expected = train(start(make()), 8)
    train(job := start(make()), 3)
    job[0].save(tmp_path)
    assert_same(train(job, 5), expected)
    resumed = start(make(), seed=1)
    resumed[0].load(tmp_path)
    assert_same(train(resumed, 5), expected)


def test_a_run_moves_from_fp8_to_bf16_and_back(tmp_path, make, caplog):
    reference = start("cpu-bf16", precision="fp32")
    initial, expected = train(reference, 0), train(reference, 10)
    weights = initial
    for leg, (backend, steps) in enumerate([(make(), 3), ("cpu-bf16", 4), (make(), 3)]):
        job = start(backend, seed=leg)
        job[0].load(tmp_path, missing_ok=True)
        assert_same(train(job, 0), weights)
        weights = train(job, steps)
        job[0].save(tmp_path)
    assert (weights - expected).norm() < 0.1 * (expected - initial).norm()
    assert "saved on cuda-fp8 at fp8, and resumes on cpu-bf16 at bf16" in caplog.text
    assert ("without the device's fp8_scales" in caplog.text) == bool(job[0].backend.state_dict())

    job[0].export(job[1], tmp_path / "model.safetensors")
    plain = mlp(32)
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_same(train((None, plain, None), 0), weights)
