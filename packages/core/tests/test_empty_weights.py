"""Models that are built on the meta device, in one process."""

import copy
import threading

import pytest
import torch
from loops import batches, micro_step, mlp, sgd, weights
from torch import nn

import halfstep


def prepare(*objects, **options):
    return halfstep.Runtime("cpu-bf16", **options).prepare(*objects)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200), nn.Linear(200, 200))
        self.gain = nn.Parameter(torch.ones(200))
        self.register_buffer("positions", torch.arange(4), persistent=False)
        self.body[2].weight = self.body[0].weight

    def forward(self, x):
        return self.body(x) * self.gain


class WithRules(Scaled):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.5, a=-9, b=9)

    def init_weights(self):
        self.gain.data.fill_(3.0)
        nn.init.zeros_(self.body[2].bias)


def test_parameters_are_empty_and_buffers_real():
    elsewhere = []
    with halfstep.empty_weights():
        model = Scaled()
        thread = threading.Thread(target=lambda: elsewhere.append(mlp()))
        thread.start()
        thread.join()
    assert all(p.is_meta for p in model.parameters())
    assert model.body[2].weight is model.body[0].weight
    assert model.positions.tolist() == [0, 1, 2, 3]
    assert not (elsewhere[0][0].weight.is_meta or mlp()[0].weight.is_meta)


def test_the_rules_run_from_layers_to_the_whole_model():
    with halfstep.empty_weights():
        model = WithRules()
    model = prepare(model)
    assert model.body[0].weight.std().item() == pytest.approx(0.5, rel=0.03)
    assert model.body[2].weight is model.body[0].weight
    assert 0 < model.body[0].bias.abs().max() <= 200**-0.5
    assert not model.body[2].bias.any()
    assert (model.gain == 3).all()
    assert (model.body[1].weight == 1).all()


def test_the_seed_decides_and_layers_differ():
    def start(seed):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        torch.manual_seed(seed)
        return prepare(model)

    model = start(0)
    assert torch.equal(weights(model), weights(start(0)))
    assert not torch.equal(weights(model), weights(start(1)))
    assert not torch.equal(model[0].weight, model[2].weight)
    assert (model[1].running_var.tolist(), model[1].num_batches_tracked) == ([1] * 8, 0)


def test_a_part_that_has_values_keeps_them():
    model = WithRules()
    model.body(torch.randn(4, 200))
    before = copy.deepcopy(model.body.state_dict())
    with halfstep.empty_weights():
        model.gain = nn.Parameter(torch.ones(200))
    model = prepare(model)
    assert (model.gain == 3).all()
    torch.testing.assert_close(model.body.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kept_as", ["fp32", "bf16"])
def test_an_optimizer_that_was_made_before_trains_it(kept_as):
    with halfstep.empty_weights():
        model = mlp()
    rt = halfstep.Runtime("cpu-bf16", weights=kept_as)
    model, optimizer = rt.prepare(model, sgd(model))
    before = weights(model)
    micro_step(rt, model, optimizer, batches(4)[0])
    assert before.dtype is {"fp32": torch.float32, "bf16": torch.bfloat16}[kept_as]
    assert (weights(model) != before).float().mean() > 0.5


def test_what_nothing_has_filled_cannot_run_until_it_is():
    with halfstep.empty_weights():
        model = Scaled()
        nn.init.trunc_normal_(model.gain)  # which does nothing on the meta device
    model, inputs = prepare(model), torch.randn(4, 200)
    for each in model, copy.deepcopy(model):
        with pytest.raises(halfstep.HalfstepError, match=r"filled gain\. Call rt\.load_weights"):
            each(inputs)
    model.load_state_dict(Scaled().state_dict())
    assert model(inputs).isfinite().all()
    assert not model._halfstep.module._forward_pre_hooks


def test_a_rule_that_fails_is_reported_when_the_model_runs():
    class Failing(nn.Linear):
        def init_weights(self):
            raise KeyError("scheme")

    with torch.device("meta"):
        model = Failing(2, 2)
    model = prepare(model)
    with pytest.raises(halfstep.HalfstepError, match="rules raised KeyError: 'scheme'"):
        model(torch.ones(1, 2))


def test_a_backend_with_a_place_of_its_own_is_not_given_meta_weights():
    class Reading(halfstep.backends.EagerBackend):
        name, device_type = "reading", "cpu"

        def place(self, module, keep_fp32=()):
            self.largest = weights(module).abs().max().item()
            return super().place(module, keep_fp32)

    with halfstep.empty_weights():
        model = mlp()
    halfstep.Runtime(backend := Reading()).prepare(model)
    assert Reading.convert is None
    assert 0 < backend.largest < 1


def through_data(model):
    model[0].weight.data.zero_()
    model[2].bias.data[1:] = 5
    model[0].bias.data = torch.arange(64.0)
    model[2].weight.data = torch.eye(64, 3).T


def assigned(model):
    model[0].weight = nn.Parameter(torch.zeros_like(model[0].weight, device="cpu"))
    model[2].bias = nn.Parameter(torch.arange(3.0))


def scaled_after_the_rules(model):
    model.apply(model._init_weights)
    with torch.no_grad():
        model[2].weight.mul_(0.1).diagonal().add_(1)


def copied(model):
    model[0].weight.data.copy_(torch.linspace(0, 1, 6))
    model.append(copy.deepcopy(model[0]))


def rules_for_one_part(model):
    model[2].apply(model._init_weights)


class Constant(nn.Sequential):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 2.0)


@pytest.mark.parametrize(
    "write", [through_data, assigned, copied, scaled_after_the_rules, rules_for_one_part]
)
def test_each_weight_gets_what_its_constructor_wrote(write):
    def build():
        kind = Constant if "rules" in write.__name__ else nn.Sequential
        write(model := kind(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 3)))
        return model

    with halfstep.empty_weights():
        model = build()
    found, usual, another = prepare(model).state_dict(), build().state_dict(), build().state_dict()
    for name, tensor in usual.items():
        fixed = tensor == another[name]
        assert torch.equal(found[name][fixed], tensor[fixed]), name
        assert (found[name][~fixed].abs() < 0.41).all()


def test_a_copy_starts_equal_to_its_original():
    with halfstep.empty_weights():
        model = nn.ModuleList([online := mlp(), copy.deepcopy(online), mlp()])
    online, target, other = map(weights, prepare(model))
    assert torch.equal(online, target)
    assert not torch.equal(online, other)


@pytest.mark.parametrize("how", ["skipped", "computed", "after the block", "on the meta device"])
def test_a_write_that_cannot_be_repeated_stops_the_model_until_it_is_loaded(how):
    with torch.device("meta") if how == "on the meta device" else halfstep.empty_weights():
        model = mlp()
        if how == "computed":
            model[2].weight.data = model[2].weight.data * 0.1
        elif how == "skipped":
            nn.init.orthogonal_(model[2].weight)
    if how.startswith(("after", "on")):
        nn.init.zeros_(model[2].weight)
    with pytest.raises(halfstep.HalfstepError, match=r"filled 2\.weight\."):
        prepare(model)(batches(2)[0][0])
