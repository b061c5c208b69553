"""How a loop draws its batches, and the habits that it may bring from elsewhere."""

import copy

import pytest
import torch
from loop_shapes import AHEAD, EXACT, Loop, check_shape, slices
from loops import (
    assert_same_update,
    batches,
    loss_of,
    micro_step,
    mlp,
    plain_updates,
    prepared,
    sgd,
)
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(("name", "transform"), EXACT)
def test_the_updates_are_plain_pytorchs_and_nothing_warns(name, transform):
    check_shape(name, transform)


@pytest.mark.parametrize("name", AHEAD)
def test_transformed_batches_that_were_drawn_ahead_draw_a_warning(name):
    with pytest.warns(UserWarning, match="cannot tell which batch"):
        AHEAD[name](Loop(transform=True, accumulate=3))


def test_a_window_that_closed_too_early_is_reported_and_the_next_epoch_is_right():
    loop = Loop(transform=False, rounds=1, accumulate=3)
    with pytest.warns(UserWarning, match="closed a window early"):
        slices(loop)
    before = loop.optimizer.updates
    slices(loop)
    assert loop.optimizer.updates - before == 1


def test_the_last_batch_of_a_shuffled_cache_closes_nothing_and_says_so():
    loop = Loop(transform=False, rounds=4)
    with pytest.warns(UserWarning, match="shuffles them"):
        for batch in list(loop.loader)[::-1]:
            loop.train(batch)
    loop.check(loop.rounds[::-1], epochs=1)


def test_features_of_a_frozen_model_stand_for_their_batch():
    loop = Loop(transform=False)
    frozen = loop.rt.prepare(nn.Hardtanh(-99, 99))
    with torch.no_grad():
        features = [(frozen(inputs), targets) for inputs, targets in loop.loader]
    for batch in features:
        loop.train(batch)
    loop.check(loop.rounds, epochs=1)


def test_a_break_leaves_the_window_open_for_the_next_epoch():
    loop = Loop(transform=False)
    for batch in loop.loader:
        loop.train(batch)
        break
    for batch in loop.loader:
        loop.train(batch)
    loop.check(loop.rounds[:1] + loop.rounds, epochs=1)


def test_an_optimizer_moves_on_to_the_next_loader():
    loop = Loop(transform=True)
    for loader in (loop.loader, loop.second):
        for batch in loader:
            loop.train(batch)
    assert loop.optimizer.updates == 3 + 2


def test_each_of_two_optimizers_follows_its_own_loader():
    loop, other = Loop(transform=False, rounds=6), mlp(1)
    other, optimizer = loop.rt.prepare(other, sgd(other))
    for batch in loop.loader:
        loop.train(batch)
        micro_step(loop.rt, other, optimizer, next(loop.endless))
    loop.check(loop.rounds, epochs=1)
    assert_same_update(mlp(1), other, plain_updates(mlp(1), [loop.other[:2], loop.other[2:]] * 2))


def test_a_loop_without_a_prepared_training_loader_ignores_the_validation_loader():
    loop = Loop(transform=False, rounds=6)
    for batch in loop.data:
        loop.train(batch)
        with torch.no_grad():
            loop.model(next(loop.endless)[0])
    loop.check(loop.rounds, epochs=1)


def test_two_training_loaders_in_an_unclear_order_draw_a_warning():
    loop = Loop(transform=False)
    with pytest.warns(UserWarning, match="Prepare the main loader first"):
        for replayed, batch in zip(loop.endless, loop.loader, strict=False):
            loop.train(batch, loop.model(replayed[0]).sum())


def test_a_whole_inner_pass_closes_nothing_and_says_so():
    loop = Loop(transform=False, accumulate=9)
    loop.train(next(outer := iter(loop.loader)))
    with pytest.warns(UserWarning, match="second loader"):
        for batch in loop.second:
            loop.train(batch)
    assert loop.optimizer.updates == 0
    outer.close()


