import copy
import math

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

every_precision = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])


def fused_adamw(model):
    """A large epsilon keeps Adam sensitive to the gradient's size, not to rounding near zero."""
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.1, fused=True)


@every_precision
def test_micro_batches_of_10_and_100_give_the_gradient_of_the_joined_batch(precision):
    start, data = mlp(), batches(10, 100)
    rt, model, optimizer = prepared(start, precision, accumulate=2)
    for batch in data:
        rt.backward(loss_of(model, batch), weight=torch.tensor(len(batch[0])))
        optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data]), precision)
    loss_of(start, joined(data)).backward()
    true_norm = nn.utils.clip_grad_norm_(start.parameters(), math.inf).item()
    assert optimizer.last_step.grad_norm == pytest.approx(true_norm, rel=0.02)


def test_a_window_of_one_in_fp32_is_plain_pytorch_bit_for_bit():
    start, data = mlp(), batches(7, 9, 5)
    rt, model, optimizer = prepared(start)
    for batch in data:
        micro_step(rt, model, optimizer, batch)
    assert torch.equal(weights(model), weights(plain_updates(start, [[b] for b in data])))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_total_weight_of_zero_skips_with_its_own_reason(precision):
    rt, model, optimizer = prepared(mlp(), precision, accumulate=2)
    for batch in batches(4, 4):
        rt.backward(loss_of(model, batch), weight=0)
        optimizer.step()
    assert (optimizer.last_step.status, optimizer.last_step.reason) == (
        "skipped",
        "zero total weight",
    )
    assert optimizer.last_step.scale == rt.scaler.get_scale()
    assert torch.equal(weights(model), weights(mlp()))


def test_the_nan_mean_of_an_empty_micro_batch_does_not_spoil_its_window():
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, accumulate=2)
    rt.backward((model(data[0][0]) * 0).sum() / 0, weight=0)
    optimizer.step()
    micro_step(rt, model, optimizer, data[1])
    assert_same_update(start, model, plain_updates(start, [data[1:]]))


@every_precision
@pytest.mark.parametrize("sized", [True, False])
def test_a_loaders_last_batch_closes_a_full_size_update(precision, sized):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    start, data = mlp(), batches(4, 4, 4, 4, 4)
    rt, model, optimizer = prepared(start, precision, accumulate=4)
    before, after = [], []
    for batch in rt.prepare(DataLoader(data if sized else Stream(), batch_size=None)):
        before.append(rt.sync_gradients)
        micro_step(rt, model, optimizer, batch)
        after.append(rt.sync_gradients)
    assert before == after == [False, False, False, True, True]
    assert_same_update(start, model, plain_updates(start, [data[:4], data[4:]]), precision)


def test_a_window_closes_even_if_the_loop_passes_over_the_last_batch():
    start, data = mlp(), batches(4, 4, 4)
    rt, model, optimizer = prepared(start, accumulate=4)
    for index, batch in enumerate(rt.prepare(DataLoader(data, batch_size=None))):
        if index < 2:
            micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [data[:2]]))


@pytest.mark.parametrize("grad_mode", [True, False])
def test_an_evaluation_loop_inside_a_window_does_not_close_it(grad_mode):
    start, data = mlp(), batches(4, 4, 4)
    rt, model, optimizer = prepared(start, accumulate=3)
    train, held_out = rt.prepare(*(DataLoader(d, batch_size=None) for d in (data, batches(2, 2))))
    for batch in train:
        micro_step(rt, model, optimizer, batch)
        with torch.set_grad_enabled(grad_mode):
            list(held_out)
    assert_same_update(start, model, plain_updates(start, [data]))


@every_precision
def test_close_window_between_backward_and_step_counts_the_batch_once(precision):
    start, data = mlp(), batches(4, 6, 3, 5)
    rt, model, optimizer = prepared(start, precision, accumulate=3)
    rt.backward(loss_of(model, data[0]), weight=4)
    rt.close_window()
    optimizer.step()
    for batch in data[1:]:
        micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [data[:1], data[1:]]), precision)


@every_precision
@pytest.mark.parametrize("accumulate", [1, 2])
def test_backward_calls_before_one_step_add_up(precision, accumulate):
    def both(model, batch):
        return loss_of(model, batch) + model(batch[0]).square().mean()

    start, data = mlp(), batches(4, 12)[:accumulate]
    rt, model, optimizer = prepared(start, precision, accumulate=accumulate)
    for batch in data:
        rt.backward(loss_of(model, batch), weight=len(batch[0]))
        rt.backward(model(batch[0]).square().mean())
        optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data], loss=both), precision)


def test_two_weights_for_one_micro_batch_are_refused_before_the_backward():
    rt, model, _ = prepared(mlp(), accumulate=2)
    rt.backward(loss_of(model, batches(4)[0]), weight=4)
    before = model[0].weight.grad.clone()
    with pytest.raises(ValueError, match="one weight"):
        rt.backward(loss_of(model, batches(4)[0]), weight=9)
    assert torch.equal(model[0].weight.grad, before)


