"""The audit on awkward models, and what it must leave alone."""

import copy
import random

import numpy as np
import planted_faults as planted
import pytest
import torch
from planted_faults import batch, network, regression
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep


def assert_clean(report, bound=0.005):
    """Every layer was measured, and shows no more than fp16's rounding."""
    assert (report.verified, report.keep_fp32) == (True, [])
    assert report.plain.gradient_error < bound
    for layer in report.layers:
        assert layer.problem is None
        assert max(layer.own_error, layer.total_error) < bound, layer.name


class Random(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(x) * (random.random() + np.random.rand()) + torch.randn_like(x)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, *, history):
        history.append(x)
        return {"all": [self.linear(x) / len(history), None], "best": x.argmax(-1)}


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = self.alias = Nested()

    def forward(self, x):
        history = []
        return self.alias(self.step(x, history=history)["all"][0], history=history)["all"][0]


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(16, 16), nn.SiLU(inplace=True)

    def forward(self, x):
        y = self.linear(x)
        y += x
        return self.act(y)


class Masks(nn.Module):
    class Mask(nn.Module):
        def forward(self, x, value):
            return x.masked_fill(torch.arange(16) > 8, value(x.dtype))

    def __init__(self):
        super().__init__()
        self.mask, self.softmax = self.Mask(), nn.Softmax(-1)

    def forward(self, x):
        values = (lambda _: -torch.inf, lambda dtype: torch.finfo(dtype).min)
        return sum(self.softmax(self.mask(x, value)) for value in values)


class Recomputed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 16))
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(16, 16), nn.GRU(16, 16)

    def forward(self, x):
        return self.gru(self.lstm(x.float().view(8, 4, 16))[0])[0].view(32, 16)


def convolution():
    middle = nn.Conv2d(1, 1, 3, padding=1, bias=False), nn.BatchNorm2d(1)
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *middle, nn.Flatten())


MIDDLES = {
    "random": Random,
    "shared and nested": Shared,
    "in place": InPlace,
    "masks": Masks,
    "recomputed": lambda: Recomputed(reentrant=False),
    "reentrant": lambda: Recomputed(reentrant=True),
    "recurrent": Recurrent,
    "convolution": convolution,
    "transformer": lambda: nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_awkward_modules_show_only_rounding(name):
    torch.manual_seed(0)
    assert_clean(halfstep.audit(network(MIDDLES[name]()), regression))


def test_a_shared_module_is_one_row():
    report = halfstep.audit(network(Shared()), regression)
    assert report.layer("body.middle.step").calls == 2
    assert not any("alias" in layer.name for layer in report.layers)


def test_fp8_layers_are_recomputed_in_fp8():
    report = halfstep.audit(network(Recomputed(reentrant=False)), regression, "fp8")
    assert report.layer("body.middle.0").dtype == "float8_e4m3fn"
    assert 0.01 < report.layer("body.middle.0").own_error < 0.06


def test_a_gradient_penalty():
    def run(model):
        inputs = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean()

    assert_clean(halfstep.audit(network(), run))


def generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_it_leaves_everything_as_it_was(precision):
    embedding = nn.Embedding(8, 16, max_norm=0.5, sparse=True)
    model = nn.Sequential(embedding, network(nn.Sequential(nn.BatchNorm1d(16), Random())))
    model[1].body.append(planted.Excursion()).last.bias.grad = gradient = torch.ones(16)
    model[1].stem.bfloat16().requires_grad_(False)
    model[1].head.weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("it was run"))
    outsider = torch.ones((), requires_grad=True)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    before = generator_states()
    with torch.no_grad():
        report = halfstep.audit(model, lambda m: m(torch.arange(8)).mean() * outsider, precision)
    assert report.plain.gradient_error is not None
    assert generator_states() == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [id(p.grad) for p in parameters if p.grad is not None] == [id(gradient)]
    assert gradient.eq(1).all()
    assert outsider.grad is None
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_an_exception_leaves_everything_as_it_was_too():
    model = network(nn.BatchNorm1d(16))
    weight = model.head.weight
    with pytest.raises(ZeroDivisionError):
        halfstep.audit(model, lambda model: regression(model) * (1 / 0))
    assert model.head.weight is weight
    assert model.body.middle.num_batches_tracked == 0
    assert not any(m._forward_hooks for m in model.modules())


def test_a_prepared_model_keeps_what_it_already_keeps():
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", keep_fp32=["head"])
    report = halfstep.audit(rt.prepare(network(planted.Excursion())), regression)
    assert report.keep_fp32 == ["body.middle", "head"]


def test_a_compiled_model_is_audited_under_its_own_names():
    compiled = torch.compile(network(planted.Excursion()), backend="eager")
    assert halfstep.audit(compiled, regression).keep_fp32 == ["body.middle"]


def test_a_frozen_model_is_judged_by_its_loss():
    report = halfstep.audit(network(planted.Excursion()).requires_grad_(False), regression)
    assert (report.keep_fp32, report.verified) == (["body.middle"], True)
    assert "only the forward" in str(report)


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ((regression, "fp32"), ValueError, "compares with fp32"),
        ((regression, "fp4"), ValueError, "Unknown precision"),
        ((batch(),), TypeError, "run must be a function"),
        ((lambda model: regression(model).item(),), TypeError, "float tensor"),
        ((lambda model: model(batch()[0]),), ValueError, "one number"),
        ((torch.autocast("cpu")(regression),), ValueError, "entered autocast"),
        ((lambda model: regression(network()),), ValueError, "must call the model"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        halfstep.audit(network(), *arguments)


def test_a_run_that_moves_on_to_the_next_batch_is_refused():
    batches = iter(torch.randn(9, 32, 16))
    with pytest.raises(ValueError, match="different batch"):
        halfstep.audit(network(), lambda model: model(next(batches)).mean())
