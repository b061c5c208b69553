"""Which dtype each tensor is kept in, under each `weights=`."""

import copy
import warnings

import pytest
import torch
from loops import assert_same_update, batches, loss_of, micro_step, mlp, plain_updates, sgd
from torch import nn

import halfstep

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def dtypes(module):
    return {tensor.dtype for tensor in module.state_dict().values() if tensor.is_floating_point()}


def network():
    torch.manual_seed(0)
    layers = [nn.LayerNorm(6), nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 3)]
    model = nn.Sequential(*layers)
    model.temperature = nn.Parameter(torch.tensor(4.6))
    model.register_buffer("frequencies", torch.rand(4))
    return model


@pytest.mark.parametrize("loaded_in", [FP32, BF16, FP16])
def test_bf16_leaves_kept_modules_statistics_and_scalars_in_fp32(loaded_in):
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", keep_fp32="4")
    start = network().to(loaded_in)
    start[3].requires_grad_(False)
    model = copy.deepcopy(start)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    assert list(map(dtypes, model)) == [{BF16}, {BF16}, {FP32}, {loaded_in}, {FP32}]
    assert (model.temperature.dtype, model.frequencies.dtype) == (FP32, loaded_in)
    assert torch.equal(model[4].weight, start[4].weight.float())
    micro_step(rt, model, optimizer, *batches(16))
    assert len(optimizer.state) == 8
    assert all(s["exp_avg"].dtype is p.dtype for p, s in optimizer.state.items())


def test_a_model_with_both_dtypes_makes_the_fp32_update_with_one_clip():
    def large_steps(model):
        return torch.optim.SGD(model.parameters(), lr=5, momentum=0.5)

    start, data = network(), batches(9, 30)
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", keep_fp32="4", max_grad_norm=0.2)
    model = copy.deepcopy(start)
    model, optimizer = rt.prepare(model, large_steps(model))
    for batch in data:
        micro_step(rt, model, optimizer, batch)
    plain = plain_updates(start, [[batch] for batch in data], large_steps, 0.2)
    assert_same_update(start, model, plain, "bf16")


def test_layers_added_later_and_state_made_earlier_become_bf16():
    rt, model = halfstep.Runtime("cpu-bf16", weights=torch.bfloat16), mlp()
    model, optimizer = rt.prepare(model, torch.optim.Adagrad(model.parameters()))
    model.append(nn.Linear(3, 3))
    optimizer.add_param_group({"params": model[-1].parameters()})
    assert dtypes(model) == {BF16}
    assert {state["sum"].dtype for state in optimizer.state.values()} == {BF16}


def test_lazy_layers_are_made_in_bf16():
    rt, model = halfstep.Runtime("cpu-bf16", weights="bf16"), nn.LazyLinear(3)
    model, optimizer = rt.prepare(model, sgd(model))
    micro_step(rt, model, optimizer, *batches(4))
    assert dtypes(model) == {BF16}
    assert optimizer.updates == 1


def test_keep_leaves_every_dtype_and_the_optimizers_arithmetic_alone():
    rt, model = halfstep.Runtime("cpu-bf16", weights="keep"), mlp()
    model[0].to(BF16)
    plain, (batch,) = copy.deepcopy(model), batches(8)
    model, optimizer = rt.prepare(model, sgd(model))
    micro_step(rt, model, optimizer, batch)
    with torch.autocast("cpu"):
        outputs = plain(batch[0])
    nn.functional.mse_loss(outputs.float(), batch[1]).backward()
    sgd(plain).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("together", [True, False])
def test_what_needs_gradients_is_upcast_and_a_frozen_teacher_is_not(together):
    rt, student = halfstep.Runtime("cpu-bf16"), mlp().to(BF16)
    teacher = mlp(1).to(BF16).requires_grad_(False)
    optimizer = torch.optim.Adagrad(student.parameters())
    with pytest.warns(UserWarning, match="Upcast 4 .*weights='bf16'"):
        rt.prepare(student, teacher, optimizer if together else None)
    student, teacher, optimizer = rt.prepare(student, teacher, optimizer)
    ((x, _),) = batches(4)
    rt.backward((student(x) - teacher(x)).square().mean())
    optimizer.step()
    assert (dtypes(student), dtypes(teacher)) == ({FP32}, {BF16})
    assert {state["sum"].dtype for state in optimizer.state.values()} == {FP32}


