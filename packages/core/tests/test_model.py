import copy
import inspect
import itertools
import pickle
from collections import namedtuple

import pytest
import torch
from loops import (
    assert_same_update,
    batches,
    loss_of,
    micro_step,
    mlp,
    plain_updates,
    prepared,
    sgd,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.backends import EagerBackend

Outputs = namedtuple("Outputs", "logits others")


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(6, 3), []
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, x):
        logits = self.layer(x)
        self.seen = [x.dtype, logits.dtype]
        return Outputs(logits, {"ids": logits.argmax(), "again": [logits]})

    def generate(self, x):
        return self(x).logits


class Replacing(EagerBackend):
    """Replaces and unties parameters, as a move to a lazy device does."""

    name, device_type = "replacing", "cpu"

    def place(self, module):
        for layer in module.modules():
            for name, old in layer.named_parameters(recurse=False):
                setattr(layer, name, nn.Parameter(old.detach().clone(), old.requires_grad))
        return module


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("upcast", [True, False])
def test_it_computes_in_16_bits_and_upcasts_outputs_unless_told_not_to(upcast):
    model = halfstep.Runtime("cpu-bf16", upcast_outputs=upcast).prepare(Probe())
    outputs, wanted = model(torch.ones(2, 6)), torch.float32 if upcast else torch.bfloat16
    assert model.seen == [torch.float32, torch.bfloat16]
    assert outputs.logits.dtype == outputs.others["again"][0].dtype == wanted
    assert outputs.others["ids"].dtype == torch.int64


def test_it_keeps_attributes_methods_and_names_and_leaves_the_original_unpatched():
    rt, original = halfstep.Runtime("cpu-bf16"), Probe()
    model = rt.prepare(original)
    assert rt.unwrap(model) is original
    assert rt.prepare(model) is rt.prepare(original) is model
    assert list(model.state_dict()) == list(dict(model.named_parameters()))
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    model.generate(torch.ones(2, 6))
    assert original.seen[1] == torch.bfloat16
    original(torch.ones(2, 6))
    assert original.seen[1] == torch.float32
    model.eval().label = "set"
    assert (original.label, original.training, model.training) == ("set", False, False)
    parent = nn.ModuleDict({"child": model})
    parent.load_state_dict(nn.ModuleDict({"child": (donor := Probe())}).state_dict())
    assert torch.equal(weights(original), weights(donor))


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_weights(copier):
    _, model, _ = prepared(mlp(), "bf16")
    twin, x = copier(model), torch.ones(2, 6)
    assert torch.equal(twin(x), model(x))
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.zero_()
    assert not twin(x).any()
    assert model(x).all()
    assert list(twin.state_dict()) == list(mlp().state_dict())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("together", [True, False])
def test_ties_and_optimizer_state_follow_replaced_parameters_in_any_order(order, together):
    def momentum(model):
        return sgd(model, momentum=0.9)

    start, data = tied(), batches(4, 4)
    model = copy.deepcopy(start)
    optimizer = momentum(model)
    loss_of(model, data[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    objects = [model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 9)]
    rt = halfstep.Runtime(Replacing("fp32"))
    if together:
        rt.prepare(*(objects[index] for index in order))
    ready = {index: rt.prepare(objects[index]) for index in order}
    micro_step(rt, ready[0], ready[1], data[1])
    ready[2].step()
    assert model[2].weight is model[0].weight
    assert ready[2].last_epoch == 1
    assert_same_update(start, model, plain_updates(start, [data[:1], data[1:]], momentum))


def test_optimizer_state_follows_to_another_device():
    class Meta(EagerBackend):
        name, device_type = "meta", "meta"

    model = tied()
    optimizer = torch.optim.Adam(model.parameters())
    loss_of(model, batches(4)[0]).backward()
    optimizer.step()
    halfstep.Runtime(Meta()).prepare(optimizer, model)
    assert model[2].weight is model[0].weight
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert optimizer.state[model[0].weight]["exp_avg"].is_meta


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_trainable_16_bit_parameters_are_upcast_aloud_and_frozen_ones_stay(dtype):
    start, (batch,) = mlp().to(dtype), batches(4)
    start[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="Upcast 2 trainable"):
        rt, model, optimizer = prepared(start, "fp16")
    assert (model[0].weight.dtype, model[2].weight.dtype) == (dtype, torch.float32)
    micro_step(rt, model, optimizer, batch)
    assert_same_update(start.float(), model, plain_updates(start, [[batch]]), "fp16")


def test_a_whole_loop_inside_autocast_never_meets_a_stale_weight():
    start, data = mlp(), batches(4, 4, 4)
    rt, model, optimizer = prepared(start, "bf16")
    with rt.autocast():
        for batch in data:
            with torch.no_grad():
                model(batch[0])
            micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [[b] for b in data]), "bf16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("way", ["runtime", "reentrant", "not reentrant", "compile"])
def test_recomputing_or_compiling_leaves_the_gradients_as_they_were(precision, way):
    class Net(nn.Module):
        def __init__(self, call):
            super().__init__()
            self.body, self.call = tied(), call

        def forward(self, x):
            return self.call(self.body, x)

    calls = {
        "runtime": lambda f, x: rt.checkpoint(f, x),
        "reentrant": lambda f, x: checkpoint(f, x.requires_grad_(), use_reentrant=True),
        "not reentrant": lambda f, x: checkpoint(f, x, use_reentrant=False),
    }
    gradients = []
    for chosen in (None, way):
        compiler = {"backend": "aot_eager", "fullgraph": True} if chosen == "compile" else False
        net = Net(calls.get(chosen, lambda f, x: f(x)))
        rt, model, _ = prepared(net, precision, compile=compiler)
        rt.backward(loss_of(model, batches(8)[0]))
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_a_transformers_model_keeps_config_generate_and_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None
    )
    model = halfstep.Runtime("cpu-bf16").prepare(transformers.GPT2LMHeadModel(config))
    ids = torch.tensor([[1, 2, 3]])
    outputs = model(input_ids=ids, labels=ids)
    assert outputs.logits.dtype == outputs["logits"].dtype == torch.float32
    assert model.config is config
    assert model.generate(ids, max_new_tokens=2).shape == (1, 5)
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert torch.equal(weights(loaded), weights(model))


def test_what_cannot_be_prepared_is_refused_before_anything_changes():
    model = mlp().half()
    with pytest.raises(TypeError, match="not int"):
        halfstep.Runtime("cpu-bf16").prepare(model, 3)
    assert model[0].weight.dtype == torch.float16


def test_a_weight_that_two_models_share_stays_shared_when_it_moves():
    class Meta(EagerBackend):
        name, device_type = "meta", "meta"

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = original = first.weight
    halfstep.Runtime(Meta()).prepare(first, second)
    assert first.weight is second.weight
    assert (first.weight.is_meta, original.shape) == (True, (2, 2))


def test_a_prepared_model_can_be_compiled_by_hand():
    start, (batch,) = mlp(), batches(8)
    rt, model, optimizer = prepared(start, "bf16")
    micro_step(rt, torch.compile(model, backend="aot_eager"), optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [[batch]]), "bf16")


@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_forward_shows_the_signature_of_the_original(copied):
    original = nn.MultiheadAttention(4, 1)
    model = copied(halfstep.Runtime("cpu-bf16").prepare(original))
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    model.out_proj.weight.data.zero_()
    x = torch.ones(2, 4)
    assert not model.forward(x, x, value=x)[0].any()
