import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loops import assert_same_update, batches, loss_of, mlp, plain_updates, prepared, sgd

import halfstep


def make_scaler(**settings):
    return halfstep.get_backend("cpu-bf16", precision="fp16").make_scaler(**settings)


def step(scaler, parameter, overflow):
    optimizer = torch.optim.SGD([parameter], lr=1)
    optimizer.zero_grad()
    scaler.scale(parameter.sum() * (math.inf if overflow else 1)).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_backend_alone_makes_the_fp32_update(precision):
    start, (batch,) = mlp(), batches(8)
    backend = halfstep.get_backend("cpu-bf16", precision=precision)
    scaler, model = backend.make_scaler(init_scale=256), backend.place(copy.deepcopy(start))
    assert isinstance(backend, halfstep.Backend)
    assert isinstance(scaler, halfstep.Scaler)
    assert isinstance(backend.collectives, halfstep.Collectives)
    optimizer = sgd(model)
    with backend.autocast():
        loss = loss_of(model, batch)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    assert_same_update(start, model, plain_updates(start, [[batch]], max_norm=0.1), precision)


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.integers(1, 3))
def test_it_moves_as_gradscaler_does_and_each_loads_the_others_state(overflows, interval):
    settings = {"init_scale": 4096.0, "growth_interval": interval}
    scalers = [make_scaler(**settings), torch.amp.GradScaler("cpu", **settings)]
    parameters = [torch.zeros(1, requires_grad=True) for _ in scalers]
    for overflow in overflows:
        for scaler, parameter in zip(scalers, parameters, strict=True):
            step(scaler, parameter, overflow)
        assert scalers[0].get_scale() == scalers[1].get_scale()
        ours, theirs = (scaler.state_dict() for scaler in scalers)
        scalers = [make_scaler(), torch.amp.GradScaler("cpu")]
        scalers[0].load_state_dict(theirs)
        scalers[1].load_state_dict(ours)
    assert parameters[0].item() == parameters[1].item() == -overflows.count(False)


@pytest.mark.parametrize(("overflow", "limit"), [(True, 2), (False, 32)])
def test_the_scale_stays_between_its_limits(overflow, limit):
    scaler = make_scaler(init_scale=8, min_scale=2, max_scale=32, growth_interval=1)
    for _ in range(6):
        step(scaler, torch.zeros(1, requires_grad=True), overflow)
    assert scaler.get_scale() == limit


def test_unscaling_twice_is_an_error():
    scaler, optimizer = make_scaler(), sgd(mlp())
    scaler.unscale_(optimizer)
    with pytest.raises(halfstep.HalfstepError, match="already unscaled"):
        scaler.unscale_(optimizer)


def test_a_prepared_optimizer_is_not_unscaled_from_outside():
    rt, _, optimizer = prepared(mlp(), "fp16")
    with pytest.raises(halfstep.HalfstepError, match="unscale_gradients"):
        rt.scaler.unscale_(optimizer)
