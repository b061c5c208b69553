"""Every recipe on a real GPU, with the real libraries. What the machine lacks is skipped."""

import copy
import functools
import importlib.util

import pytest
import torch
from cuda_helpers import needs_gpu
from fp8_helpers import (
    EVERY_LAYER,
    RECIPES,
    TORCHAO_RECIPES,
    assert_fp8_close,
    assert_same,
    check_nvfp4,
    check_second_backward,
    error,
    mlp,
    run,
)
from loops import weights
from torch import nn

import halfstep
from halfstep.testing import BackendTests

pytestmark = needs_gpu


@pytest.fixture(params=RECIPES)
def make(request):
    return maker(request.param)


def maker(recipe):
    make = functools.partial(halfstep.get_backend, "cuda-fp8", recipe=recipe, **EVERY_LAYER)
    if recipe not in TORCHAO_RECIPES and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("Transformer Engine is not installed")
    try:
        make()
    except halfstep.BackendUnavailableError as error:
        if "compute capability" not in str(error):
            raise
        pytest.skip(str(error))
    return make


class TestConformance(BackendTests):
    @pytest.fixture
    def make_backend(self, make):
        return make


def network():
    return nn.Sequential(nn.LayerNorm(128), mlp(), nn.SiLU(), mlp(depth=1, bias=False, seed=1))


@pytest.mark.parametrize("tokens", [1, 17, 256])
def test_any_token_count_tracks_fp32(make, tokens):
    backend, plain, inputs = make(), network(), torch.randn(tokens, 128)
    model = backend.place(network())
    for _ in range(2):  # Delayed scaling has no scales in the first pass.
        actual = run(model, inputs.to(backend.device), backend.autocast)
    assert_fp8_close(actual, run(plain, inputs))
    with torch.inference_mode(), backend.autocast():
        assert_fp8_close([model(inputs.to(backend.device)).float().cpu()], [plain(inputs)])
    plain.load_state_dict(model.state_dict(), strict=True)


def test_checkpointing_gives_the_same_gradients(make):
    def gradients(checkpointed):
        backend = make()
        model, inputs = backend.place(network()), torch.randn(17, 128).to(backend.device)
        for size in 1, 2, 4:
            model.zero_grad()
            with backend.autocast():
                batch = inputs * size
                output = backend.checkpoint(model, batch) if checkpointed else model(batch)
            output.float().square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same(gradients(True), gradients(False))


def test_a_resumed_model_and_a_copy_go_on_like_the_original(make):
    backend, resumed = make(), make()
    model, inputs = backend.place(network()), torch.randn(17, 128).to(backend.device)
    run(model, inputs, backend.autocast)
    state, twin = backend.state_dict(), copy.deepcopy(model)
    expected = run(model, inputs / 2, backend.autocast)
    assert_same(run(twin, inputs / 2, backend.autocast), expected)
    fresh = resumed.place(network())
    resumed.load_state_dict(state)
    assert_same(run(fresh, inputs / 2, resumed.autocast), expected)


def test_nvfp4_tracks_fp32():
    check_nvfp4(maker("nvfp4")())


def test_a_second_backward_adds_up_or_is_refused_with_the_fix(make):
    check_second_backward(make())


@pytest.mark.parametrize("recipe", [*TORCHAO_RECIPES, "current"])
def test_a_compiled_model_with_rmsnorm_learns_like_an_eager_one(recipe, caplog):
    def losses(compiled):
        rt = halfstep.Runtime(maker(recipe)(), compile=compiled)
        model = nn.Sequential(mlp(), nn.RMSNorm(128), mlp(seed=1))
        model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
        inputs, seen = torch.randn(256, 128).to(rt.device), []
        for _ in range(60):
            rt.backward(loss := (model(inputs) - inputs).square().mean())
            optimizer.step(), optimizer.zero_grad()
            assert not optimizer.step_was_skipped
            seen.append(loss.detach())
        return torch.stack(seen)

    torch.compiler.reset()
    compiled = losses(True)
    assert "compile=True" not in caplog.text
    assert error(compiled, losses(False)) < 0.05


def test_only_a_training_forward_moves_delayed_scales():
    backend = maker("delayed")()
    model, inputs = backend.place(mlp()), torch.randn(16, 128, device=backend.device)
    for training in False, True:
        with backend.autocast(), torch.set_grad_enabled(training):
            model(inputs)
        assert (backend.state_dict()["fp8_scales"]["0.0"]["forward_scale"][0] != 1) == training


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("recipe", ["tensorwise", "current"])
def test_sharded_updates_match_unsharded_ones(recipe):
    def work():
        backend, updates = make(), []
        for shard in True, False:
            rt, model = halfstep.Runtime(backend, shard=shard), mlp(depth=6)
            model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
            start = weights(model)
            for batch in torch.randn(3, 2, 32, 128):
                rt.backward(model(batch[rt.rank].to(rt.device)).square().mean())
                optimizer.step(), optimizer.zero_grad()
            updates.append(weights(model) - start)
        return error(*updates)

    make = maker(recipe)
    assert max(halfstep.launch(work, 2)) < 0.01
