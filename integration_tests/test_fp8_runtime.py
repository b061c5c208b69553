"""fp8 under the Runtime: torchao's real float8 on the CPU, and the Transformer Engine stand-in."""

import copy
import pickle

import pytest
import torch
from fp8_helpers import EVERY_LAYER, assert_same, backends_for, error, mlp, stand_in
from torch import nn

import halfstep

pytest.importorskip("torchao")


@pytest.fixture(params=["tensorwise", "rowwise", "current", "delayed"])
def make(request):
    with backends_for(request.param) as make:
        yield make


def batches(*sizes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(size, 32, generator=generator) for size in sizes]


def loss_of(model, batch):
    return model(batch).sub(batch).square().sum(-1).mean()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def fp32_update(model, window):
    loss_of(model, torch.cat(window)).backward()
    return -torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def train(rt, model, optimizer, window):
    for batch in window:
        rt.backward(loss_of(model, batch), weight=len(batch))
        optimizer.step()
        optimizer.zero_grad()


def test_a_window_makes_the_fp32_update_up_to_fp8s_rounding(make):
    rt, model, window = halfstep.Runtime(make(), accumulate=3), mlp(32), batches(1, 17, 40)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    train(rt, model, optimizer, window)
    assert 0.015 < error(flat(model) - flat(mlp(32)), fp32_update(mlp(32), window)) < 0.12


def test_a_nan_batch_is_skipped_and_spoils_no_scale(make):
    rt, model, [batch] = halfstep.Runtime(make()), mlp(32), batches(20)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    train(rt, model, optimizer, [batch * torch.nan])
    assert optimizer.step_was_skipped
    train(rt, model, optimizer, [batch])
    assert error(flat(model) - flat(mlp(32)), fp32_update(mlp(32), [batch])) < 0.12


def test_a_resumed_run_is_the_same_run(make, tmp_path):
    def start():
        rt, model = halfstep.Runtime(make()), mlp(32)
        return rt, *rt.prepare(model, torch.optim.AdamW(model.parameters()))

    first, second, data = start(), start(), batches(9, 17, 5, 30)
    train(*first, data[:2])
    first[0].save(tmp_path)
    train(*first, data[2:])
    second[0].load(tmp_path)
    train(*second, data[2:])
    assert_same(flat(second[1]), flat(first[1]))


def test_a_checkpoint_moves_between_fp8_and_bf16(make, tmp_path):
    for number, (source, target) in enumerate([(make(), "cpu-bf16"), ("cpu-bf16", make())]):
        writer, reader = halfstep.Runtime(source), halfstep.Runtime(target)
        saved, loaded = writer.prepare(mlp(32)), reader.prepare(mlp(32, seed=1))
        writer.save(tmp_path / str(number))
        reader.load(tmp_path / str(number))
        assert_same(flat(loaded), flat(saved))


def test_a_prepared_model_reports_copies_and_restores(make):
    rt, [batch] = halfstep.Runtime(make(), keep_fp32="2"), batches(5)
    model = rt.prepare(mlp(32))
    assert rt.backend.report(model).layers == {"0": None, "2": "it is in keep_fp32"}
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        expected = model(batch)
        rt.backend.restore(model)
        assert error(model(batch), mlp(32)(batch)) < 0.01 < error(expected, mlp(32)(batch))
        assert_same([twin(batch) for twin in twins], [expected] * 2)


def test_a_prepared_root_linear_restores(make):
    rt, layer = halfstep.Runtime(make()), nn.Linear(32, 32)
    model = rt.prepare(layer)
    assert type(layer) is not nn.Linear
    rt.backend.restore(model)
    assert type(layer) is nn.Linear


def test_the_fp16_fallback_trains_with_loss_scaling():
    with stand_in("T4"):
        with pytest.warns(UserWarning, match="falls back to fp16"):
            rt = halfstep.Runtime(
                "cuda-fp8", precision="fp8", fallback=True, scaler={"init_scale": 64}
            )
        model, window = mlp(32), batches(9)
        model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
        train(rt, model, optimizer, window)
    assert optimizer.last_step.scale == 64
    assert error(flat(model) - flat(mlp(32)), fp32_update(mlp(32), window)) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_inductor_compiles_the_emulation(recipe):
    rt = halfstep.Runtime(
        "cuda-fp8",
        emulate=True,
        device="cpu",
        recipe=recipe,
        compile=True,
        accumulate=2,
        **EVERY_LAYER,
    )
    model, window = mlp(32), batches(17, 40)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    train(rt, model, optimizer, window)
    assert 0.015 < error(flat(model) - flat(mlp(32)), fp32_update(mlp(32), window)) < 0.12


def test_an_empty_model_converts_and_takes_its_weights(make, tmp_path):
    rt, [batch] = halfstep.Runtime(make()), batches(20)
    rt.export(source := rt.prepare(mlp(32)), tmp_path / "model.safetensors")
    with halfstep.empty_weights():
        empty = mlp(32)
    rt.load_weights(model := rt.prepare(empty), tmp_path / "model.safetensors")
    assert rt.backend.report(model).converted == ["0", "2"]
    with torch.no_grad():
        assert_same(model(batch), source(batch))