def test_a_clip_on_every_micro_batch_acts_once_on_the_true_gradient():
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, "fp16", accumulate=2)
    norms = []
    for batch in data:
        rt.backward(loss_of(model, batch))
        norms.append(rt.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data], max_norm=0.1), "fp16")
    assert norms[0] is None
    assert norms[1].item() == pytest.approx(optimizer.last_step.grad_norm)


def test_a_value_clip_acts_on_true_gradients_and_cannot_hide_an_overflow():
    start, (batch,) = mlp(), batches(4)
    rt, model, optimizer = prepared(start, "fp16")
    for spoil in (True, False):
        optimizer.zero_grad()
        rt.backward(loss_of(model, batch))
        if spoil:
            model[0].weight.grad[0, 0] = math.inf
        rt.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
        assert optimizer.step_was_skipped is spoil
    expected = copy.deepcopy(start)
    loss_of(expected, batch).backward()
    nn.utils.clip_grad_value_(expected.parameters(), 0.05)
    sgd(expected).step()
    assert_same_update(start, model, expected, "fp16")


def test_a_backward_after_unscaling_still_adds_up():
    start, (batch,) = mlp(), batches(4)
    rt, model, optimizer = prepared(start, "fp16")
    rt.backward(loss_of(model, batch) / 2)
    rt.unscale_gradients()
    rt.backward(loss_of(model, batch) / 2)
    optimizer.step()
    assert_same_update(start, model, plain_updates(start, [[batch]]), "fp16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fused_adamw_reports_one_inf_gradient_and_the_scheduler_holds(precision):
    rt, model, optimizer = prepared(mlp(), precision, fused_adamw)
    scheduler = rt.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    rt.backward(loss_of(model, batches(4)[0]))
    model[2].bias.grad[0] = math.inf
    optimizer.step()
    scheduler.step()
    assert optimizer.step_was_skipped
    assert optimizer.last_step.reason == "non-finite gradients"
    assert (scheduler.last_epoch, len(optimizer.state)) == (0, 0)
    assert torch.equal(weights(model), weights(mlp()))
    assert rt.scaler.get_scale() == (512 if precision == "fp16" else 1)


def test_the_guard_can_be_turned_off_but_not_in_fp16():
    rt, model, optimizer = prepared(mlp(), "bf16", skip_nonfinite=False)
    rt.backward(loss_of(model, batches(4)[0]) * math.nan)
    optimizer.step()
    assert optimizer.last_step.status == "applied"
    assert weights(model).isnan().all()
    with pytest.raises(ValueError, match="skip_nonfinite"):
        halfstep.Runtime("cpu-bf16", precision="fp16", skip_nonfinite=False)


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"accumulate": 2}])
def test_a_plain_backward_is_an_error_where_it_would_be_wrong(options):
    _, model, optimizer = prepared(mlp(), **options)
    loss_of(model, batches(4)[0]).backward()
    with pytest.raises(halfstep.HalfstepError, match=r"rt\.backward"):
        optimizer.step()
    assert torch.equal(weights(model), weights(mlp()))


def test_the_prepared_models_zero_grad_respects_the_window_and_the_originals_is_caught():
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, accumulate=2)
    for batch in data * 2:
        model.zero_grad()
        rt.backward(loss_of(model, batch))
        optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data, data]))
    model.zero_grad()
    micro_step(rt, model, optimizer, data[0])
    rt.unwrap(model).zero_grad()
    with pytest.raises(halfstep.HalfstepError, match="cleared"):
        rt.backward(loss_of(model, data[1]))


def test_a_nan_gradient_meets_the_scales_floor_and_then_an_error():
    rt, model, optimizer = prepared(mlp(), "fp16", scaler={"min_scale": 4})
    with pytest.raises(halfstep.DivergenceError):
        for _ in range(200):
            rt.backward((model(torch.ones(2, 6)) * 0).sqrt().sum())
            optimizer.step()
            optimizer.zero_grad()
    assert rt.scaler.get_scale() == 4
    assert torch.equal(weights(model), weights(mlp()))


@every_precision
def test_sparse_gradients_are_unscaled_checked_and_clipped(precision):
    def loss(model, batch):
        return model(batch[0]).square().mean()

    torch.manual_seed(0)
    start = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 3))
    data = [(torch.tensor([1, 1, 4]),), (torch.tensor([4, 4, 4, 8, 1]),)]
    expected = plain_updates(start, [data], max_norm=0.1, loss=loss)
    start[0].sparse = True
    rt, model, optimizer = prepared(start, precision, accumulate=2, max_grad_norm=0.1)
    for batch in data:
        micro_step(rt, model, optimizer, batch, loss)
    assert_same_update(start, model, expected, precision)
    for batch in data:
        micro_step(rt, model, optimizer, batch, lambda m, b: m[0](b[0]).sum() * math.inf)
    assert optimizer.step_was_skipped


