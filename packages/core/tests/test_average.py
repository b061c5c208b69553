"""rt.average, against the same arithmetic by hand in fp32."""

import copy

import pytest
import torch
from bf16_helpers import BF16, Dials, Job, values
from loops import batches, loss_of, micro_step, mlp, sgd
from pretend_gpu import PretendBackend, count_waits
from pretend_gpu_runner import on_pretend_gpu
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel

import halfstep


def slow_adam(parameters):
    return torch.optim.AdamW(parameters, lr=2e-3)


def flat(state):
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in state.values())
    return torch.cat([tensor.cpu().flatten() for tensor in whole])


def follows_each_applied_update(folder, **options):
    job = Job(slow_adam, accumulate=2, **options)
    average, by_hand = job.rt.average(job.model, decay=0.9), values(job.model)
    for step in range(21):
        if job.run([step], spoiled=[6]).optimizer.last_step.status == "applied":
            by_hand = by_hand.lerp(values(job.model), 0.1)
    assert job.optimizer.updates == 9
    assert list(average.state_dict()) == list(job.model.state_dict())
    torch.testing.assert_close(flat(average.state_dict()), by_hand, rtol=0, atol=1e-6)

    own = values(job.model)
    with average.applied():
        rounded = flat(average.state_dict()).to(job.model.dials[0].dtype)
        assert torch.equal(values(job.model), rounded.float())
        job.rt.export(job.model, f"{folder}/average.safetensors")
    assert torch.equal(values(job.model), own)
    assert torch.equal(flat(load_file(f"{folder}/average.safetensors")), flat(average.state_dict()))

    job.rt.save(f"{folder}/run")
    resumed = Job(slow_adam, accumulate=2, **options)
    again = resumed.rt.average(resumed.model, decay=0.9)
    resumed.rt.load(f"{folder}/run")
    job.run(range(21, 26)), resumed.run(range(21, 26))
    assert torch.equal(flat(again.state_dict()), flat(average.state_dict()))


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_it_follows_each_applied_update_and_is_exported_and_saved(weights, tmp_path):
    follows_each_applied_update(tmp_path, weights=weights)


@on_pretend_gpu
def test_a_device_moves_it_or_skips_without_a_wait():
    job = Job(slow_adam, PretendBackend())
    average = job.rt.average(job.model, 0.5)
    job.run(range(2))
    before = flat(average.state_dict())
    job.rt.backward(job.model(2) * torch.nan)
    with count_waits() as waits:
        job.optimizer.step()
    assert waits.blocking == []
    assert torch.equal(flat(average.state_dict()), before)


def test_it_begins_at_the_weights_that_were_loaded_after_it_and_holds_nothing_frozen():
    rt, model, loaded = halfstep.Runtime("cpu-bf16"), mlp(), mlp(1)
    model[0].requires_grad_(False)
    model, optimizer = rt.prepare(model, sgd(model))
    average = rt.average(model, 0.75)
    model.load_state_dict(loaded.state_dict())
    micro_step(rt, model, optimizer, *batches(4))
    assert average.state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()
    model[0].requires_grad_(True)
    micro_step(rt, model, optimizer, *batches(4))
    expected = loaded[0].weight.lerp(model[0].weight, 0.25)
    torch.testing.assert_close(average.state_dict()["0.weight"], expected)


def test_it_follows_an_optimizer_that_calls_its_closure():
    rt, model, (batch,) = halfstep.Runtime("cpu-bf16", precision="fp32"), mlp(), batches(8)
    model, optimizer = rt.prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=3))
    average = rt.average(model, 0.5)

    def closure():
        rt.backward(loss := loss_of(model, batch))
        return loss

    optimizer.step(closure)
    expected = (flat(mlp().state_dict()) + flat(model.state_dict())) / 2
    torch.testing.assert_close(flat(average.state_dict()), expected)


def test_what_would_lose_the_models_own_weights_is_refused(tmp_path):
    job = Job(slow_adam)
    average = job.rt.average(job.model, 0.5)
    own = values(job.run(range(3)).model)
    for call in (lambda: job.rt.save(tmp_path)), (lambda: job.run([3])):
        with (
            pytest.raises(halfstep.HalfstepError, match="inside average"),
            average.applied(),
        ):
            call()
    assert torch.equal(values(job.model), own)


def test_wrong_arguments_name_the_fix():
    job = Job(slow_adam)
    with pytest.raises(ValueError, match="prepare returned"):
        job.rt.average(Dials())
    for decay in 999, "0.9", float("nan"):
        with pytest.raises(ValueError, match="from 0 to 1"):
            job.rt.average(job.model, decay)
    narrow = AveragedModel(copy.deepcopy(job.model))
    assert narrow.module.dials[0].dtype is BF16
    for call in (lambda: job.rt.register("average", narrow)), (lambda: job.rt.prepare(narrow)):
        with pytest.raises(ValueError, match=r"rt\.average"):
            call()
