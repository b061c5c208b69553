import copy
import math

import pytest
import torch
from loops import (
    assert_same_update,
    batches,
    gradient_times,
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

import halfstep


def two_models(**options):
    options.setdefault("scaler", {"init_scale": 256, "growth_interval": 1})
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", **options)
    first, second = mlp(0), mlp(1)
    return rt, *rt.prepare(first, second, sgd(first), sgd(second))


@pytest.mark.parametrize("backwards_first", [True, False])
def test_both_match_fp32_and_the_scale_moves_once(backwards_first):
    (batch,) = batches(8)
    rt, first, second, first_optimizer, second_optimizer = two_models()
    rt.backward(loss_of(first, batch))
    if backwards_first:
        rt.backward(loss_of(second, batch))
    first_optimizer.step()
    assert rt.scaler.get_scale() == 256
    if not backwards_first:
        rt.backward(loss_of(second, batch))
    second_optimizer.step()
    assert rt.scaler.get_scale() == 512
    for seed, model in enumerate([first, second]):
        assert_same_update(mlp(seed), model, plain_updates(mlp(seed), [[batch]]), "fp16")


def test_each_window_takes_the_weights_of_the_backwards_that_reach_it():
    ours, theirs = batches(2, 30), batches(40, 3, seed=2)
    rt, first, second, *optimizers = two_models(accumulate=2)
    for own, other in zip(ours, theirs, strict=True):
        rt.backward(loss_of(first, own), weight=len(own[0]))
        rt.backward(loss_of(second, other), weight=len(other[0]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_update(mlp(0), first, plain_updates(mlp(0), [ours]), "fp16")
    assert_same_update(mlp(1), second, plain_updates(mlp(1), [theirs]), "fp16")


def test_an_overflow_skips_one_optimizer_and_backs_off_once():
    (batch,) = batches(8)
    rt, first, second, *optimizers = two_models()
    rt.backward(gradient_times(loss_of(first, batch), math.inf))
    rt.backward(loss_of(second, batch))
    for optimizer in optimizers:
        optimizer.step()
    assert [optimizer.step_was_skipped for optimizer in optimizers] == [True, False]
    assert rt.scaler.get_scale() == 128
    assert_same_update(mlp(1), second, plain_updates(mlp(1), [[batch]]), "fp16")


@pytest.mark.parametrize(("spoiler", "scale"), [(1, 256), (math.inf, 128)])
def test_gradients_that_wait_outlast_the_other_optimizers_updates(spoiler, scale):
    (batch,) = batches(8)
    rt, first, second, first_optimizer, second_optimizer = two_models()
    rt.backward(loss_of(second, batch))
    for _ in range(2):
        micro_step(
            rt, first, first_optimizer, batch, lambda m, b: gradient_times(loss_of(m, b), spoiler)
        )
    assert rt.scaler.get_scale() == scale
    second_optimizer.step()
    assert_same_update(mlp(1), second, plain_updates(mlp(1), [[batch]]), "fp16")


def test_an_optimizer_out_of_use_does_not_stop_the_scale():
    rt, first, _, optimizer, _ = two_models()
    for batch in batches(4, 4, 4, 4):
        micro_step(rt, first, optimizer, batch)
    assert rt.scaler.get_scale() == 256 * 8


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_gans_critic_drops_what_the_generators_loss_sent_it(accumulate):
    def critic_loss(critic, generator, batch):
        return (critic(generator(batch[0]).detach()) - critic(batch[1]) + 1).square().mean()

    def generator_loss(critic, generator, batch):
        return (critic(generator(batch[0])) - 3).square().mean()

    data = batches(*[4] * accumulate)
    start = nn.ModuleList([nn.Linear(3, 1), mlp()])
    rt = halfstep.Runtime(
        "cpu-bf16", precision="fp16", accumulate=accumulate, scaler={"init_scale": 64}
    )
    ours = copy.deepcopy(start)
    *models, critic_optimizer, generator_optimizer = rt.prepare(*ours, *map(sgd, ours))
    closes = []
    for batch in data:
        for optimizer, loss in [
            (critic_optimizer, critic_loss),
            (generator_optimizer, generator_loss),
        ]:
            optimizer.zero_grad()
            rt.backward(loss(*models, batch))
            closes.append(rt.sync_gradients)
            optimizer.step()
    assert closes == [False] * (2 * accumulate - 2) + [True, True]

    expected = copy.deepcopy(start)
    critic_loss(*expected, joined(data)).backward()
    sgd(expected[0]).step()
    # Only the generator's last micro-batch meets the updated critic.
    critics = [start[0]] * (accumulate - 1) + [expected[0]]
    for critic, batch in zip(critics, data, strict=True):
        (generator_loss(critic, expected[1], batch) / accumulate).backward()
    sgd(expected[1]).step()
    for index in range(2):
        assert_same_update(start[index], ours[index], expected[index], "fp16")


def test_a_new_optimizer_can_take_over_the_same_parameters():
    start, data = mlp(), batches(4, 9, 4, 9, 4, 9)
    rt, model, optimizer = prepared(start, "fp16", accumulate=2)
    for index, batch in enumerate(data):
        if index == 2:
            optimizer = rt.prepare(sgd(model))
        rt.backward(loss_of(model, batch), weight=len(batch[0]))
        rt.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    expected = plain_updates(start, [data[:2], data[2:4], data[4:]], max_norm=0.1)
    assert_same_update(start, model, expected, "fp16")


def test_two_optimizers_cannot_unscale_the_same_gradients():
    rt, model, optimizer = prepared(mlp(), "fp16")
    rival = rt.prepare(sgd(model))
    rt.backward(loss_of(model, batches(4)[0]))
    optimizer.step()
    before = weights(model)
    with pytest.raises(halfstep.HalfstepError, match="share parameters"):
        rival.step()
    assert torch.equal(weights(model), before)


def test_two_critics_under_one_optimizer_can_be_zeroed_one_by_one():
    data, start = batches(4, 4), nn.ModuleList([mlp(0), mlp(1), nn.Linear(6, 6)])
    rt, ours = halfstep.Runtime("cpu-bf16", precision="fp32", accumulate=2), copy.deepcopy(start)
    *critics, generator, first, second = rt.prepare(*ours, sgd(ours[:2]), sgd(ours[2]))
    for batch in data:
        for critic in critics:
            critic.zero_grad()
        rt.backward(sum(loss_of(critic, batch) for critic in critics))
        first.step()
        generator.zero_grad()
        rt.backward(sum(critic(generator(batch[0])).sum() for critic in critics))
        second.step()
    for index in range(2):
        assert_same_update(start[index], ours[index], plain_updates(start[index], [data]))
