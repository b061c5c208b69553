"""Scenarios that every rank runs, each against plain fp32 PyTorch on all the ranks' data."""

import copy
import functools
import math

import torch
import torch.distributed as dist
from loops import (
    assert_same_update,
    batches,
    gradient_times,
    loss_of,
    micro_step,
    mlp,
    plain_updates,
    sgd,
    weights,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import halfstep


def runtime(precision, **options):
    return halfstep.Runtime(
        "cpu-bf16", precision=precision, scaler={"init_scale": 1024}, timeout=60, **options
    )


def rounds(count):
    """For each micro-step, one batch per rank, of unequal sizes."""
    size = dist.get_world_size()
    return [
        batches(*[2 + (7 * i + 13 * r) % 30 for r in range(size)], seed=i) for i in range(count)
    ]


def windows_of(data, length):
    return [[b for each in data[i : i + length] for b in each] for i in range(0, len(data), length)]


def momentum(model):
    return sgd(model, momentum=0.9, weight_decay=0.05)


def train(start, precision, options, loss=loss_of, make_optimizer=momentum, each=lambda *_: None):
    """Five micro-batches in windows of two, the last one short."""
    rt, data = runtime(precision, accumulate=2, **options), rounds(5)
    model = copy.deepcopy(start)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += rt.rank  # prepare must make the replicas equal
    optimizer, model = rt.prepare(make_optimizer(model), model)
    for batch in (by_rank[rt.rank] for by_rank in data):
        rt.backward(loss(model, batch), weight=len(batch[0]) * 100_000)
        each(rt, model)
        optimizer.step()
        optimizer.zero_grad()
    rt.close_window()
    assert rt.gather(weights(model)[None]).unique(dim=0).shape[0] == 1
    return model, windows_of(data, 2)


def unequal_weights_and_clipping(precision, options):
    model, windows = train(mlp(), precision, {"max_grad_norm": 0.3, **options})
    assert_same_update(mlp(), model, plain_updates(mlp(), windows, momentum, 0.3), precision)


def clipping_by_hand(precision, options):
    def clip(rt, model):
        rt.clip_grad_norm_(model.parameters(), 0.3)

    model, windows = train(mlp(), precision, options, each=clip)
    assert_same_update(mlp(), model, plain_updates(mlp(), windows, momentum, 0.3), precision)


def weights_a_million_times_apart(precision, options):
    rt, data, model = runtime(precision, accumulate=2, **options), rounds(4), mlp()
    counts = [1, 3_000_000, 0, 2]
    model, optimizer = rt.prepare(model, sgd(model))
    for count, by_rank in zip(counts, data, strict=True):
        loss = loss_of(model, by_rank[rt.rank])
        rt.backward(loss if count * rt.rank else loss * math.nan, weight=count * rt.rank)
        optimizer.step()
        optimizer.zero_grad()
    expected = mlp()
    for by_rank in (data[1], data[3]):
        expected.zero_grad()
        shares = torch.arange(rt.world_size) / sum(range(rt.world_size))
        sum(loss_of(expected, b) * s for b, s in zip(by_rank, shares, strict=True)).backward()
        sgd(expected).step()
    assert_same_update(mlp(), model, expected, precision)


class Branches(nn.Module):
    """Tied weights, a scalar, a head that only large batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.blocks[2].weight = self.blocks[0].weight
        self.head, self.rare, self.never = (nn.Linear(6, 3) for _ in range(3))
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return (self.head(x) + self.rare(x) if len(x) > 17 else self.head(x)) * self.gain


def ties_and_unused_parameters(precision, options):
    model, windows = train(Branches(), precision, options)
    expected = Branches()
    optimizer = momentum(expected)
    for window in windows:
        optimizer.zero_grad()
        total = sum(len(batch[0]) for batch in window)
        sum(loss_of(expected, batch) * len(batch[0]) / total for batch in window).backward()
        optimizer.step()
    assert model.blocks[2].weight is model.blocks[0].weight
    assert torch.equal(weights(model.never), weights(Branches().never))
    assert_same_update(Branches(), model, expected, precision)


def several_models_and_a_loose_parameter(precision, options):
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(), nn.Linear(3, 3)
            self.offset = nn.Parameter(torch.zeros(3))

        def forward(self, x):
            return self.head(self.body(x)) + self.offset

    rt, data, whole = runtime(precision, accumulate=2, **options), rounds(4), Whole()
    offset = torch.optim.SGD([whole.offset], lr=0.1)
    body, head, *optimizers = rt.prepare(
        whole.body, whole.head, sgd(whole.body), sgd(whole.head), offset
    )
    for batch in (by_rank[rt.rank] for by_rank in data):
        rt.backward(loss_of(lambda x: head(body(x)) + whole.offset, batch), len(batch[0]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_update(Whole(), whole, plain_updates(Whole(), windows_of(data, 2)), precision)


def a_nan_on_one_rank(precision, options):
    rt, data, model = runtime(precision, **options), rounds(11), mlp()
    model, optimizer = rt.prepare(model, sgd(model))
    scheduler = rt.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 99))
    for index, by_rank in enumerate(data):
        inputs, targets = by_rank[rt.rank]
        spoiler = math.nan if (index, rt.rank) == (3, 1) else 1
        factor = math.inf if (index, rt.rank) == (4, 0) else 1  # which alone lowers the scale
        rt.backward(
            gradient_times(loss_of(model, (inputs * spoiler, targets)), factor), len(inputs)
        )
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        assert optimizer.step_was_skipped is (index in (3, 4))
    assert scheduler.last_epoch == 9
    assert rt.scaler.get_scale() == (512 if precision == "fp16" else 1)
    assert_same_update(mlp(), model, plain_updates(mlp(), data[:3] + data[5:]), precision)


def a_loader_that_does_not_divide(precision, options):
    ((inputs, targets),) = batches(27)
    rt, model = runtime(precision, accumulate=2, **options), mlp()
    loader = DataLoader(TensorDataset(inputs, targets), batch_size=4)
    model, optimizer, prepared = rt.prepare(model, sgd(model), loader)
    for batch in prepared:
        micro_step(rt, model, optimizer, batch)
    windows = windows_of([[batch] for batch in loader], 2 * rt.world_size)
    assert_same_update(mlp(), model, plain_updates(mlp(), windows), precision)


def two_forwards_then_two_backwards(precision, options):
    rt, (by_rank,), model = runtime(precision, **options), rounds(1), mlp()
    model, optimizer = rt.prepare(model, sgd(model))
    for loss in [loss_of(model, by_rank[rt.rank]) / 2 for _ in range(2)]:
        rt.backward(loss, weight=len(by_rank[rt.rank][0]))
    optimizer.step()
    assert_same_update(mlp(), model, plain_updates(mlp(), [by_rank]), precision)


def unfreezing_and_reentrant_checkpoints():
    def loss(model, batch):
        return loss_of(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True), batch)

    rt, data, model = runtime("fp32"), rounds(2), mlp()
    model[0].requires_grad_(False)
    model, optimizer = rt.prepare(model, sgd(model))
    model.requires_grad_(True)
    micro_step(rt, model, optimizer, data[0][rt.rank])
    micro_step(rt, model, optimizer, data[1][rt.rank], loss)
    assert_same_update(mlp(), model, plain_updates(mlp(), data))


def whole_weights_load_into_a_sharded_model():
    model = runtime("bf16", shard=True).prepare(mlp())
    model.load_state_dict(mlp(seed=5).state_dict())
    assert torch.equal(weights(model), weights(mlp(seed=5)))


def batch_norm_statistics_agree_and_one_rank_can_evaluate():
    rt, model = runtime("bf16"), nn.Sequential(nn.BatchNorm1d(6), mlp())
    model, optimizer = rt.prepare(model, sgd(model))
    for by_rank in rounds(2):
        micro_step(rt, model, optimizer, by_rank[rt.rank])
        if rt.is_main:
            model.eval()(by_rank[0][0])
            model.train()
    assert model[0].running_mean.any()
    assert rt.gather(model[0].running_mean[None]).unique(dim=0).shape[0] == 1


def lbfgs():
    def make(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        rt.backward(loss := loss_of(model, batch), weight=len(batch[0]))
        return loss

    def plain_closure():
        expected.zero_grad()
        (loss := loss_of(expected, tuple(map(torch.cat, zip(*by_rank, strict=True))))).backward()
        return loss

    rt, (by_rank,), model, expected = runtime("fp32"), rounds(1), mlp(), mlp()
    batch, (model, optimizer) = by_rank[rt.rank], rt.prepare(model, make(model))
    optimizer.step(closure)
    make(expected).step(plain_closure)
    assert_same_update(mlp(), model, expected, "fp16")


def collectives_in(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    names = [event.name for event in profile.function_events if event.name.startswith("c10d::")]
    return [name for name in names if "gather" not in name]


def one_reduction_per_window(options):
    rt, model, data = runtime("bf16", accumulate=4, **options), mlp(), rounds(1)[0]
    model, optimizer = rt.prepare(model, sgd(model))
    seen = [
        collectives_in(lambda: micro_step(rt, model, optimizer, data[rt.rank])) for _ in range(12)
    ]
    assert seen[8:11] == [[], [], []]
    if options:
        assert sum("reduce_scatter" in name for name in seen[11]) == 2  # one for each layer
    else:
        assert seen[11] == ["c10d::allreduce_"] * 2  # the gradients, then weight and verdict


def ddp_options_reach_ddp():
    def hook(state, bucket):
        calls.append(bucket.buffer().numel())
        return allreduce_hook(state, bucket)

    calls = []
    ddp = {"comm_hook": hook, "gradient_as_bucket_view": True, "find_unused_parameters": True}
    unequal_weights_and_clipping("fp16", {"ddp": ddp})
    assert len(calls) == 3


def bytes_fall_with_the_ranks():
    rt, model = runtime("bf16", shard=True), nn.Sequential(*(nn.Linear(60, 60) for _ in range(3)))
    whole = sum(parameter.nbytes for parameter in model.parameters())
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    micro_step(rt, model, optimizer, (torch.ones(2, 60), torch.ones(2, 60)))
    moments = [
        state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
    ]
    held = [
        tensor.to_local().untyped_storage().nbytes() for tensor in (*model.parameters(), *moments)
    ]
    assert sum(held) == 3 * whole / rt.world_size


def wrapping_can_be_chosen():
    for wrap, expected in [(None, ["", "blocks.1"]), (["head"], ["", "head"])]:
        model = runtime("bf16", shard={"wrap": wrap}).prepare(Branches())
        units = [n for n, m in model.named_modules() if n == "" or hasattr(type(m), "unshard")]
        assert units == expected


def cast_parameters_spares_what_is_kept():
    seen, model = {}, nn.Sequential(mlp(), nn.BatchNorm1d(3))
    rt = runtime("bf16", shard={"cast_parameters": True}, keep_fp32="0.2")
    model, optimizer = rt.prepare(model, sgd(model))
    for name in ("0.0", "0.2", "1"):
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, _, name=name: seen.update({name: layer.weight.dtype})
        )
    micro_step(rt, model, optimizer, batches(4)[0])
    assert seen == {"0.0": torch.bfloat16, "0.2": torch.float32, "1": torch.float32}


def optimizer_state_from_before_sharding():
    rt, data, model = runtime("fp32", shard=True), rounds(2), mlp()
    optimizer = momentum(model)
    loss_of(model, data[0][0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    model, optimizer = rt.prepare(model, optimizer)
    micro_step(rt, model, optimizer, data[1][rt.rank])
    assert_same_update(mlp(), model, plain_updates(mlp(), [data[0][:1], data[1]], momentum))


def fused_adamw(options):
    def make(model):
        return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.1, fused=True)

    model, windows = train(mlp(), "fp16", {"max_grad_norm": 0.3, **options}, make_optimizer=make)
    assert_same_update(mlp(), model, plain_updates(mlp(), windows, make, 0.3), "fp16")


LAYOUTS = {"ddp": {}, "shard": {"shard": True}}
SCENARIOS = {
    **{
        f"{scenario.__name__}-{layout}-{precision}": functools.partial(scenario, precision, options)
        for scenario in (
            unequal_weights_and_clipping,
            clipping_by_hand,
            weights_a_million_times_apart,
            ties_and_unused_parameters,
            several_models_and_a_loose_parameter,
            a_nan_on_one_rank,
            a_loader_that_does_not_divide,
            two_forwards_then_two_backwards,
        )
        for layout, options in LAYOUTS.items()
        for precision in ("fp32", "bf16", "fp16")
    },
    **{
        f"{scenario.__name__}-{layout}": functools.partial(scenario, options)
        for scenario in (one_reduction_per_window, fused_adamw)
        for layout, options in LAYOUTS.items()
    },
    "cast_parameters": functools.partial(
        ties_and_unused_parameters, "fp16", {"shard": {"cast_parameters": True}}
    ),
    **{
        scenario.__name__: scenario
        for scenario in (
            unfreezing_and_reentrant_checkpoints,
            batch_norm_statistics_agree_and_one_rank_can_evaluate,
            lbfgs,
            whole_weights_load_into_a_sharded_model,
            ddp_options_reach_ddp,
            bytes_fall_with_the_ranks,
            wrapping_can_be_chosen,
            cast_parameters_spares_what_is_kept,
            optimizer_state_from_before_sharding,
        )
    },
}
