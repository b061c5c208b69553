"""Loop shapes and changing models on two ranks, replicated and sharded."""

import functools
import itertools
import math

import changing_models
import interruptions
import loop_shapes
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
)
from rank_steps import collectives_in
from scenario_runs import fail_on_warnings, launched, require_success
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.ranks

LAYOUTS = {"ddp": {}, "shard": {"shard": True}}
KEPT_GATHERED = {"shard": {"reshard_after_forward": False, "cast_parameters": True}}


def an_unrecognised_filler_is_refused(name):
    with pytest.raises(halfstep.HalfstepError, match="cannot tell which batch"):
        loop_shapes.AHEAD[name](loop_shapes.Loop(transform=True, accumulate=3))


def a_second_loaders_filler_never_trains(options):
    loop = loop_shapes.Loop(transform=False, rounds=3, accumulate=3, **options)
    for batch, other in zip(loop.loader, loop.endless, strict=False):
        loop.train(batch, loss_of(loop.model, other) * (math.nan if loop.second.is_filler else 0))
    loop.check(loop.rounds, epochs=1)
    longer, shorter = loop.rt.prepare(*(DataLoader(batches(*[2] * n), None) for n in (4, 3)))
    with pytest.raises(halfstep.HalfstepError, match="shorter loader first"):
        for batch, other in zip(longer, shorter, strict=False):
            loop.train(batch, loss_of(loop.model, other))


def a_scheduler_acts_on_the_mean_of_the_ranks_metrics():
    rt, model, optimizer = prepared(mlp())
    scheduler = rt.prepare(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    for metrics in (1.0, 1.0), (1.2, 0.6), (0.5, 1.5):
        micro_step(rt, model, optimizer, batches(4)[0])
        scheduler.step(torch.tensor(metrics[rt.rank]))
    assert (scheduler.best, *scheduler.get_last_lr()) == pytest.approx((0.9, 0.01))


def an_unprepared_optimizer_is_refused_even_after_a_plain_backward():
    rt = halfstep.Runtime("cpu-bf16")
    loss_of(model := rt.prepare(mlp()), batches(4)[0]).backward()
    with pytest.raises(halfstep.HalfstepError, match="Pass every optimizer"):
        sgd(model).step()


def failed_backwards(options):
    """With shards, a backward communicates all along, so it must fail on every rank."""
    for then, failing in itertools.product(
        ("continue", "step", "zero_grad and step"), [{0, 1}] if options else [{1}, {0, 1}]
    ):
        for accumulate, at in (1, 1), (3, 0), (3, 1), (3, 2):
            interruptions.check_a_failed_backward(at, failing, then, accumulate, **options)


def zero_grad_cannot_take_a_batch_back():
    with pytest.raises(halfstep.HalfstepError, match="weight=0"):
        interruptions.drop_a_batch_on_all_ranks()


def manual_windows_reduce_once_and_report_to_one_rank(options):
    rt, model, optimizer = prepared(mlp(), "fp16", accumulate="manual", **options)
    data = batches(3, 20, 5, 9)
    for hint in (True, False):
        first, second = data[rt.rank :: 2]
        quiet = collectives_in(lambda b=first: rt.backward(loss_of(model, b), len(b[0])))
        busy = collectives_in(lambda b=second, h=hint: rt.backward(loss_of(model, b), len(b[0]), h))
        assert (bool(quiet), bool(busy)) == (False, hint)
        optimizer.step()
        optimizer.zero_grad()
        if hint and rt.rank == 1:
            assert optimizer.last_step.weight == 37
            wanted = loss_of(mlp(), joined(data)).item()
            assert optimizer.last_step.loss == pytest.approx(wanted, rel=0.01)
    assert_same_update(mlp(), model, plain_updates(mlp(), [data, data]), "fp16")


def a_filler_is_in_neither_loss_nor_weight():
    loop = loop_shapes.Loop(transform=False, rounds=2)
    for batch in loop.loader:
        loop.train(batch)
    whole = joined(loop.data)
    assert loop.optimizer.last_step.weight == len(whole[0])
    assert loop.optimizer.last_step.loss == pytest.approx(loss_of(mlp(), whole).item())


def a_released_model_makes_room_for_the_next(options):
    rt, model, optimizer = prepared(mlp(1), **options)
    data = batches(4, 6)
    for _ in range(2):
        rt.backward(loss_of(model, data[rt.rank]), len(data[rt.rank][0]))
        optimizer.step()
        if options:
            with pytest.raises(ValueError, match="Release both"):
                rt.release(model)
        rt.release(model, optimizer)
        trained, model = model, mlp()
        model, optimizer = rt.prepare(model, sgd(model))
    assert_same_update(mlp(), trained, plain_updates(mlp(), [data]))


class MakesItsActivation(torch.nn.Linear):
    def forward(self, x):
        self.activation = torch.nn.Tanh()
        return self.activation(super().forward(x))


def a_layer_without_weights_rebuilds_nothing(options):
    model = MakesItsActivation(6, 3)
    model.register_buffer("unchanged", torch.ones(1))
    pair = changing_models.Pair(model, options)
    pair.update()
    pair.update()
    seen = collectives_in(pair.update)
    assert sum("broadcast" in name for name in seen) == 1  # of the buffers, as in any update
    pair.check()


SCENARIOS = {
    **{
        f"{name}-{'transformed' if transform else 'as is'}-{layout}": functools.partial(
            loop_shapes.check_shape, name, transform, **options
        )
        for name, transform in loop_shapes.EXACT
        for layout, options in LAYOUTS.items()
        if not (transform and options)
    },
    **{
        f"{name}-{layout}-{accumulate}": functools.partial(
            scenario, options | {"accumulate": accumulate}
        )
        for name, scenario in changing_models.SCENARIOS.items()
        for layout, options in LAYOUTS.items()
        for accumulate in (1, 2)
    },
    "unfrozen while gathered": functools.partial(
        changing_models.a_16_bit_layer_is_unfrozen_after_an_evaluation, KEPT_GATHERED
    ),
    **{
        f"{scenario.__name__}-{layout}": functools.partial(scenario, options)
        for scenario in (
            manual_windows_reduce_once_and_report_to_one_rank,
            a_released_model_makes_room_for_the_next,
            a_layer_without_weights_rebuilds_nothing,
            a_second_loaders_filler_never_trains,
            failed_backwards,
        )
        for layout, options in LAYOUTS.items()
    },
    **{
        f"unrecognised-{name}": functools.partial(an_unrecognised_filler_is_refused, name)
        for name in loop_shapes.AHEAD
    },
    "plateau": a_scheduler_acts_on_the_mean_of_the_ranks_metrics,
    "unprepared": an_unprepared_optimizer_is_refused_even_after_a_plain_backward,
    "taken back": zero_grad_cannot_take_a_batch_back,
    "filler": a_filler_is_in_neither_loss_nor_weight,
}


def set_up():
    fail_on_warnings()
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, request.module, 2, set_up)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
