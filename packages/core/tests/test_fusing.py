"""The fused kernel is chosen where the user left that open, and only where it is right."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import assert_same_update, batches, loss_of, micro_step, mlp, plain_updates, prepared
from torch import nn, optim

import halfstep
from halfstep._step import fusing


def is_fused(step):
    with torch.autograd.profiler.profile() as profile:
        step()
    return any(event.name.startswith("aten::_fused_") for event in profile.function_events)


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad])
@pytest.mark.parametrize("own", [{}, {"fused": False}, {"foreach": False}, {"foreach": True}])
def test_it_is_chosen_unless_the_user_chose_and_the_settings_stay_theirs(kind, own):
    if not hasattr(kind(mlp().parameters(), fused=True), "_step_supports_amp_scaling"):
        pytest.skip("this torch does not say that the kernel takes a divisor")
    rt, model, optimizer = prepared(mlp(), "fp32", lambda m: kind(m.parameters(), **own))
    step = functools.partial(micro_step, rt, model, optimizer, *batches(4))
    step()
    assert is_fused(step) == (not own)
    plain = kind(mlp().parameters(), **own)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    optimizer.load_state_dict(optimizer.state_dict())
    assert is_fused(step) == (not own)


decays = {"weight_decay": st.sampled_from([0, 0.1]), "maximize": st.booleans()}
choices = st.one_of(
    st.tuples(
        st.sampled_from([optim.Adam, optim.AdamW]),
        st.fixed_dictionaries({"amsgrad": st.booleans(), "eps": st.just(0.01), **decays}),
    ),
    st.tuples(
        st.just(optim.SGD),
        st.fixed_dictionaries(
            {
                "momentum": st.sampled_from([0, 0.9]),
                "dampening": st.sampled_from([0, 0.5]),
                **decays,
            }
        ),
    ),
    st.tuples(
        st.just(optim.Adagrad),
        st.fixed_dictionaries({"lr_decay": st.just(0.1), "eps": st.just(0.01), **decays}),
    ),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(choices, st.sampled_from([None, 0.1]))
def test_it_makes_the_plain_update_under_every_setting(choice, max_norm):
    def make(model):
        return choice[0](model.parameters(), lr=0.05, **choice[1])

    start, data = mlp(), batches(3, 8, 5, 2, 7, 4)
    rt, model, optimizer = prepared(start, "fp32", make, accumulate=2, max_grad_norm=max_norm)
    for batch in data:
        micro_step(rt, model, optimizer, batch)
    windows = [data[at : at + 2] for at in (0, 2, 4)]
    assert_same_update(start, model, plain_updates(start, windows, make, max_norm))


class Awkward(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        values = torch.randn(4, 6, 3, 3, dtype=torch.cfloat if kind == "complex" else None)
        self.kind, self.bias = kind, nn.Parameter(torch.ones(1))
        self.weight = nn.Parameter(values[:, ::2] if kind == "strided" else values)
        self.table = nn.Embedding(3, 2, sparse=kind == "sparse")

    def forward(self, step):
        if self.kind == "relaid" and step == 1:  # which leaves the optimizer's state as it was
            self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)
        loss = self.bias.square().sum() + self.table(torch.tensor([1])).sum()
        return loss if self.kind == "late" and not step else loss + self.weight.abs().pow(3).sum()


@pytest.mark.parametrize("kind", ["complex", "strided", "relaid", "late", "sparse"])
def test_tensors_that_the_kernel_would_get_wrong_take_the_plain_step(kind):
    rt, plain, model = halfstep.Runtime("cpu-bf16", precision="fp32"), Awkward(kind), Awkward(kind)
    theirs, ours = (optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (plain, model))
    model, ours = rt.prepare(model, ours)
    for step in range(3):
        plain(step).backward()
        rt.backward(model(step))
        for each in ours, theirs:
            each.step(), each.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_backward_through_weights_that_have_since_changed_is_still_an_error():
    rt, model, optimizer = prepared(mlp())
    stale = loss_of(model, *batches(4))
    micro_step(rt, model, optimizer, *batches(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rt.backward(stale)


def test_the_norm_of_a_large_gradient_is_exact():
    rt = halfstep.Runtime("cpu-bf16", precision="fp32")
    weight = nn.Parameter(torch.zeros(8_000_003))
    slope, optimizer = torch.rand_like(weight), rt.prepare(optim.SGD([weight]))
    rt.backward(weight @ slope)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(slope.double().norm().item(), rel=1e-5)


@pytest.mark.parametrize("own", [{}, {"fused": True}])
def test_a_torch_that_takes_no_divisor_gets_true_gradients(monkeypatch, request, own):
    never = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr(optim.SGD, "_step_supports_amp_scaling", never, raising=False)
    monkeypatch.setattr(optim.SGD, "grad_scale", property(lambda self: None), raising=False)
    fusing._has_kernel.cache_clear()
    request.addfinalizer(fusing._has_kernel.cache_clear)

    def make(model):
        return optim.SGD(model.parameters(), lr=0.05, **own)

    start, data = mlp(), batches(3, 8)
    rt, model, optimizer = prepared(start, "fp32", make, accumulate=2, max_grad_norm=0.1)
    for batch in data:
        micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [data], make, 0.1))
