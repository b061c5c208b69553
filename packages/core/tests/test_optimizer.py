import copy
import functools
import math
import pickle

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
from torch.optim.optimizer import register_optimizer_step_post_hook

import halfstep

COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=0.1)


def test_it_is_a_true_optimizer_over_the_inner_one():
    rt, model, optimizer = prepared(mlp(), make_optimizer=adam, accumulate=2)
    inner, calls = optimizer.optimizer, []
    assert isinstance(optimizer, torch.optim.Optimizer)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    for batch in batches(4, 4):
        micro_step(rt, model, optimizer, batch)
    state = optimizer.state_dict()
    state["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(state)
    assert calls == ["pre", "post", "save"]
    assert inner.param_groups[0]["lr"] == 0.5
    for name in ("state", "param_groups", "defaults"):
        assert getattr(optimizer, name) is getattr(inner, name)


@pytest.mark.filterwarnings("error")
def test_whatever_watches_an_optimizers_step_still_sees_it():
    rt, model, optimizer = prepared(mlp())
    inner, seen = optimizer.optimizer, []
    scheduler = rt.prepare(torch.optim.lr_scheduler.StepLR(inner, 1))

    def update():
        micro_step(rt, model, optimizer, batches(4)[0])
        scheduler.step()

    with register_optimizer_step_post_hook(lambda *_: seen.append("global hook")):
        update()
    with torch.autograd.profiler.profile() as profile:
        update()
    seen += [event.name for event in profile.function_events if "Optimizer.step" in event.name]
    step = inner.step
    inner.step = functools.wraps(step)(lambda: (seen.append("own wrapper"), step()))
    update()
    assert seen == ["global hook", "Optimizer.step#SGD.step", "own wrapper"]


def test_a_pre_hook_of_a_fused_optimizer_sees_true_gradients():
    start, (batch,), seen = mlp(), batches(4), []
    rt, model, optimizer = prepared(start, "fp16", lambda m: sgd(m, fused=True))
    optimizer.register_step_pre_hook(lambda *_: seen.append(model[2].bias.grad.clone()))
    micro_step(rt, model, optimizer, batch)
    loss_of(start, batch).backward()
    torch.testing.assert_close(seen[0], start[2].bias.grad, rtol=0.01, atol=0)


def test_a_group_added_later_is_unscaled_too():
    start, (batch,) = mlp(), batches(4)
    rt, model, optimizer = prepared(start, "fp16", lambda m: sgd(m[0]))
    optimizer.add_param_group({"params": model[2].parameters()})
    micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [[batch]]), "fp16")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("old_style", [True, False])
def test_zero_grad_honours_set_to_none(set_to_none, old_style):
    class OldStyle(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad()

    kind = OldStyle if old_style else torch.optim.SGD
    rt, model, optimizer = prepared(mlp(), "fp16", lambda m: kind(m.parameters(), lr=0.1))
    rt.backward(loss_of(model, batches(4)[0]))
    optimizer.step()
    optimizer.zero_grad(set_to_none=set_to_none)
    gradient = model[0].weight.grad
    assert gradient is None if set_to_none else not gradient.any()


@pytest.mark.filterwarnings("ignore:Seems like")  # torch says so of any copied scheduler
@pytest.mark.parametrize("copier", COPIERS)
def test_copies_train_their_own_weights(copier):
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, "fp16", adam)
    scheduler = rt.prepare(torch.optim.lr_scheduler.LinearLR(optimizer, 1.0))
    micro_step(rt, model, optimizer, data[0])
    before = weights(model)
    twins = copier((model, optimizer, scheduler))
    other = halfstep.Runtime("cpu-bf16", precision="fp16", scaler={"init_scale": 64})
    twin, twin_optimizer, twin_scheduler = other.prepare(*twins)
    micro_step(other, twin, twin_optimizer, data[1])
    twin_scheduler.step()
    assert torch.equal(weights(model), before)
    assert (scheduler.last_epoch, twin_scheduler.last_epoch) == (0, 1)
    assert_same_update(start, twin, plain_updates(start, [data[:1], data[1:]], adam), "fp16")


@pytest.mark.filterwarnings("ignore:Seems like", "ignore:Detected call")
def test_a_copied_scheduler_follows_the_copied_optimizer():
    rt, model, optimizer = prepared(mlp())
    scheduler = rt.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    twin, twin_optimizer, twin_scheduler = copy.deepcopy((model, optimizer, scheduler))
    loss_of(twin, batches(4)[0]).backward()
    twin_optimizer.step()
    twin_scheduler.step()
    assert (scheduler.last_epoch, twin_scheduler.last_epoch) == (0, 1)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=3)


