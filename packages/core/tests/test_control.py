"""Explicit control over windows, what a step reports, and `rt.release`."""

import copy
import gc
import math
import multiprocessing
import weakref

import pytest
import torch
from loops import (
    assert_same_update,
    batches,
    joined,
    loss_of,
    micro_step,
    mlp,
    plain_updates,
    prepared,
    sgd,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_manual_windows_are_those_of_the_loop(precision):
    start, data = mlp(), batches(4, 40, 3, 9, 5, 6)
    rt, model, optimizer = prepared(start, precision, accumulate="manual")
    for index, batch in enumerate(rt.prepare(DataLoader(data, batch_size=None))):
        rt.backward(loss_of(model, batch), weight=len(batch[0]) * 10_000, last=index in (1, 2))
        if index in (2, 3, 5):
            rt.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.updates == 3
    expected = plain_updates(start, [data[:3], data[3:4], data[4:]], max_norm=0.5)
    assert_same_update(start, model, expected, precision)


def test_manual_zero_grad_discards_and_the_end_of_a_loader_closes_nothing():
    start, data = mlp(), batches(4, 5, 6)
    rt, model, optimizer = prepared(start, accumulate="manual")
    for index, batch in enumerate(rt.prepare(DataLoader(data, batch_size=None))):
        rt.backward(loss_of(model, batch), weight=len(batch[0]))
        if index == 0:
            optimizer.zero_grad()
    assert optimizer.updates == 0
    optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data[1:]]))


def test_manual_windows_count_the_backwards_that_reach_them():
    rt, data = halfstep.Runtime("cpu-bf16", precision="fp32", accumulate="manual"), batches(3, 8, 5)
    first, second = mlp(0), mlp(1)
    *models, one, other = rt.prepare(first, second, sgd(first), sgd(second))
    for index, batch in enumerate(data):
        rt.backward(loss_of(models[index % 2], batch), weight=len(batch[0]))
    one.step()
    other.step()
    assert_same_update(mlp(0), first, plain_updates(mlp(0), [data[::2]]))
    assert_same_update(mlp(1), second, plain_updates(mlp(1), [data[1:2]]))


def test_last_is_refused_without_manual():
    rt, model, _ = prepared(mlp(), accumulate=2)
    with pytest.raises(ValueError, match="accumulate='manual'"):
        rt.backward(loss_of(model, batches(4)[0]), last=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_accumulate_changes_between_windows_and_a_checkpoint_keeps_it(tmp_path, precision):
    start, data = mlp(), batches(4, 5, 6, 7, 8, 9)
    rt, model, optimizer = prepared(start, precision)
    micro_step(rt, model, optimizer, data[0])
    rt.accumulate = 3
    micro_step(rt, model, optimizer, data[1])
    with pytest.raises(halfstep.HalfstepError, match="between windows"):
        rt.accumulate = 2
    rt.accumulate = 3
    rt.save(tmp_path)
    rt, model, optimizer = prepared(mlp(1), precision)
    rt.load(tmp_path)
    assert rt.accumulate == 3
    for batch in data[2:4]:
        micro_step(rt, model, optimizer, batch)
    rt.accumulate = "manual"
    rt.backward(loss_of(model, data[4]), weight=8)
    micro_step(rt, model, optimizer, data[5])
    expected = plain_updates(start, [data[:1], data[1:4], data[4:]])
    assert_same_update(start, model, expected, precision)


@pytest.mark.parametrize(("before", "after"), [("manual", "manual"), ("manual", 3), (3, "manual")])
def test_an_open_window_moves_to_and_from_manual(tmp_path, before, after):
    start, data = mlp(), batches(4, 9, 6)
    rt, model, optimizer = prepared(start, "fp16", accumulate=before)
    for batch in data[:2]:
        rt.backward(loss_of(model, batch), weight=len(batch[0]))
        if before != "manual":
            optimizer.step()
    rt.save(tmp_path)
    rt, model, optimizer = prepared(mlp(1), "fp16", accumulate=after)
    rt.load(tmp_path)
    micro_step(rt, model, optimizer, data[2])
    assert_same_update(start, model, plain_updates(start, [data]), "fp16")
    assert optimizer.last_step.loss == pytest.approx(loss_of(start, joined(data)).item(), rel=0.01)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *((name, 1, AttributeError) for name in ("max_grad_norm", "precision", "shard", "scaler")),
        *((name, 1, AttributeError) for name in ("skip_nonfinite", "timeout", "fast_path")),
        ("acumulate", 2, AttributeError),
        ("accumulate", 0, ValueError),
        ("accumulate", "auto", TypeError),
    ],
)
def test_assigning_a_fixed_setting_or_a_wrong_value_is_an_error(name, value, error):
    rt = halfstep.Runtime("cpu-bf16")
    rt.notes = "the user's own"
    with pytest.raises(error, match=name):
        setattr(rt, name, value)
    assert rt.accumulate == 1


