import copy
import pickle

import pytest
import torch
from planted_faults import batch, network
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep._runtime.keep_fp32 import check_patterns, matching_names, run_in_fp32


class Stack(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.before = nn.Linear(16, 16)
        self.layers = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        self.after = nn.Linear(16, 16)
        self.recompute = recompute

    def middle(self, x):
        return self.layers[1](input=self.layers[0](x).tanh())

    def forward(self, x):
        before = self.before(x)
        recomputed = self.recompute and checkpoint(self.middle, before, use_reentrant=False)
        middle = recomputed if self.recompute else self.middle(before)
        return before, middle, self.after(middle)


def kept(model, *names):
    run_in_fp32(model, names, "cpu")
    return model


def dtypes(model):
    with torch.autocast("cpu", torch.bfloat16):
        return [tensor.dtype for tensor in model(batch()[0])]


ONLY_THE_MIDDLE = [torch.bfloat16, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_kept_modules_compute_what_fp32_computes(precision):
    plain = Stack()
    rt = halfstep.Runtime("cpu-bf16", precision=precision, keep_fp32=["layers.*"])
    before, middle, after = rt.prepare(Stack())(batch()[0])
    assert torch.equal(middle, plain.middle(before))
    assert not torch.equal(after, plain.after(middle))


def test_a_container_that_is_never_called_keeps_its_children():
    assert dtypes(kept(Stack(), "layers")) == ONLY_THE_MIDDLE


def test_nested_names_and_the_root():
    assert dtypes(kept(Stack(), "", "layers.0")) == [torch.float32] * 3


def test_names_are_globs_and_literals():
    model = nn.ModuleDict({"a[0]": nn.ReLU(), "b": nn.Sequential(nn.ReLU())})
    assert matching_names(model, ["a[0]"]) == ["a[0]"]
    assert matching_names(model, "b*") == ["b", "b.0"]


def test_a_shared_module_matches_under_every_name():
    shared = nn.Linear(2, 2)
    assert matching_names(nn.Sequential(shared, nn.ReLU(), shared), ["2"]) == ["0", "2"]


@pytest.mark.parametrize("pattern", ["body.midle", "middle"])
def test_a_pattern_without_a_match_gets_the_nearest_names(pattern):
    with pytest.raises(ValueError, match=r"nearest names are 'body\.middle'"):
        halfstep.Runtime("cpu-bf16", keep_fp32=[pattern]).prepare(network())


def test_a_pattern_may_match_in_just_one_model():
    check_patterns([Stack(), network()], ["body", "layers"])
    with pytest.raises(TypeError, match="module names"):
        check_patterns([Stack()], [nn.Linear])


def test_autocast_comes_back_after_an_exception():
    model = kept(Stack(), "layers")
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(RuntimeError, match="shapes"):
            model.layers[0](torch.ones(3))
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_their_hooks(duplicate):
    assert dtypes(duplicate(kept(Stack(), "layers"))) == ONLY_THE_MIDDLE


def test_nothing_changes_outside_autocast():
    inputs = batch()[0].bfloat16()
    assert torch.equal(kept(Stack(), "layers").bfloat16()(inputs)[2], Stack().bfloat16()(inputs)[2])
    assert not torch.is_autocast_enabled("cpu")


def test_frozen_16_bit_weights_are_widened_only_where_kept():
    model = Stack().bfloat16().requires_grad_(False)
    weight = model.layers[0].weight.clone()
    assert dtypes(kept(model, "layers")) == ONLY_THE_MIDDLE
    assert torch.equal(model.layers[0].weight, weight.float())
    assert model.after.weight.dtype == torch.bfloat16


def test_an_output_projection_that_is_never_called_keeps_its_attention():
    attention = kept(nn.MultiheadAttention(16, 2), "out_proj")
    x = batch()[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(x, x, x)[0].dtype == torch.float32


def gradients(model, call):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = call(batch()[0])
    functional.mse_loss(outputs[2].float(), batch()[0]).backward()
    return [tensor.dtype for tensor in outputs], [p.grad for p in model.parameters()]


def test_recomputation_gives_the_same_gradients():
    plain, recomputed = kept(Stack(), "layers"), kept(Stack(recompute=True), "layers")
    expected = gradients(plain, plain)[1]
    torch.testing.assert_close(gradients(recomputed, recomputed)[1], expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_models_keep_them_too(recompute):
    torch.compiler.reset()
    plain, model = kept(Stack(), "layers"), kept(Stack(recompute), "layers")
    whole = not recompute and torch.__version__ >= "2.13"
    found = gradients(model, torch.compile(model, backend="aot_eager", fullgraph=whole))
    assert found[0] == ONLY_THE_MIDDLE
    torch.testing.assert_close(found[1], gradients(plain, plain)[1], rtol=0.02, atol=1e-3)
