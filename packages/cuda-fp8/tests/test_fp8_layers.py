"""What must hold of converted layers under every engine and recipe."""

import copy
import functools
import io
import pickle

import pytest
import torch
from fp8_helpers import (
    RECIPES,
    TORCHAO_RECIPES,
    assert_fp8_close,
    assert_same,
    backends_for,
    error,
    mlp,
    pretend_card,
    run,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep_cuda_fp8 import CudaFp8Backend


@pytest.fixture(params=RECIPES)
def make(request):
    with backends_for(request.param) as make:
        yield make


@pytest.mark.parametrize("tokens", [1, 8, 17, 128])
def test_any_token_count_runs_in_training_and_evaluation(make, tokens):
    backend, plain, inputs = make(), mlp(), torch.randn(tokens, 128)
    model, expected = backend.place(mlp()), run(plain, inputs)
    assert_fp8_close(run(model, inputs, backend.autocast), expected)
    for mode in torch.no_grad, torch.inference_mode:
        with mode(), backend.autocast():
            output = model.eval()(inputs)
        assert output.dtype == torch.bfloat16
        assert_fp8_close([output.float()], expected[:1])


@settings(max_examples=25)
@given(
    st.sampled_from(RECIPES), st.lists(st.integers(1, 7), max_size=3), st.booleans(), st.booleans()
)
def test_any_shape_and_stride_tracks_fp32(recipe, batch, bias, strided):
    plain = mlp(bias=bias)
    inputs = torch.randn(128, *batch).movedim(0, -1) if strided else torch.randn(*batch, 128)
    with backends_for(recipe) as make:
        backend = make()
        actual = run(backend.place(mlp(bias=bias)), inputs, backend.autocast)
    assert actual[0].shape == inputs.shape
    assert_fp8_close(actual, run(plain, inputs))


def test_an_empty_batch_gives_zero_gradients(make):
    backend = make()
    model = backend.place(nn.Sequential(nn.LayerNorm(128), mlp()))
    output, _, *gradients = run(model, torch.randn(2, 0, 128), backend.autocast)
    assert output.shape == (2, 0, 128)
    assert all(gradient.count_nonzero() == 0 for gradient in gradients)


@pytest.mark.parametrize(("bias", "tokens"), [(True, 5), (False, 5), (False, 128)])
def test_the_output_can_change_in_place(make, bias, tokens):
    backend, inputs = make(), torch.randn(tokens, 128)
    plain = nn.Sequential(nn.Linear(128, 128, bias), nn.SiLU(inplace=True))
    model = backend.place(copy.deepcopy(plain))
    assert_fp8_close(run(model, inputs, backend.autocast), run(plain, inputs))
    with backend.autocast():
        assert model(inputs)._base is None  # FSDP2 loses its hook on a view that changes.


def test_a_nan_is_not_rounded_away(make):
    backend, inputs = make(), torch.randn(4, 128)
    inputs[1, 5] = torch.nan
    output, _, weight_gradient, *_ = run(backend.place(mlp()), inputs, backend.autocast)
    assert output.isnan().any() and weight_gradient.isnan().any()


def test_outside_autocast_the_model_is_the_plain_one(make):
    inputs = torch.randn(5, 128)
    assert_same(run(make().place(mlp()), inputs), run(mlp(), inputs))


def test_a_root_linear_converts(make):
    backend, plain, inputs = make(), nn.Linear(128, 256), torch.randn(3, 128)
    model = copy.deepcopy(plain)
    assert backend.place(model) is model
    assert str(backend.report(model)) == "(the model)  converted"
    assert_fp8_close(run(model, inputs, backend.autocast), run(plain, inputs))


def test_there_and_back_changes_nothing(make):
    backend, calls = make(), []
    model = nn.Sequential(*mlp(depth=3), nn.LayerNorm(128)).eval()
    model[2].weight = model[0].weight
    model[4].bfloat16().requires_grad_(False)
    model[0].note = "mine"
    handle = model[0].register_forward_hook(lambda *args: calls.append("forward"))
    model[2].bias.register_hook(lambda gradient: calls.append("gradient"))

    def snapshot():
        parameters = model.named_parameters(remove_duplicate=False)
        facts = [(name, id(p), p.requires_grad, p.dtype, p.device) for name, p in parameters]
        return facts, [(id(layer), layer.training) for layer in model.modules()]

    def attributes():
        return [(type(layer), sorted(vars(layer))) for layer in model.modules()]

    before, plain, values = snapshot(), attributes(), copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    backend.place(model)
    assert torch.equal(torch.get_rng_state(), generator)
    assert snapshot() == before and attributes() != plain
    run(model, torch.randn(3, 128), backend.autocast)
    assert backend.restore(model) is model
    assert snapshot() == before and attributes() == plain
    assert_same(model.state_dict(), values)
    assert backend.report(model).kept["0"] == "it was restored"

    run(model, torch.randn(3, 128), backend.autocast)
    handle.remove()
    model[0](torch.randn(128))
    assert calls == ["forward", "gradient"] * 2


def test_a_layer_whose_class_changed_again_is_not_restored(make):
    backend = make()
    model = backend.place(mlp())
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.raises(halfstep.HalfstepError, match="'2' has since become a Parametrized"):
        backend.restore(model)
    assert type(model[0]) is not nn.Linear


def test_an_optimizer_made_before_or_after_trains_the_same(make):
    def train(optimizer_first):
        backend, model = make(), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        backend.place(model)
        if not optimizer_first:
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
        run(model, torch.randn(4, 128), backend.autocast)
        optimizer.step()
        return model.state_dict()

    assert_same(train(True), train(False))
    assert error(train(True)["0.weight"], mlp()[0].weight) > 1e-3


@pytest.mark.parametrize("assign", [False, True])
def test_plain_weights_load_strictly_both_ways(make, assign):
    backend, inputs = make(), torch.randn(4, 128)
    plain, other = (nn.Sequential(nn.LayerNorm(128), mlp(seed=seed)) for seed in (1, 2))
    model = backend.place(nn.Sequential(nn.LayerNorm(128), mlp()))
    model.load_state_dict(copy.deepcopy(plain.state_dict()), strict=True, assign=assign)
    assert_fp8_close(run(model, inputs, backend.autocast), run(plain, inputs))
    other.load_state_dict(model.state_dict(), strict=True)
    assert_same(other.state_dict(), plain.state_dict())


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_goes_on_like_the_original_with_its_own_weights(make, duplicate):
    backend, inputs = make(), torch.randn(4, 128)
    model = backend.place(nn.Sequential(nn.LayerNorm(128), mlp()))
    run(model, inputs, backend.autocast)
    twin_backend, twin = duplicate((backend, model))
    expected = [run(model, inputs * size, backend.autocast) for size in (1, 3, 9)]
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_same([run(twin, inputs * size, twin_backend.autocast) for size in (1, 3, 9)], expected)


def test_the_state_is_plain_data(make):
    backend, file = make(), io.BytesIO()
    model = backend.place(mlp())
    run(model, torch.randn(4, 128), backend.autocast)
    torch.save(backend.state_dict(), file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True), backend.state_dict())


