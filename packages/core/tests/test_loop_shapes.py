"""Which batch a loss belongs to, and when an epoch closes the window."""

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
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(("name", "transform"), EXACT)
def test_the_updates_are_plain_pytorchs_and_nothing_warns(name, transform):
    check_shape(name, transform)


@pytest.mark.parametrize("name", AHEAD)
@pytest.mark.parametrize(("rounds", "accumulate"), [(5, 3), (6, 2), (5, 2), (4, 3)])
def test_transformed_batches_that_were_drawn_ahead_train_right_or_are_refused(
    name, rounds, accumulate
):
    loop = Loop(transform=True, rounds=rounds, accumulate=accumulate)
    try:
        AHEAD[name](loop)
    except halfstep.HalfstepError as error:
        assert "cannot tell which batch" in str(error)
        loop.rounds = loop.rounds[: loop.optimizer.updates * accumulate]
    if loop.rounds:
        loop.check(loop.rounds, epochs=1)


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_last_batch_may_be_the_first_that_is_cut_in_pieces(rounds):
    loop = Loop(transform=False, rounds=rounds, accumulate=4)
    for inputs, targets in loop.loader:
        pieces = 1 + loop.loader.is_last
        for piece in zip(inputs.chunk(pieces), targets.chunk(pieces), strict=True):
            loop.train(piece)
    assert loop.optimizer.updates == 1
    loop.check(loop.rounds, epochs=1)


def test_a_loop_that_always_leaves_the_last_rows_out_closes_on_the_last_batch():
    loop, closes = Loop(transform=False, rounds=3), []
    for batch in loop.loader:
        loop.train([tensor[:-1] for tensor in batch])
        closes.append(loop.rt.sync_gradients)
    assert closes == [False, True, True]


def test_a_second_step_on_a_batch_that_has_closed_the_epoch_is_refused():
    loop = Loop(transform=True, rounds=1, accumulate=3)
    with pytest.raises(halfstep.HalfstepError, match="close_window=False"):
        slices(loop)


def test_the_last_batch_of_a_shuffled_list_closes_nothing():
    loop = Loop(transform=False, rounds=4)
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


def test_of_two_loaders_it_follows_the_one_that_is_drawn_from_first():
    loop = Loop(transform=False, rounds=3, accumulate=9)
    for replayed, batch in zip(loop.second, loop.loader, strict=False):
        loop.train(batch, 0 * loop.model(replayed[0]).sum())
    loop.check(loop.rounds, epochs=1)


@pytest.mark.parametrize("transform", [False, True])
def test_a_kept_look_at_other_data_does_not_take_the_training_loaders_place(transform):
    loop = Loop(transform=transform)
    next(kept := iter(loop.second))
    for batch in loop.loader:
        loop.train(batch)
    loop.check(loop.rounds, epochs=1)
    kept.close()


def test_a_whole_inner_pass_closes_nothing():
    loop = Loop(transform=False, accumulate=9)
    loop.train(next(outer := iter(loop.loader)))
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
    assert clipped_epoch(5, our_clip) == 2
    assert clipped_epoch(5, torchs_clip) == 1


def test_a_window_whose_edit_cannot_be_repeated_is_not_closed_without_it():
    rt, model, optimizer = prepared(mlp(), accumulate=2)
    for batch in batches(4, 4, 4):
        rt.backward(loss_of(model, batch))
        if rt.sync_gradients:
            torchs_clip(rt, list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(halfstep.HalfstepError, match="cannot repeat"):
        rt.close_window()
    assert optimizer.updates == 1


@pytest.mark.parametrize("when", ["sync_gradients", "every batch", "epoch"])
def test_a_window_that_the_loader_closes_gets_the_tick_that_the_others_get(when):
    loop = Loop(transform=False, rounds=4)
    scheduler = loop.rt.prepare(StepLR(loop.optimizer, 1))
    for _ in range(2):
        for batch in loop.loader:
            if not loop.loader.is_last:
                loop.train(batch)
                if when == "every batch" or (when == "sync_gradients" and loop.rt.sync_gradients):
                    scheduler.step()
        if when == "epoch":
            scheduler.step()
    assert (loop.optimizer.updates, scheduler.last_epoch) == (4, 2 if when == "epoch" else 4)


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


@pytest.mark.parametrize("when", ["epoch", "sync_gradients", "by hand"])
def test_rates_that_move_at_the_right_times_need_no_prepared_scheduler(when):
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


@pytest.mark.parametrize("transform", [False, True])
def test_a_shorter_second_loader_ends_the_epoch_and_its_window(transform):
    loop = Loop(transform=transform)
    for _ in range(2):
        for batch, _ in zip(loop.loader, loop.second, strict=False):
            loop.train(batch)
    loop.check(loop.rounds[:3], epochs=2)
