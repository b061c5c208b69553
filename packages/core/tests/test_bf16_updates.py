"""Updates of bf16 weights, against the same optimizer on fp32 weights."""

import functools
import warnings

import pytest
import torch
from bf16_helpers import BF16, Dials, Job, Normalized, in_fp32, share_of_fp32s_move, values
from hypothesis import given, settings
from hypothesis import strategies as st
from pretend_gpu import PretendBackend, count_waits
from pretend_gpu_runner import on_pretend_gpu
from torch import nn, optim

import halfstep
from halfstep.backends import EagerBackend

partial = functools.partial
# A step of bf16 is 0.008 for these weights, and each update is about a fortieth of that.
OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=2e-4),
    "AdamW, decay alone": partial(optim.AdamW, lr=2e-4, eps=1e6, weight_decay=1),
    "Adam": partial(optim.Adam, lr=2e-4, amsgrad=True, weight_decay=0.3, fused=True),
    "SGD": partial(optim.SGD, lr=2e-4),
    "SGD, Nesterov": partial(optim.SGD, lr=3e-5, momentum=0.9, nesterov=True),
    "RMSprop": partial(optim.RMSprop, lr=1e-4, momentum=0.5),
    "RMSprop, foreach": partial(optim.RMSprop, lr=1e-4, foreach=True),
    "Adagrad, fused": partial(optim.Adagrad, lr=1e-3, fused=True),
    "NAdam": partial(optim.NAdam, lr=2e-4),
    "NAdam, foreach": partial(optim.NAdam, lr=2e-4, foreach=True),
    "Adafactor": partial(optim.Adafactor, lr=2e-4),
    "own": partial(Normalized, lr=0.03),
}


class PlainCpu(EagerBackend):
    name, device_type = "plain", "cpu"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_far_below_one_step_add_up(name):
    job = Job(OPTIMIZERS[name]).run(range(100))
    plain, _ = in_fp32(OPTIMIZERS[name], range(100))
    assert share_of_fp32s_move(job.model, plain) == pytest.approx(1, abs=0.03)
    for parameter, state in job.optimizer.state.items():
        large = [t for t in state.values() if getattr(t, "shape", None) == parameter.shape]
        assert {tensor.dtype for tensor in (parameter, *large)} == {BF16}


def test_without_stochastic_rounding_they_would_vanish():
    job = Job(OPTIMIZERS["AdamW"], model=Dials().to(BF16), weights="keep").run(range(20))
    assert torch.equal(values(job.model), values(Dials()))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam], ids=lambda kind: kind.__name__)
def test_the_second_moment_decays(kind):
    job = Job(kind).run([0])
    square = job.optimizer.state[job.model.dials[0]]["exp_avg_sq"]
    before = square.float().mean()
    for _ in range(300):
        job.rt.backward(job.model(0) * 0)
        job.optimizer.step()
        job.optimizer.zero_grad()
    assert square.float().mean() / before == pytest.approx(0.999**300, rel=0.01)