def closure_for(rt, model, optimizer, batch, spoilers=()):
    spoilers = iter(spoilers)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, batch) * next(spoilers, 1)
        rt.backward(loss) if rt else loss.backward()
        return loss

    return closure


@pytest.mark.parametrize(
    ("precision", "scale"), [("fp32", 1), ("fp16", 2.0**10), ("fp16", 2.0**30)]
)
def test_lbfgs_matches_fp32_even_if_the_scale_starts_too_high(precision, scale):
    start, (batch,) = mlp(), batches(32)
    rt, model, optimizer = prepared(start, precision, lbfgs, scaler={"init_scale": scale})
    loss = optimizer.step(closure_for(rt, model, optimizer, batch))
    expected = copy.deepcopy(start)
    plain = lbfgs(expected)
    assert loss.item() == pytest.approx(
        plain.step(closure_for(None, expected, plain, batch)).item(), rel=0.01
    )
    assert optimizer.last_step.status == "applied"
    # LBFGS works on differences of gradients, which magnifies their rounding.
    assert_same_update(start, model, expected, "bf16" if precision == "fp16" else precision)


def test_a_nan_in_the_middle_of_an_lbfgs_step_undoes_it():
    rt, model, optimizer = prepared(mlp(), "bf16", lbfgs)
    optimizer.step(closure_for(rt, model, optimizer, batches(8)[0], [1, math.nan]))
    assert optimizer.step_was_skipped
    assert torch.equal(weights(model), weights(mlp()))
    assert not optimizer.state


def test_an_ordinary_optimizers_closure_accumulates_and_lbfgs_is_refused():
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, "fp16", accumulate=2)
    losses = [optimizer.step(closure_for(rt, model, optimizer, batch)) for batch in data]
    assert losses[0].item() == pytest.approx(loss_of(start, data[0]).item(), rel=0.01)
    assert_same_update(start, model, plain_updates(start, [data]), "fp16")
    with pytest.raises(ValueError, match="accumulate=1"):
        rt.prepare(lbfgs(mlp()))


def test_schedulefree_switches_between_train_and_eval():
    schedulefree = pytest.importorskip("schedulefree")

    def make(model):
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05, eps=0.1)
        made.append(optimizer)
        optimizer.train()
        return optimizer

    start, data, made = mlp(), batches(4, 9, 4, 9, 4, 9), []
    expected = plain_updates(start, [data[:2], data[2:4], data[4:]], make)
    rt, model, optimizer = prepared(start, "fp16", make, accumulate=2)
    optimizer.eval()
    optimizer.train()
    for batch in data:
        micro_step(rt, model, optimizer, batch)
    training = weights(model)
    optimizer.eval()
    made[0].eval()
    assert not torch.equal(weights(model), training)
    assert_same_update(start, model, expected, "fp16")


@pytest.mark.parametrize("name", ["Lomo", "AdaLomo"])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_lomo_updates_in_backward_and_follows_its_scheduler(name, clip, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)  # AdaLomo insists on a GPU
    kind = getattr(pytest.importorskip("lomo_optim"), name)
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, "fp32", lambda m: kind(m, lr=0.1, clip_grad_norm=clip))
    scheduler = rt.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    expected = copy.deepcopy(start)
    plain = kind(expected, lr=0.1, clip_grad_norm=clip)
    for batch, rate in zip(data, [0.1, 0.05], strict=True):
        micro_step(rt, model, optimizer, batch)
        scheduler.step()
        loss = loss_of(expected, batch)
        if clip:
            plain.grad_norm(loss)
        plain.fused_backward(loss, rate)
    assert_same_update(start, model, expected)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"accumulate": 2}, "accumulate"),
        ({"max_grad_norm": 1}, "clip"),
        ({"precision": 16}, "fp16"),
    ],
)
def test_what_lomo_cannot_do_is_refused_at_prepare(options, named):
    with pytest.raises(ValueError, match=named):
        prepared(mlp(), make_optimizer=pytest.importorskip("lomo_optim").Lomo, **options)


def test_a_per_epoch_plateau_scheduler_gets_its_metric():
    rt, model, optimizer = prepared(mlp(), accumulate=2)
    scheduler = rt.prepare(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    for metric in (1.0, 2.0):
        for batch in batches(4, 4, 4, 4):
            micro_step(rt, model, optimizer, batch)
        scheduler.step(metric)
    assert scheduler.get_last_lr() == pytest.approx([0.01])


def test_a_scheduler_whose_optimizer_is_not_prepared_says_so():
    scheduler = torch.optim.lr_scheduler.StepLR(sgd(nn.Linear(1, 1)), 1)
    with pytest.raises(halfstep.HalfstepError, match=r"optimizer to rt\.prepare"):
        halfstep.Runtime("cpu-bf16").prepare(scheduler).step()