class Checkpointed(nn.Sequential):
    def __init__(self, call):
        super().__init__(mlp(), nn.Sequential(nn.Dropout(0.1), mlp(seed=1)))
        self.call = call

    def forward(self, inputs):
        for block in self:
            inputs = self.call(block, inputs)
        return inputs


def growing_passes(backend, call):
    """Inputs grow, so that delayed scales differ before and after each forward."""
    model = backend.place(Checkpointed(call))
    return [run(model, torch.randn(17, 128) * size, backend.autocast) for size in (1, 2, 4)]


def directly(block, inputs):
    return block(inputs)


def test_checkpointing_recomputes_in_fp8_with_the_forwards_scales(make):
    backend = make()
    assert_same(growing_passes(backend, backend.checkpoint), growing_passes(make(), directly))


def test_checkpoint_passes_on_every_argument(make):
    backend = make()
    result = backend.checkpoint(lambda *args, **kwargs: (args, kwargs), True, print, None, 4, key=5)
    assert result == ((True, print, None, 4), {"key": 5})


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_own_checkpoint_is_right_or_refused(make, reentrant):
    backend, call = make(), functools.partial(checkpoint, use_reentrant=reentrant)
    if backend.recipe == "delayed":
        with pytest.raises(halfstep.HalfstepError, match=r"rt\.checkpoint"):
            growing_passes(backend, call)
    else:
        assert_same(growing_passes(backend, call), growing_passes(make(), directly))


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
def test_torchs_encoder_layer_stays_in_fp8_during_evaluation(recipe):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    with backends_for(recipe) as make:
        backend, inputs = make(), torch.randn(2, 5, 32)
        backend.place(layer)
        with torch.no_grad(), backend.autocast():
            assert_same(layer.eval()(inputs), layer.train()(inputs))
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
def test_it_traces_as_one_graph(recipe):
    with backends_for(recipe) as make:
        backend, inputs = make(), torch.randn(17, 32)
        model = backend.place(mlp(32, depth=1))
        compiled = backend.compile(model, backend="aot_eager", fullgraph=True)
        expected = run(model, inputs, backend.autocast)
        model.zero_grad()
        with backend.autocast():
            output = compiled(inputs)
        output.float().square().sum().backward()
    assert_same([output.float(), model[0].weight.grad], [expected[0], expected[2]])


class CudaRules(TorchDispatchMode):
    """Repeats each fp8 matmul on meta tensors, which enforce CUDA's layouts and alignment."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if func is torch.ops.aten._scaled_mm.default:
            self.calls += 1
            expected = func(*map(self.on_meta, args), **kwargs or {})
            left, right, left_scale, right_scale = args[:4]
            if left_scale.numel() > 1:  # Older CPU kernels have no row-wise scales.
                product = (left.float() * left_scale) @ (right.float() * right_scale)
                return product.to(expected.dtype)
        return func(*args, **kwargs or {})

    @staticmethod
    def on_meta(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
def test_real_matmuls_meet_cudas_rules_and_match_the_emulation(monkeypatch, recipe):
    plain = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16, bias=False))
    batches = [torch.randn(1, 32), torch.randn(32, 17).T, torch.randn(2, 8, 32)]
    with backends_for(recipe) as make:
        emulated = make()
        model = emulated.place(copy.deepcopy(plain))
        expected = [run(model, batch, emulated.autocast) for batch in batches]

    pretend_card(monkeypatch, "H100")
    backend = CudaFp8Backend(recipe=recipe, min_features=0, keep_first_last=False)
    backend.place(model)
    for batch, emulation in zip(batches, expected, strict=True):
        with CudaRules() as rules:
            actual = run(model, batch, backend.autocast)
        assert rules.calls == 6
        assert all(error(*pair) < 0.02 for pair in zip(actual, emulation, strict=True))

    # Without the padding, the same check fails.
    monkeypatch.setattr(backend._engine, "alignment", 1)
    with CudaRules(), pytest.raises(RuntimeError, match="divisible by 16"):
        run(model, batches[1], backend.autocast)
