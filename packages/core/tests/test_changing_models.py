import copy
import math

import pytest
import torch
from changing_models import SCENARIOS, Optional, OwnStep, Pair, momentum, using
from loops import (
    assert_same_update,
    batches,
    loss_of,
    micro_step,
    mlp,
    plain_updates,
    prepared,
    weights,
)
from torch import nn

import halfstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_one_rank(name, accumulate):
    SCENARIOS[name]({"accumulate": accumulate})


def test_a_new_layer_is_kept_in_fp32_if_its_name_matches():
    rt, model, optimizer = prepared(mlp(), "bf16", keep_fp32="[23]")
    model.append(layer := nn.Linear(3, 3))
    seen = []
    layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    micro_step(rt, model, optimizer, batches(4)[0])
    assert seen == [torch.float32]
    assert len(model[2]._forward_pre_hooks) == 1


def test_gradients_that_were_spent_at_a_save_come_back_as_zeros_if_the_loop_zeroes(tmp_path):
    pair, (batch,) = Pair(Optional(), {}), batches(4)
    pair.rt.backward(using(head=True)(pair.model, batch))
    pair.optimizer.step()
    pair.rt.save(tmp_path)
    rt, model, optimizer = prepared(Optional(), "fp32", momentum)
    rt.load(tmp_path)
    optimizer.zero_grad(set_to_none=False)
    assert not model.head.weight.grad.any()
    assert model.table.weight.grad is None


def test_statistics_that_were_nan_at_a_save_are_mended_after_the_resume(tmp_path):
    def job():
        return prepared(nn.Sequential(mlp(), nn.BatchNorm1d(3)), accumulate=2)

    (rt, model, optimizer), (batch,) = job(), batches(4)
    for _ in range(2):
        micro_step(rt, model, optimizer, batch)
    good = model[1].running_var.clone()
    micro_step(rt, model, optimizer, (batch[0] * math.nan, batch[1]))
    rt.save(tmp_path)
    rt, model, optimizer = job()
    rt.load(tmp_path)
    micro_step(rt, model, optimizer, batch)
    assert torch.equal(model[1].running_var, good)


def test_statistics_that_the_user_loaded_are_the_ones_put_back():
    rt, model, optimizer = prepared(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
    model[1].running_mean.fill_(7)
    micro_step(rt, model, optimizer, (torch.full((4, 6), math.nan), torch.ones(4, 3)))
    assert model[1].running_mean.tolist() == [7] * 3


def test_an_overflow_under_a_closure_that_only_returns_the_loss_skips_and_backs_off_once():
    rt, model, optimizer = prepared(mlp(), "fp16", lambda m: OwnStep(m.parameters(), 0.1))
    rt.backward(loss := loss_of(model, batches(4)[0]) * 1e9)
    optimizer.step(lambda: loss)
    assert (optimizer.step_was_skipped, rt.scaler.get_scale()) == (True, 512)
    assert torch.equal(weights(model), weights(mlp()))


class SharpnessAware(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        moves = {p: 0.5 * p.grad for p in self.param_groups[0]["params"]}
        for parameter, move in moves.items():
            parameter += move
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for parameter, move in moves.items():
            parameter -= move
        super().step()


@pytest.mark.parametrize("accumulate", [1, "manual"])
def test_a_sharpness_aware_optimizer_sees_true_gradients_both_times(accumulate):
    def make(model):
        return SharpnessAware(model.parameters(), 0.1)

    pair, (batch,) = Pair(mlp(), {"accumulate": accumulate}, make, "fp16"), batches(4)
    for backward, model, optimizer in (
        (pair.rt.backward, pair.model, pair.optimizer),
        (torch.Tensor.backward, pair.plain, pair.plain_optimizer),
    ):

        def closure(backward=backward, model=model):
            backward(loss_of(model, batch))

        for _ in range(2):
            closure()
            optimizer.step(closure)
            optimizer.zero_grad()
    pair.check()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_trains_and_its_statistics_are_mended():
    rt, model = (
        halfstep.Runtime("cpu-bf16"),
        torch.jit.script(nn.Sequential(mlp(), nn.BatchNorm1d(3))),
    )
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
    (batch,) = batches(4)
    micro_step(rt, model, optimizer, batch)
    good = copy.deepcopy(model.state_dict())
    micro_step(rt, model, optimizer, (batch[0] * math.nan, batch[1]))
    assert optimizer.updates == 1
    torch.testing.assert_close(model.state_dict(), good, rtol=0, atol=0)


def test_lazy_layers_are_taken_in_once_they_have_run():
    rt = halfstep.Runtime("cpu-bf16")
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
    (batch,) = batches(4)
    for spoiler in (1, math.nan):
        micro_step(rt, model, optimizer, (batch[0] * spoiler, batch[1]))
    assert optimizer.updates == model[1].num_batches_tracked == 1
    assert model[1].running_var.isfinite().all()


def test_a_plain_backward_before_a_closure_that_only_returns_the_loss():
    (batch,), make = batches(4), lambda model: OwnStep(model.parameters(), 0.1)
    _, model, optimizer = prepared(mlp(), "fp32", make)
    (loss := loss_of(model, batch)).backward()
    optimizer.step(lambda: loss)
    assert_same_update(mlp(), model, plain_updates(mlp(), [[batch]]))
    _, model, optimizer = prepared(mlp(), "fp16", make)
    (loss := loss_of(model, batch)).backward()
    with pytest.raises(halfstep.HalfstepError, match=r"rt\.backward"):
        optimizer.step(lambda: loss)