def clipped_epoch(skipped, clip):
    start, data = mlp(), batches(*[4] * 6)
    rt, model, optimizer = prepared(start, "fp16", accumulate=3)
    for index, batch in enumerate(rt.prepare(DataLoader(data, batch_size=None))):
        if index != skipped:
            rt.backward(loss_of(model, batch))
            if rt.sync_gradients:
                clip(rt, list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
    del data[skipped]
    windows = [data[:3], data[3:]][: optimizer.updates]
    assert_same_update(start, model, plain_updates(start, windows, max_norm=0.05), "fp16")
    return optimizer.updates


def our_clip(rt, parameters):
    rt.clip_grad_norm_(parameters, 0.05)


def torchs_clip(rt, parameters):
    rt.unscale_gradients()
    nn.utils.clip_grad_norm_(parameters, 0.05)


def test_no_update_escapes_its_clip():
    assert clipped_epoch(1, our_clip) == clipped_epoch(1, torchs_clip) == 2
    with pytest.warns(UserWarning, match="sync_gradients was never True"):
        assert clipped_epoch(5, our_clip) == 2
    with pytest.warns(UserWarning, match="stays open"):
        assert clipped_epoch(5, torchs_clip) == 1


def test_a_clip_outlasts_a_resume(tmp_path):
    start, data = mlp(), batches(4)
    rt, model, optimizer = prepared(start, accumulate=2)
    rt.backward(loss_of(model, data[0]))
    rt.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    rt.save(tmp_path)
    rt, model, optimizer = prepared(mlp(1), accumulate=2)
    rt.load(tmp_path)
    rt.close_window()
    assert_same_update(start, model, plain_updates(start, [data], max_norm=0.05))


@pytest.mark.parametrize(("count", "with_loader"), [(2, True), (4, True), (4, False)])
def test_a_count_of_the_users_own_draws_a_warning(count, with_loader):
    rt, model, optimizer = prepared(mlp(), accumulate=count)
    data = batches(*[4] * 8)
    with pytest.warns(UserWarning, match="accumulate='manual'"):
        for index, batch in enumerate(rt.prepare(DataLoader(data, None)) if with_loader else data):
            rt.backward(loss_of(model, batch))
            if index % count == count - 1:
                optimizer.step()
                optimizer.zero_grad()


def test_no_prepared_optimizer_draws_a_warning_only_where_it_matters():
    for precision in ("bf16", "fp16"):
        rt = halfstep.Runtime("cpu-bf16", precision=precision)
        loss = loss_of(rt.prepare(mlp()), batches(4)[0])
        if precision == "bf16":
            rt.backward(loss)
    with pytest.warns(UserWarning, match="No optimizer has been prepared"):
        rt.backward(loss)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loose", [False, True])
def test_one_of_two_optimizers_that_was_not_prepared_draws_a_warning(loose, fused):
    rt, model, optimizer = prepared(mlp(), "fp16", lambda m: sgd(m if loose else m[0]))
    gain = nn.Parameter(torch.ones(3))
    other = torch.optim.SGD([gain] if loose else model[2].parameters(), 1e-6, fused=fused)
    for index, batch in enumerate(batches(*[4] * 4)):
        loss = loss_of(lambda x: model(x) * gain, batch)
        if index < 3:  # Parameters that merely get gradients are no fault.
            rt.backward(loss)
        if index == 2:
            other.step()
        if index < 3:
            optimizer.step()
            model.zero_grad()
    with pytest.warns(UserWarning, match="no prepared optimizer has it"):
        rt.backward(loss)


@pytest.mark.parametrize("before_prepare", [False, True])
@pytest.mark.parametrize("make", [lambda o: CosineAnnealingLR(o, 9), lambda o: StepLR(o, 4)])
def test_an_unprepared_scheduler_draws_a_warning(make, before_prepare):
    rt, model, optimizer = prepared(mlp(), accumulate=4)
    scheduler = make(optimizer.optimizer if before_prepare else optimizer)
    with pytest.warns(UserWarning) as heard:
        for batch in batches(*[4] * 8):
            micro_step(rt, model, optimizer, batch)
            scheduler.step()
    assert any("prepared scheduler" in str(warning.message) for warning in heard)


@pytest.mark.parametrize("when", ["epoch", "sync_gradients", "by hand"])
def test_rates_that_move_at_the_right_times_draw_none(when):
    loop = Loop(transform=False, rounds=4)
    scheduler = None if when == "by hand" else StepLR(loop.optimizer, 1, 0.5)
    for _ in range(2):
        for batch in loop.loader:
            loop.train(batch)
            if when == "by hand":
                loop.optimizer.param_groups[0]["lr"] *= 0.5
            elif when == "sync_gradients" and loop.rt.sync_gradients:
                scheduler.step()
        if when == "epoch":
            scheduler.step()
    halvings = {"epoch": 2, "sync_gradients": 4, "by hand": 8}[when]
    assert loop.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 2**halvings)


def test_a_copy_of_a_loader_has_no_part_in_the_job():
    loop = Loop(transform=False, accumulate=9)
    for batch in copy.deepcopy(loop.loader):
        loop.train(batch)
    assert loop.optimizer.updates == 0


def test_a_batch_of_the_users_own_class_arrives_as_it_is():
    class Rows(list):
        def __init__(self, samples, name):
            super().__init__([torch.stack(samples)])
            self.name = name

    loader = DataLoader(torch.ones(2, 6), 2, collate_fn=lambda samples: Rows(samples, "kept"))
    assert [batch.name for batch in halfstep.Runtime("cpu-bf16").prepare(loader)] == ["kept"]


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_left_from_the_last_update_draw_a_warning(fused):
    rt, model, optimizer = prepared(mlp(), "fp16", lambda m: sgd(m, fused=fused))
    with pytest.warns(UserWarning, match="left from the last update"):
        for batch in batches(4, 4):
            rt.backward(loss_of(model, batch))
            optimizer.step()


def test_a_shorter_second_loader_leaves_the_window_open_and_says_so():
    loop = Loop(transform=False)
    with pytest.warns(UserWarning, match="ran out before"):
        for batch, _ in zip(loop.loader, loop.second, strict=False):
            loop.train(batch)
    loop.rt.close_window()
    loop.check(loop.rounds[:3], epochs=1)


@pytest.mark.parametrize("original", [True, False])
def test_an_optimizer_that_would_escape_max_grad_norm_draws_a_warning(original):
    rt, model = halfstep.Runtime("cpu-bf16", max_grad_norm=1), mlp()
    optimizer = sgd(model)
    rt.prepare(model, optimizer if original else None)
    with pytest.warns(UserWarning, match="unclipped"):
        for batch in batches(4, 4, 4):
            micro_step(rt, model, optimizer, batch)
