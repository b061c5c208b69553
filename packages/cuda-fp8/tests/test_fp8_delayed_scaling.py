"""The one recipe with state, on the stand-in for Transformer Engine."""

import pickle

import pytest
import torch
from fp8_helpers import assert_same, backends_for, mlp, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep


@pytest.fixture
def make():
    with backends_for("delayed") as make:
        yield make


def feed(backend, model, *sizes):
    return [run(model, torch.linspace(-size, size, 32), backend.autocast) for size in sizes]


def scales_of(backend, layer="0.0"):
    return backend.state_dict()["fp8_scales"][layer]


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 448 / 8),
        ({"margin": 2}, 448 / 8 / 4),
        ({"amax_history_len": 2}, 448 / 4),
        ({"amax_compute_algo": "most_recent"}, 448 / 2),
        ({"amax_compute_algo": lambda history: history.sum(0)}, 448 / 14),
    ],
)
def test_options_reach_the_scales(make, options, scale):
    backend = make(**options)
    feed(backend, model := backend.place(mlp(32)), 8, 4, 2)
    assert backend.report(model).converted == ["0", "2"]
    assert scales_of(backend)["forward_scale"][0] == pytest.approx(scale)


@pytest.mark.parametrize(("fp8_format", "top"), [("hybrid", 57344), ("E4M3", 448)])
def test_the_format_sets_the_range_of_gradients(make, fp8_format, top):
    backend = make(fp8_format=fp8_format)
    model = backend.place(mlp(32, depth=1))
    with backend.autocast():
        loss = model(torch.ones(32)).sum()
    loss.backward()
    assert scales_of(backend)["backward_scale"][0] == top


def test_the_scales_of_several_models_resume_exactly(make):
    def start():
        backend = make()
        return backend, [backend.place(mlp(32, seed=seed)) for seed in (0, 1)]

    backend, models = start()
    for model, size in zip(models, (30, 0.01), strict=True):
        feed(backend, model, size, size / 3)
    backend.place(models[0])
    with torch.no_grad():
        models[0](torch.ones(32))  # Transformer Engine's own state forgets its scales here.
    state = backend.state_dict()
    expected = [feed(backend, model, 0.01, 0.02) for model in models]

    backend, models = start()
    backend.load_state_dict(state)
    assert_same([feed(backend, model, 0.01, 0.02) for model in models], expected)
    backend, models = start()
    assert not torch.equal(feed(backend, models[1], 0.01)[0][0], expected[1][0][0])


def test_placing_a_model_leaves_the_others_scales_alone(make):
    backend = make(amax_history_len=1)
    model = backend.place(mlp(32))
    with torch.no_grad(), backend.autocast():
        model(torch.ones(32))
    before = scales_of(backend)
    backend.place(mlp(32))
    assert_same(scales_of(backend), before)


@pytest.mark.parametrize(
    ("length", "expected"), [(1, [0]), (3, [0, 2, 3]), (6, [0, 0, 0, 1, 2, 3])]
)
def test_a_history_of_another_length_keeps_its_newest_entries(make, length, expected):
    old, new = make(amax_history_len=4), make(amax_history_len=length)
    models = old.place(mlp(32)), new.place(mlp(32))
    feed(old, models[0], 1, 2, 3)
    new.load_state_dict(old.state_dict())
    assert scales_of(new)["forward_amax_history"][:, 0].tolist() == expected
    assert_same(scales_of(new)["forward_scale"], scales_of(old)["forward_scale"])


def test_a_state_that_fits_in_part_loads_that_part_and_logs_the_rest(make, caplog):
    old, new = make(), make()
    models = old.place(mlp(32, depth=3)), new.place(mlp(32))
    feed(old, models[0], 5)
    state = old.state_dict()
    state["fp8_scales"]["0.2"]["backward_scale"] = torch.ones(7)
    new.load_state_dict(state)
    assert_same(scales_of(new), scales_of(old))
    assert scales_of(new, "0.2")["forward_scale"].tolist() == [1, 1, 1]
    assert "scales of 2 layers, such as '0.2', have no use" in caplog.text
    assert "no fp8 scales for 1 layers, such as '0.2'" in caplog.text


def test_states_cross_engines_and_precisions(make, caplog):
    delayed = make()
    models = [delayed.place(mlp(32))]
    delayed.load_state_dict(delayed.state_dict())
    assert not caplog.text
    delayed.load_state_dict({})
    assert "no fp8 scales for 2 layers" in caplog.text
    with backends_for("tensorwise") as make_emulated:
        emulated = make_emulated()
        models.append(emulated.place(mlp(32)))
        emulated.load_state_dict(delayed.state_dict() | {"rng": torch.zeros(16, dtype=torch.uint8)})
        assert "scales of 2 layers" in caplog.text and "GPU generator" in caplog.text
        assert emulated.state_dict() == {}


def test_extra_state_is_neither_saved_nor_unpickled(make):
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    keys = list(plain.state_dict())
    backend = make()
    feed(backend, model := backend.place(plain), 1)
    assert list(model.state_dict()) == keys
    blob = torch.tensor(list(pickle.dumps("anything")), dtype=torch.uint8)
    extra = dict.fromkeys(["0._extra_state", "1._extra_state", "1._kernel._extra_state"], blob)
    result = model.load_state_dict(model.state_dict() | extra, strict=False)
    assert sorted(result.unexpected_keys) == list(extra)


def test_a_shared_layer_is_kept(make):
    backend, shared = make(), nn.Linear(32, 32)
    model = backend.place(nn.Sequential(shared, nn.Linear(32, 32), shared))
    assert "shared" in backend.report(model).kept["0"]


def test_what_would_use_the_wrong_scales_is_refused(make):
    backend, inputs = make(), torch.ones(32)
    model = backend.place(mlp(32))
    with pytest.raises(ValueError, match="recipe='current'"):
        backend.compile(model)
    with (
        torch.autocast("cpu"),
        pytest.raises(halfstep.HalfstepError, match=r"bare torch\.autocast"),
    ):
        model(inputs)

    def prepared(inputs):
        with backend.autocast():
            return model(inputs)

    loss = checkpoint(prepared, inputs, use_reentrant=False).sum()
    with pytest.raises(halfstep.HalfstepError, match=r"rt\.checkpoint"):
        loss.backward()


def test_an_evaluation_under_checkpoint_leaves_no_stale_scales(make):
    def gradients(evaluate):
        backend = make()
        model = backend.place(mlp(32))
        with torch.no_grad(), backend.autocast():
            evaluate(backend, model, torch.ones(32))
        feed(backend, model, 3)
        with backend.autocast():
            loss = backend.checkpoint(model, torch.linspace(-1, 1, 32)).sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_same(
        gradients(lambda backend, model, inputs: backend.checkpoint(model, inputs)),
        gradients(lambda backend, model, inputs: model(inputs)),
    )


def test_only_a_training_forward_makes_the_ranks_meet(make, monkeypatch):
    rt, model, reductions = halfstep.Runtime(make()), mlp(32), []
    model = rt.prepare(model)
    model(torch.ones(32))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *a, **k: reductions.append(a))
    model.append(nn.GELU())  # It stands for any method, such as save_pretrained.
    with rt.autocast(), torch.no_grad():  # as in generate
        model(torch.ones(32))
    assert not reductions and torch.is_grad_enabled()
    with rt.autocast():
        model(torch.ones(32))
    assert reductions
