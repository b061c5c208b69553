"""Habits from other libraries, each of which gets the right update or an error before any."""

import contextlib
import gc
import subprocess
import sys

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
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Detected call")

NOT_PLAIN = [{"precision": "fp16"}, {"accumulate": 2}]


@contextlib.contextmanager
def refused(model, match, error=halfstep.HalfstepError):
    before = weights(model)
    with pytest.raises(error, match=match):
        yield
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("source", ["prepared", "plain", "rows", "transformed"])
@pytest.mark.parametrize("count", [2, 4])
def test_a_count_of_the_users_own(count, source):
    rt, model, optimizer = prepared(mlp(), accumulate=count)
    data = batches(*[4] * 8)
    if source == "rows":
        data = zip(torch.randn(8, 4, 6), torch.randn(8, 4, 3), strict=True)
    elif source != "plain":
        data = rt.prepare(DataLoader(data, None))
    with refused(model, "accumulate='manual'"):
        for index, (x, y) in enumerate(data):
            rt.backward(loss_of(model, (x * 1 if source == "transformed" else x, y)))
            if index % count == count - 1:
                optimizer.step()
                optimizer.zero_grad()


def test_a_critic_may_have_one_backward_for_real_samples_and_one_for_fakes():
    rt, critic, optimizer = prepared(mlp(), accumulate=2)
    generator = nn.Linear(6, 6)
    rt.prepare(generator, sgd(generator))
    for x, _ in batches(4, 4):
        rt.backward(critic(x).mean())
        rt.backward(-critic(generator(x).detach()).mean())
        optimizer.step()
    assert optimizer.updates == 1


@pytest.mark.parametrize("with_loader", [False, True])
def test_a_loop_that_waits_for_sync_gradients_before_it_steps(with_loader):
    rt, model, _ = prepared(mlp(), accumulate=2)
    data = batches(*[4] * 7)
    with refused(model, "after every batch"):
        for batch in rt.prepare(DataLoader(data, None)) if with_loader else data:
            rt.backward(loss_of(model, batch))
            assert not rt.sync_gradients


def test_a_second_weight():
    rt, model, _ = prepared(mlp())
    with refused(model, "one weight", ValueError):
        for batch in batches(1, 9):
            rt.backward(loss_of(model, batch), weight=len(batch[0]))


@pytest.mark.parametrize("options", NOT_PLAIN)
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model: model[0].weight.square().sum().backward(),
    ],
)
def test_an_edit_of_scaled_or_partial_gradients(edit, options):
    rt, model, optimizer = prepared(mlp(), **options)
    with refused(model, r"rt\.clip_grad_norm_"):
        for batch in batches(4, 4):
            rt.backward(loss_of(model, batch))
            edit(model)
            optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_left_from_the_last_update_but_not_zeros(fused):
    rt, model, optimizer = prepared(mlp(), "fp16", lambda m: sgd(m, fused=fused))
    for batch in batches(4, 4):
        optimizer.optimizer.zero_grad(set_to_none=False)
        rt.backward(loss_of(model, batch))
        optimizer.step()
    with refused(model, "left from the last update"):
        rt.backward(loss_of(model, batch))
        optimizer.step()


@pytest.mark.parametrize("of_the_model", [False, True])
def test_zero_grad_after_a_backward_in_mid_window(of_the_model):
    start, data = mlp(), batches(4, 5, 6)
    rt, model, optimizer = prepared(start, accumulate=2)
    zero_grad = (model if of_the_model else optimizer).zero_grad
    rt.backward(loss_of(model, data[2]))
    zero_grad()
    micro_step(rt, model, optimizer, data[0])
    rt.backward(loss_of(model, data[1]), weight=5)
    with refused(model, "weight=0"):
        zero_grad()
    optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data[:2]]))


@pytest.mark.parametrize("options", [*NOT_PLAIN, {"max_grad_norm": 1}])
@pytest.mark.parametrize("prepare_it", [False, True])
def test_an_optimizer_that_is_not_what_prepare_returned(prepare_it, options):
    rt, model = halfstep.Runtime("cpu-bf16", **options), mlp()
    optimizer = sgd(model)
    model, _ = rt.prepare(model, optimizer if prepare_it else None)
    with refused(model, "Pass every optimizer"):
        micro_step(rt, model, optimizer, batches(4)[0])