def test_a_model_that_only_an_unprepared_optimizer_trains_is_upcast_before_its_first_step():
    rt, start = halfstep.Runtime("cpu-bf16"), mlp().to(BF16).float()
    with pytest.warns(match="Upcast 4"):
        model, data = rt.prepare(copy.deepcopy(start).to(BF16)), batches(8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    rt.backward(loss_of(model, *data))
    optimizer.step()
    plain = plain_updates(start, [data], lambda m: torch.optim.SGD(m.parameters(), lr=1e-4))
    assert_same_update(start, model, plain, "bf16")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "fp16"}, "range is too narrow"),
        ({"weights": "bf16", "precision": "fp16"}, "lose its range"),
        ({"weights": "bf16", "precision": "fp32"}, "without autocast"),
        ({"weights": "bf-sixteen"}, "'fp32', 'bf16' or 'keep'"),
        ({"weights": None}, "'fp32', 'bf16' or 'keep'"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(options, cause):
    with pytest.raises(ValueError, match=cause):
        halfstep.Runtime("cpu-bf16", **options)


def test_optimizers_that_cannot_work_are_refused_before_anything_changes():
    model = mlp()
    with pytest.raises(ValueError, match="LBFGS"):
        halfstep.Runtime("cpu-bf16", weights="bf16").prepare(
            model, torch.optim.LBFGS(model.parameters())
        )
    assert dtypes(model) == {FP32}
    with pytest.raises(ValueError, match="cannot train fp16"):
        halfstep.Runtime("cpu-bf16", precision="fp16", weights="keep").prepare(sgd(model.half()))


def test_an_operation_that_refuses_mixed_dtypes_names_the_fix():
    class Blend(nn.Linear):
        def forward(self, x):
            return torch.lerp(x, self.bias, 0.5)

    def prepared(**options):
        model = nn.Sequential(Blend(3, 3))
        return halfstep.Runtime("cpu-bf16", weights="bf16", **options).prepare(model, sgd(model))[0]

    with pytest.raises(halfstep.HalfstepError, match="keep_fp32"):
        prepared()(torch.ones(3))
    assert prepared(keep_fp32="0")(torch.ones(3)).dtype is FP32


def test_an_unprepared_optimizer_over_16_bit_weights_is_refused():
    rt, first, second = halfstep.Runtime("cpu-bf16", weights="bf16"), mlp(), mlp(1).to(BF16)
    (first, second, prepared), other = rt.prepare(first, second, sgd(first)), sgd(second)
    with pytest.raises(halfstep.HalfstepError, match="weights of 16 bits"):
        for batch in batches(4, 4):
            rt.backward(loss_of(first, batch) + loss_of(second, batch))
            for optimizer in prepared, other:
                optimizer.step(), optimizer.zero_grad()


STOCK_LAYERS = {
    "lstm": lambda: nn.LSTM(8, 8),
    "gru": lambda: nn.GRU(8, 8),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, norm_first=True),
    "prelu": nn.PReLU,
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "rms norm": lambda: nn.RMSNorm(8),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)),
    "older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", STOCK_LAYERS)
def test_torchs_layers_take_fp32_inputs_and_give_fp32s_gradients(name):
    def loss(model):
        outputs = model(inputs)
        return ((outputs[0] if isinstance(outputs, tuple) else outputs) - 1).pow(3).mean()

    torch.manual_seed(0)
    plain, inputs = STOCK_LAYERS[name](), torch.randn(16, 4, 8)
    rt, model = halfstep.Runtime("cpu-bf16", weights="bf16"), copy.deepcopy(plain)
    model, _ = rt.prepare(model, sgd(model))
    rt.backward(loss(model))
    loss(plain).backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, plain))
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def test_earlier_state_of_a_subclass_with_torchs_step_takes_the_weights_dtype():
    class Decaying(torch.optim.AdamW):
        pass

    model, batch = mlp(), batches(4)[0]
    optimizer = Decaying(model.parameters())
    loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    rt = halfstep.Runtime("cpu-bf16", weights="bf16")
    model, optimizer = rt.prepare(model, optimizer)
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {BF16}


@pytest.mark.parametrize("needs_gradients", [True, False])
def test_bf16_leaves_what_no_optimizer_trains_until_one_does(needs_gradients):
    rt, model = halfstep.Runtime("cpu-bf16", weights="bf16"), mlp()
    model.add_module("momentum", nn.Identity())
    model.momentum.copy = mlp(1).requires_grad_(needs_gradients)
    target, before = mlp(2).requires_grad_(needs_gradients), mlp(2).state_dict()
    model, target, _ = rt.prepare(model, target, sgd(model[:3]))
    assert (dtypes(model[:3]), dtypes(model.momentum)) == ({BF16}, {FP32})
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)
    optimizer = rt.prepare(sgd(target))
    micro_step(rt, target.requires_grad_(), optimizer, *batches(4))
    assert (dtypes(target), optimizer.updates) == ({BF16}, 1)


@pytest.mark.parametrize(("weights", "loaded_in"), [("bf16", FP32), ("fp32", BF16)])
@pytest.mark.filterwarnings("ignore:Upcast")
def test_a_norm_that_trains_only_its_bias_keeps_one_dtype(weights, loaded_in):
    rt, model = halfstep.Runtime("cpu-bf16", weights=weights), network().to(loaded_in)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    model, optimizer = rt.prepare(model, sgd(model))
    micro_step(rt, model, optimizer, *batches(4))
    assert (dtypes(model[0]), dtypes(model[2]), optimizer.updates) == ({FP32}, {FP32}, 1)


@pytest.mark.parametrize("name", ["grid_u", "running_var"])
def test_a_buffers_name_decides_no_dtype(name):
    layer = nn.Linear(4, 4)
    layer.register_buffer(name, torch.ones(4))
    halfstep.Runtime("cpu-bf16", weights="bf16").prepare(layer, sgd(layer))
    assert layer.weight.dtype is BF16