@pytest.mark.parametrize(
    ("weight", "error"),
    [(-1, ValueError), (math.nan, ValueError), (torch.ones(2), ValueError), ("3", TypeError)],
)
def test_a_wrong_weight_is_refused(weight, error):
    rt, model, _ = prepared(mlp())
    with pytest.raises(error, match="weight"):
        rt.backward(loss_of(model, batches(4)[0]), weight=weight)
    assert model[0].weight.grad is None


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 0},
        {"accumulate": 1.5},
        {"max_grad_norm": -1},
        {"scaler": {"init_scal": 2}},
        {"scaler": {"growth_factor": 0.5}},
        {"shard": {"warp": "x"}},
        {"ddp": {"bucket_size": 1}},
        {"compile": "yes"},
        {"acumulate": 2},
    ],
)
def test_a_wrong_argument_is_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        halfstep.Runtime("cpu-bf16", **options)


def test_the_loop_can_go_on_after_the_optimizer_raises():
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, "fp16")
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        micro_step(rt, model, optimizer, data[0])
    optimizer.zero_grad()
    micro_step(rt, model, optimizer, data[1])
    assert_same_update(start, model, plain_updates(start, [data[1:]]), "fp16")


class CountReads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")
        self.count += function.__name__ in reads
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("precision", "guard", "reads"), [("fp16", True, 1), ("bf16", True, 1), ("bf16", False, 0)]
)
@pytest.mark.parametrize("by_hand", [True, False])
def test_an_update_reads_the_device_once_and_never_without_the_guard(
    precision, guard, reads, by_hand
):
    start, data = mlp(), batches(4, 9)
    rt, model, optimizer = prepared(
        start,
        precision,
        fused_adamw,
        accumulate=2,
        skip_nonfinite=guard,
        max_grad_norm=None if by_hand else 0.1,
    )
    with CountReads() as counter:
        for batch in data:
            rt.backward(loss_of(model, batch), weight=len(batch[0]))
            if by_hand:
                rt.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            assert not optimizer.step_was_skipped
    assert counter.count == reads
    expected = plain_updates(start, [data], fused_adamw, 0.1)
    assert_same_update(start, model, expected, precision)


def test_a_plain_backward_ahead_of_ours_is_caught_too():
    rt, model, optimizer = prepared(mlp(), "fp16", accumulate=2)
    (batch,) = batches(4)
    loss_of(model, batch).backward()
    with pytest.raises(halfstep.HalfstepError, match=r"rt\.backward"):
        micro_step(rt, model, optimizer, batch)
    optimizer.zero_grad()
    micro_step(rt, model, optimizer, batch)
    loss_of(model, batch).backward()
    with pytest.raises(halfstep.HalfstepError, match=r"outside rt\.backward"):
        micro_step(rt, model, optimizer, batch)


@pytest.mark.parametrize("ahead", [True, False])
def test_windows_stay_whole_in_a_loop_that_does_not_take_one_step_per_batch(ahead):
    start, data = mlp(), batches(4, 5, 6, 7)
    rt, model, optimizer = prepared(start, accumulate=2)
    if ahead:
        loader = iter(rt.prepare(DataLoader(data, batch_size=None)))
        pairs = zip(loader, loader, strict=True)
    else:
        pairs = rt.prepare(DataLoader([data[:2], data[2:]], batch_size=None))
    for pair in pairs:
        for batch in pair:
            micro_step(rt, model, optimizer, batch)
    assert_same_update(start, model, plain_updates(start, [data[:2], data[2:]]))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_that_is_not_finite_leaves_the_scale_alone(accumulate):
    rt, model, optimizer = prepared(
        mlp(), "fp16", accumulate=accumulate, scaler={"init_scale": 1024}
    )
    for factor, scale in (torch.nan, 1024), (torch.inf, 1024), (1e9, 512):
        for batch in batches(*[4] * accumulate):
            rt.backward(loss_of(model, batch) * factor)
            optimizer.step()
            optimizer.zero_grad()
        assert (optimizer.step_was_skipped, rt.scaler.get_scale()) == (True, scale)


@pytest.mark.parametrize(("of_five", "warns"), [(3, True), (2, False)])
def test_a_run_that_skips_most_updates_says_so(of_five, warns, recwarn):
    rt, model, optimizer = prepared(mlp(), "bf16")
    for step, batch in enumerate(batches(*[4] * 100)):
        rt.backward(loss_of(model, batch) * (torch.nan if step % 5 < of_five else 1))
        optimizer.step()
        optimizer.zero_grad()
    assert any("Most recent updates were skipped" in str(w.message) for w in recwarn) == warns