@pytest.mark.parametrize("loose", [False, True])
def test_one_of_two_optimizers_that_was_not_prepared(loose):
    rt, model, optimizer = prepared(mlp(), "fp16", lambda m: sgd(m if loose else m[0]))
    gain = nn.Parameter(torch.ones(3))
    other = torch.optim.SGD([gain] if loose else model[2].parameters(), 0.1, fused=True)
    for batch in batches(4, 4, 4):  # Parameters that merely get gradients are no fault.
        micro_step(rt, lambda x: model(x) * gain, optimizer, batch)
    with refused(model, "This SGD"):
        other.step()
    assert gain.tolist() == [1, 1, 1]


def test_other_optimizers_may_step_where_that_is_right():
    start, data = mlp(), batches(4)
    watching, *job = prepared(start, "fp16")
    micro_step(watching, *job, data[0])
    rt, model = halfstep.Runtime("cpu-bf16", precision="fp32"), mlp()
    micro_step(rt, rt.prepare(model), sgd(model), data[0])
    assert_same_update(start, model, plain_updates(start, [data]))


@pytest.mark.parametrize("before_prepare", [False, True])
@pytest.mark.parametrize("make", [lambda o: CosineAnnealingLR(o, 9), lambda o: StepLR(o, 4)])
def test_a_scheduler_that_was_not_prepared(make, before_prepare):
    rt, model, optimizer = prepared(mlp(), accumulate=4)
    scheduler, rates = make(optimizer.optimizer if before_prepare else optimizer), []
    optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    with pytest.raises(halfstep.HalfstepError, match="scheduler that was not prepared"):
        for batch in batches(*[4] * 8):
            micro_step(rt, model, optimizer, batch)
            scheduler.step()
    assert set(rates) <= {0.1}


@pytest.mark.parametrize("take", [lambda scores: scores, lambda scores: scores.mean()])
def test_a_gather_without_its_gradient_inside_a_loss(take):
    rt, model, optimizer = prepared(mlp())
    scores = model(batches(4)[0][0])[:, 0]
    with refused(model, "grad=True"):
        rt.backward(rt.gather({"scores": take(scores)})["scores"].logsumexp(0) - scores[0])
    scores = model(batches(4)[0][0])[:, 0]
    rt.backward(scores.mean() * rt.gather(scores, grad=False).mean())
    assert rt.gather(take(scores)).numpy().size
    optimizer.step()
    assert optimizer.updates == 1


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kept_as", ["fp32", "bf16"])
def test_a_plain_backward_sums_as_ours_does(kept_as, recompute):
    def gradients(**options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(2, 8), nn.Linear(8, 8), nn.LayerNorm(8))
        model = halfstep.Runtime("cpu-bf16", **options).prepare(net) if options else net
        model(torch.arange(4096) % 2)[:, 0].mean().backward()
        return net[0].weight.grad.float(), net[2].bias.grad.float()

    for ours, exact in zip(
        gradients(weights=kept_as, recompute=recompute), gradients(), strict=True
    ):
        assert (ours - exact).norm() < 0.03 * exact.norm()


def test_a_forward_without_a_backward_leaves_no_graph_behind():
    class Saved:
        alive = 0

        def __init__(self, tensor):
            Saved.alive += 1

        def __del__(self):
            Saved.alive -= 1

    _, model, _ = prepared(mlp(), "bf16")
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(Saved, print):
            outputs = model(torch.ones(2, 6))
        assert Saved.alive
        del outputs
        assert not Saved.alive
    finally:
        gc.enable()


def test_an_iterator_that_is_alive_at_exit_prints_nothing():
    program = """
import torch, halfstep
rt = halfstep.Runtime("cpu-bf16", precision="fp32")
batches = iter(rt.prepare(torch.utils.data.DataLoader(range(9))))
next(batches)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
