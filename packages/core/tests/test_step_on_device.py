"""The step on the pretend GPU, where weights and verdicts are tensors and each wait is seen."""

import copy
import functools
import math

import pytest
import torch
from loops import assert_same_update, batches, gradient_times, loss_of, mlp, plain_updates, sgd
from pretend_gpu import DEVICE, PretendBackend, count_waits
from pretend_gpu_runner import launch_on_pretend_gpus, needs_pretend_gpu, on_pretend_gpu
from torch import nn
from torch.utils.data import DataLoader

import halfstep
from halfstep.testing import run_checks

OPTIMIZERS = {
    "fused adamw": lambda m: torch.optim.AdamW(m.parameters(), lr=0.02, eps=0.1, fused=True),
    "fused sgd": lambda m: sgd(m, momentum=0.9, weight_decay=0.05, fused=True),
    "default adamw": lambda m: torch.optim.AdamW(m.parameters(), lr=0.02, eps=0.1),
    "adamw": lambda m: torch.optim.AdamW(m.parameters(), lr=0.02, eps=0.1, foreach=True),
}


class Job:
    def __init__(self, precision, name="fused adamw", start=None, backend=None, **options):
        options.setdefault("scaler", {"init_scale": 1024, "growth_interval": 3})
        self.rt = rt = halfstep.Runtime(backend or PretendBackend(precision), **options)
        model = copy.deepcopy(start or mlp())
        optimizer = OPTIMIZERS[name](model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer, self.scheduler = rt.prepare(model, optimizer, scheduler)

    def step(self, batch, weight=None, spoiler=1.0, clip=None):
        batch = [self.rt.backend.transfer(tensor) for tensor in batch]
        if weight is None:
            weight = torch.ones_like(batch[0][:, 0]).sum()
        self.rt.backward(gradient_times(loss_of(self.model, batch), spoiler), weight=weight)
        if clip:
            self.rt.clip_grad_norm_(self.model.parameters(), clip)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def on_cpu(self):
        return copy.deepcopy(self.rt.unwrap(self.model)).cpu()


def plain(windows, name, max_norm=None, start=None):
    def scheduled(model):
        optimizer = OPTIMIZERS[name](model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    return plain_updates(start or mlp(), windows, scheduled, max_norm)


def waits_in_four_updates(precision, name, by_hand=False):
    data = batches(*[4, 9] * 6)
    job = Job(precision, name, accumulate=2, max_grad_norm=None if by_hand else 0.1)
    # On several ranks a loader waits now and then, to share its indices.
    loader = iter(data if job.rt.world_size > 1 else job.rt.prepare(DataLoader(data, None)))
    for _ in range(4):
        job.step(next(loader), clip=by_hand and 0.1)
    with count_waits() as waits:
        for batch in loader:
            job.step(batch, clip=by_hand and 0.1)
    assert job.optimizer.updates == job.scheduler.last_epoch == 6
    if job.rt.world_size == 1:
        expected = plain([data[at : at + 2] for at in range(0, 12, 2)], name, 0.1)
        assert_same_update(mlp(), job.on_cpu(), expected, precision)
    return waits.blocking, waits.events


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("name", ["fused adamw", "fused sgd", "default adamw"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_pretend_gpu
def test_a_fused_optimizer_never_makes_the_host_wait(precision, name, by_hand):
    blocking, events = waits_in_four_updates(precision, name, by_hand)
    assert blocking == []
    # Each verdict is taken in with the optimizer and a whole forward queued behind it.
    assert len(events) == 4
    assert min(event.queued_after for event in events) > 10


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_pretend_gpu
def test_any_other_optimizer_waits_once(precision):
    blocking, events = waits_in_four_updates(precision, "adamw")
    assert ([wait.kind for wait in blocking], events) == (["read"] * 4, [])


@needs_pretend_gpu
def test_two_ranks_do_not_wait_either():
    def rank():
        return [waits_in_four_updates(each, "fused adamw")[0] for each in ("bf16", "fp16")]

    assert launch_on_pretend_gpus(rank, 2) == [[[], []]] * 2


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("name", ["fused adamw", "fused sgd"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_pretend_gpu
def test_late_verdicts_show_the_loop_what_prompt_ones_do(precision, name, watched):
    data, spoiled = batches(*[4] * 9), {0, 3, 4, 8}
    late = Job(precision, name)
    prompt = Job(precision, name, backend=halfstep.get_backend("cpu-bf16", precision=precision))
    seen = {}
    for job in (late, prompt):
        scaler, results, looks = job.rt.scaler, [], []
        for index, batch in enumerate(data):
            job.step(batch, spoiler=math.inf if index in spoiled else 1.0)
            results.append(job.optimizer.last_step)
            if watched or index == 8:
                look = [
                    scaler.get_scale,
                    job.scheduler.get_last_lr,
                    lambda job=job: job.optimizer.step_was_skipped,
                    lambda job=job: job.optimizer.param_groups[0]["lr"],
                    lambda job=job: job.optimizer.updates,
                    lambda job=job: len(job.optimizer.state),
                ]
                looks.append([each() for each in look[index % 6 :] + look[: index % 6]])
        seen[job] = looks, [(r.status, r.reason, r.scale, r.weight) for r in results]
    assert seen[late] == seen[prompt]
    assert isinstance(late.rt.scaler, halfstep.Scaler)
    expected = plain([[batch] for at, batch in enumerate(data) if at not in spoiled], name)
    assert_same_update(mlp(), late.on_cpu(), expected, precision)


@on_pretend_gpu
def test_a_save_right_after_a_skip_holds_that_skip(tmp_path):
    job, resumed = Job("fp16"), Job("fp16")
    job.step(batches(4)[0])
    job.step(batches(4)[0], spoiler=math.inf)
    resumed.rt.load(job.rt.save(tmp_path))
    assert resumed.optimizer.step_was_skipped
    assert (resumed.rt.scaler.get_scale(), resumed.scheduler.last_epoch) == (512, 1)
    assert {state["step"].item() for state in resumed.optimizer.state.values()} == {1}


@on_pretend_gpu
def test_a_divergence_is_raised_at_the_same_step():
    job, steps = Job("bf16"), 0
    with pytest.raises(halfstep.DivergenceError):
        for steps in range(1, 99):  # noqa: B007
            job.step(batches(4)[0], spoiler=math.nan)
    assert steps == 20


@pytest.mark.parametrize("name", ["fused adamw", "adamw"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@on_pretend_gpu
def test_a_literal_zero_among_tensor_weights(precision, name):
    job, data = Job(precision, name, accumulate=2), batches(4, 5, 6, 7, 8, 9)
    for index, batch in enumerate(data):
        job.step(batch, weight=None if index else 0)
    assert job.optimizer.updates == 3
    expected = plain([data[1:2], data[2:4], data[4:]], name)
    assert_same_update(mlp(), job.on_cpu(), expected, precision)


@pytest.mark.parametrize("name", ["fused sgd", "adamw"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("guard", [False, True])
@on_pretend_gpu
def test_a_tensor_weight_of_zero_acts_as_the_number_does(guard, accumulate, name):
    job, data = Job("fp32", name, accumulate=accumulate, skip_nonfinite=guard), batches(*[4] * 6)
    zero, results = torch.zeros((), device=DEVICE), []
    for index, batch in enumerate(data):
        job.step(batch, *((zero, math.nan) if index in (1, 2, 3) else ()))
        results.append(job.optimizer.last_step)
    assert (results[3].status, results[3].reason) == ("skipped", "zero total weight")
    windows = [data[:1], data[4:]] if accumulate == 2 else [data[:1], data[4:5], data[5:]]
    assert job.scheduler.last_epoch == len(windows)
    assert_same_update(mlp(), job.on_cpu(), plain(windows, name))


@pytest.mark.parametrize("weight", [-1.0, math.nan, math.inf])
@on_pretend_gpu
def test_an_invalid_weight_on_the_device_skips_and_is_reported(weight):
    job = Job("bf16", accumulate=2)
    job.step(batches(4)[0], torch.full((), weight, device=DEVICE))
    job.step(batches(4)[0])
    with pytest.raises(ValueError, match="weight must be finite"):
        job.optimizer.last_step.status  # noqa: B018
    assert all(map(torch.equal, job.on_cpu().parameters(), mlp().parameters()))


@on_pretend_gpu
def test_two_losses_with_one_tensor_weight_need_no_read():
    job, (batch,) = Job("bf16", accumulate=2), batches(4)
    on_device = [tensor.to(DEVICE) for tensor in batch]
    weight = torch.full((), 4, device=DEVICE)
    with count_waits() as waits:
        for _ in range(2):
            job.rt.backward(loss_of(job.model, on_device), weight=weight)
        job.optimizer.step()
    assert waits.blocking == []


@on_pretend_gpu
def test_statistics_are_mended_before_the_host_knows_of_the_skip():
    job = Job("fp16", start=nn.Sequential(mlp(), nn.BatchNorm1d(3)))
    (batch,) = batches(8)
    job.step(batch)
    good = job.on_cpu().state_dict()
    with count_waits() as waits:
        job.step((batch[0] * math.inf, batch[1]))
    assert waits.blocking == []
    torch.testing.assert_close(job.on_cpu().state_dict(), good, rtol=0, atol=0)


@on_pretend_gpu
def test_the_conformance_suite_counts_waits():
    class Waiting(PretendBackend):
        def read_later(self, tensor):
            return functools.partial(list, tensor.tolist())

    sound, waiting = (run_checks(each, ["host_waits"])[0] for each in (PretendBackend, Waiting))
    assert (sound.status, sound.detail) == ("passed", "0 per update, with a fused optimizer")
    assert (waiting.status, waiting.detail) == (
        "failed",
        "the host waited 3 times in 3 updates, not 0",
    )