adams = st.fixed_dictionaries(
    {
        "betas": st.tuples(st.sampled_from([0.0, 0.5, 0.9]), st.sampled_from([0.5, 0.999])),
        "eps": st.sampled_from([1e-8, 1e-2]),
        "amsgrad": st.booleans(),
    }
)
sgds = st.sampled_from(
    [{}, {"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.5, "nesterov": True}]
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.tuples(st.sampled_from([optim.Adam, optim.AdamW]), adams)
    | st.tuples(st.just(optim.SGD), sgds),
    st.sampled_from([0, 0.5]),
    st.booleans(),
    st.sampled_from([None, 30.0]),
    st.sampled_from(["cpu-bf16", PlainCpu()]),
)
def test_every_setting_means_what_it_does_in_torch(chosen, decay, maximize, max_norm, backend):
    """Small weights and large updates, so that each element must be right."""
    make = partial(chosen[0], lr=0.1, weight_decay=decay, maximize=maximize, **chosen[1])
    job = Job(make, backend, Dials(0.01), max_grad_norm=max_norm).run(range(4))
    plain, optimizer = in_fp32(make, range(4), max_norm, size=0.01)
    assert (values(job.model) - values(plain)).norm() < 0.012 * values(plain).norm()
    ours, theirs = job.optimizer.state_dict(), optimizer.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(
        ours["state"], theirs["state"], rtol=0.04, atol=0.02, check_dtype=False
    )


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_the_noise_needs_no_generator_and_a_resume_repeats_it(name, tmp_path):
    torch.manual_seed(0)
    before = torch.get_rng_state()
    whole = Job(OPTIMIZERS[name], accumulate=3).run(range(5), spoiled=[1])
    assert torch.equal(torch.get_rng_state(), before)
    whole.rt.save(tmp_path)
    torch.manual_seed(1)
    resumed = Job(OPTIMIZERS[name], accumulate=3)
    resumed.rt.load(tmp_path)
    assert torch.equal(resumed.run(range(5, 12)).state(), whole.run(range(5, 12)).state())


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
@pytest.mark.parametrize("settings", [("fp32", "bf16"), ("bf16", "fp32")], ids="-".join)
def test_a_checkpoint_moves_between_settings_in_the_middle_of_a_window(
    name, settings, tmp_path, caplog
):
    first, second = (Job(OPTIMIZERS[name], weights=each, accumulate=2) for each in settings)
    first.run(range(7)).rt.save(tmp_path)
    second.rt.load(tmp_path)
    assert "values are converted" in caplog.text
    start = values(second.model)
    dial = second.model.dials[0]
    assert dial.grad.dtype is second.optimizer.state[dial]["exp_avg"].dtype is dial.dtype
    moved = values(first.model).mean() - values(first.run(range(7, 160)).model).mean()
    found = start.mean() - values(second.run(range(7, 160)).model).mean()
    assert abs(found / moved - 1) < 0.03


@pytest.mark.parametrize("accumulate", [512, "manual"])
def test_a_window_of_512_keeps_its_gradient(accumulate):
    job, plain = Job(optim.SGD, accumulate=accumulate), Dials()
    for step in range(512):
        (plain(step) / 512).backward()
        job.rt.backward(job.model(step))
        if accumulate == 512 or step == 511:
            job.optimizer.step()
    found, exact = (
        torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (job.model, plain)
    )
    assert found.dtype is BF16
    assert job.optimizer.last_step.grad_norm == pytest.approx(exact.norm().item(), rel=0.005)
    assert (found - exact).norm() < 0.04 * exact.norm()


def test_a_window_keeps_its_gradient_while_it_is_set_aside_for_another_optimizer():
    rt, models = halfstep.Runtime("cpu-bf16", weights="bf16", accumulate=512), [Dials(), Dials()]
    (critic, _), optimizers = rt.prepare(*models), [optim.SGD(m.parameters()) for m in models]
    own, other = rt.prepare(*optimizers)
    for _ in range(512):
        rt.backward(critic(0))
        own.step()
        rt.backward(models[1](0) + critic(1))
        other.step()
        own.zero_grad(), other.zero_grad()
    (plain := Dials())(0).backward()
    exact = nn.utils.get_total_norm([p.grad for p in plain.parameters()]).item()
    assert own.last_step.grad_norm == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_hooks_and_schedulers_see_one_step_with_the_true_gradients(name, when):
    job, norms = Job(OPTIMIZERS[name], max_grad_norm=2.0), []
    gradients = lambda: [p.grad.float() for p in job.model.parameters()]  # noqa: E731
    register = getattr(job.optimizer, f"register_step_{when}_hook")
    register(lambda *_: norms.append(nn.utils.get_total_norm(gradients()).item()))
    scheduler = job.rt.prepare(optim.lr_scheduler.StepLR(job.optimizer.optimizer, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        job.run([0])
        scheduler.step()
    assert norms == pytest.approx([2.0], rel=0.01)


def test_an_optimizer_that_calls_its_closure_does_so_outside_the_rounding():
    class Twice(optim.SGD):
        def step(self, closure):
            closure()
            return super().step(closure)

    job = Job(partial(Twice, lr=2e-4))
    for step in range(100):

        def closure(step=step):
            job.optimizer.zero_grad()
            assert torch.ones(999, dtype=BF16).div(3).unique().numel() == 1
            job.rt.backward(job.model(step))

        job.optimizer.step(closure)
    plain, _ = in_fp32(OPTIMIZERS["SGD"], range(100))
    assert share_of_fp32s_move(job.model, plain) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "kind", [optim.SparseAdam, optim.SGD, optim.Adagrad], ids=lambda kind: kind.__name__
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_add_up_and_leave_other_rows_alone(kind):
    def table():
        return nn.Embedding.from_pretrained(torch.ones(8, 2000), freeze=False, sparse=True)

    job, plain, rows = Job(partial(kind, lr=3e-4), model=table()), table(), torch.tensor([1, 5, 5])
    optimizer = kind(plain.parameters(), lr=3e-4)
    for _ in range(100):
        job.rt.backward(job.model(rows).sum())
        plain(rows).sum().backward()
        for each in job.optimizer, optimizer:
            each.step(), each.zero_grad()
    moved = (1 - job.model.weight.float()).mean(1)
    torch.testing.assert_close(moved, (1 - plain.weight).mean(1), rtol=0.05, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "RMSprop, foreach"])
def test_no_update_holds_the_model_in_fp32(name):
    job = Job(OPTIMIZERS[name], model=Dials(shapes=[(512, 1024)] * 16)).run([0])
    job.rt.backward(job.model(1))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job.optimizer.step()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    per_parameter = torch.tensor(sizes).cumsum(0).max() / len(values(job.model))
    assert per_parameter < (3 if "foreach" in name else 1)  # foreach has bf16 lists of its own


@pytest.mark.parametrize("name", ["AdamW", "SGD, Nesterov"])
@on_pretend_gpu
def test_on_a_device_it_skips_and_accumulates_without_a_wait(name):
    class Resident(Dials):
        def forward(self, step):
            return sum((dial.float() * (1 + step % 3)).sum() for dial in self.dials)

    def trained(backend, model):
        model.dials.append(nn.Parameter(torch.ones(())))  # which stays in fp32
        return Job(OPTIMIZERS[name], backend, model, accumulate=2, max_grad_norm=50.0)

    job, on_cpu = trained(PretendBackend(), Resident()), trained("cpu-bf16", Resident())
    job.run(range(4), spoiled=[0])
    with count_waits() as waits:
        job.run(range(4, 12), spoiled=[7])
    assert waits.blocking == []
    assert job.optimizer.updates == 4
    expected = on_cpu.run(range(12), spoiled=[0, 7]).state().sort().values
    assert (job.state().sort().values - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("on_device", [True, False], ids=["tensor weights", "plain weights"])
@on_pretend_gpu
def test_on_a_device_a_batch_of_weight_0_adds_nothing_even_if_it_is_nan(on_device):
    rt, model = halfstep.Runtime(PretendBackend(), weights="bf16", accumulate=4), nn.Linear(4, 1)
    model.gain = nn.Parameter(torch.ones(()))  # which stays in fp32
    model, optimizer = rt.prepare(model, optim.SGD(model.parameters()))
    for value, weight in (torch.nan, 0), (1.0, 1), (torch.nan, 0), (2.0, 3):
        loss = model(torch.full((4,), value, device=rt.device)).sum() + model.gain * value
        rt.backward(loss, weight=torch.tensor(weight).to(rt.device) if on_device else weight)
        optimizer.step()
    assert optimizer.last_step.status == "applied"
    assert model.weight.grad.tolist() == [pytest.approx([1.75] * 4, rel=0.01)]
    assert model.gain.grad.item() == pytest.approx(1.75)