def test_accumulate_cannot_be_raised_under_lbfgs():
    rt, *_ = prepared(mlp(), make_optimizer=lambda model: torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="LBFGS"):
        rt.accumulate = 2


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_closed_window_reports_its_loss_and_weight(accumulate):
    start, data = mlp(), batches(4, 7, 19)[-accumulate:]
    rt, model, optimizer = prepared(start, accumulate=accumulate)
    for index, batch in enumerate(data):
        assert (optimizer.last_step.loss, optimizer.last_step.weight) == (None, None)
        empty = index == 1
        loss = loss_of(model, batch) * (math.nan if empty else 1)
        rt.backward(loss / 4, weight=0 if empty else len(batch[0]))
        rt.backward(loss_of(model, batch) * 0.75)
        loss.detach().zero_()  # as a running total may
        optimizer.step()
    real = joined(data[::2])
    assert (optimizer.updates, optimizer.last_step.weight) == (1, len(real[0]))
    assert optimizer.last_step.loss == pytest.approx(loss_of(start, real).item())


def test_windows_can_run_on_across_epochs():
    start, data = mlp(), batches(4, 5, 6)
    rt, model, optimizer = prepared(start, accumulate=2)
    loader = rt.prepare(DataLoader(data, batch_size=None), close_window=False)
    for _ in range(2):
        for batch in loader:
            micro_step(rt, model, optimizer, batch)
    expected = plain_updates(start, [data[:2], [data[2], data[0]], data[1:]])
    assert_same_update(start, model, expected)
    with pytest.raises(ValueError, match="loaders"):
        rt.prepare(mlp(), close_window=False)


def test_released_objects_and_workers_go_and_checkpoints_leave_them_out(tmp_path):
    rt, data = halfstep.Runtime("cpu-bf16", precision="fp16", accumulate=2), batches(4, 4, 4)
    children = set(multiprocessing.active_children())
    net = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    inner = torch.optim.Adam(net.parameters())
    plain_loader = DataLoader(data, batch_size=None, num_workers=1, persistent_workers=True)
    originals = [net, inner, torch.optim.lr_scheduler.StepLR(inner, 1), plain_loader]
    model, optimizer, scheduler, loader = rt.prepare(*originals)
    for batch in loader:
        rt.backward(loss_of(model, batch))
        rt.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert set(multiprocessing.active_children()) > children
    rt.release(model, inner, loader)
    assert set(multiprocessing.active_children()) == children
    assert model(data[0][0]).shape == (4, 3)
    for use in (optimizer.step, scheduler.step, lambda loader=loader: next(iter(loader))):
        with pytest.raises(halfstep.HalfstepError, match="released"):
            use()
    alive = [weakref.ref(each) for each in (*originals, *net.parameters())]
    del net, inner, plain_loader, originals, model, optimizer, scheduler, loader, use
    gc.collect()
    assert not any(each() is not None for each in alive)

    kept = rt.prepare(nn.Linear(2, 2))
    other = halfstep.Runtime("cpu-bf16")
    loaded = other.prepare(nn.Linear(2, 2))
    other.load(rt.save(tmp_path))
    assert torch.equal(weights(loaded), weights(kept))


def test_a_released_optimizer_takes_its_window_along_and_the_model_trains_on():
    start, data = mlp(), batches(4, 5, 6)
    rt, model, optimizer = prepared(start, "fp16", accumulate=2)
    micro_step(rt, model, optimizer, data[0])
    with pytest.raises(ValueError, match="not prepared"):
        rt.release(optimizer, copy.deepcopy(start))
    rt.release(optimizer)
    optimizer = rt.prepare(optimizer)
    for batch in data[1:]:
        micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [data[1:]]), "fp16")
