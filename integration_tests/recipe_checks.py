"""Runs each script of docs/guides/recipes.md, and compares its result with plain PyTorch's."""

import contextlib
import itertools
import os
import re
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from scenario_runs import Scenarios
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

import halfstep

SCENARIOS = Scenarios()
PAGE = Path(__file__).parent.parent / "docs/guides/recipes.md"
SCRIPTS = dict(
    re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
)


def run(title, on_forward=None, **settings):
    """The script's variables. `settings` go to its Runtime, and `on_forward` hooks its model."""

    class Runtime(halfstep.Runtime):
        def __init__(self, *args, **options):
            super().__init__(*args, **options | (settings or {"precision": "fp32"}))

        def prepare(self, *objects, **options):
            if on_forward:
                objects[0].register_forward_hook(lambda _, inputs, y: on_forward(variables, y))
            return super().prepare(*objects, **options)

    variables = {"__name__": "recipe"}
    with mock.patch.object(halfstep, "Runtime", Runtime), warnings.catch_warnings():
        warnings.filterwarnings("error", module="recipe")
        exec(compile(SCRIPTS[title], "recipe", "exec"), variables)
    return variables


def start():
    torch.manual_seed(0)
    return TensorDataset(torch.randn(100, 8), torch.randn(100, 1))


def two_layers():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))


def windows(data, rt):
    """Two epochs, with each window of all ranks as one batch."""
    loader = DataLoader(data, 16 * rt.world_size, shuffle=True)
    return itertools.chain.from_iterable([loader, loader])


def train(model, batches, *optimizers, clip=None, after=lambda: None):
    """Returns each update's loss and number of samples."""
    history = []
    for x, y in batches:
        (loss := (model(x) - y).square().mean()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after()
        history.append((loss.item(), len(x)))
    return history


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def whole(model):
    state = model.state_dict()
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in state.items()
    }


@SCENARIOS.add()
def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ticks, real = itertools.count(step=0.5), time.perf_counter

    def clock():
        return next(ticks) if sys._getframe(1).f_code.co_filename == "recipe" else real()

    with mock.patch.object(time, "perf_counter", clock):
        rt = run("Log to TensorBoard")["rt"]
    rt.barrier()
    data, model = start(), nn.Linear(8, 1)
    losses, samples = zip(*train(model, windows(data, rt), sgd(model)), strict=True)

    assert len(os.listdir("runs/logs")) == 1
    log = EventAccumulator("runs/logs").Reload()
    assert [event.step for event in log.Scalars("loss")] == list(range(1, len(losses) + 1))
    assert [event.value for event in log.Scalars("loss")] == pytest.approx(losses, rel=1e-5)
    assert [event.value / 2 for event in log.Scalars("samples per second")] == list(samples)


@SCENARIOS.add()
def number_of_updates():
    ours = run("Train for a number of updates")
    data, model = start(), nn.Linear(8, 1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer := sgd(model), 12)
    loader = DataLoader(data, 8 * ours["rt"].world_size, shuffle=True)
    rounds = itertools.chain.from_iterable(itertools.repeat(loader))
    pairs = (map(torch.cat, zip(next(rounds), next(rounds), strict=True)) for _ in range(12))
    train(model, pairs, optimizer, after=schedule.step)
    assert_close(whole(ours["model"]), whole(model))


@SCENARIOS.add(["whole"], ["sharded"])
def average_in_fp32(layout):
    ours = run("Average the weights", precision="fp32", weights="fp32", shard=layout == "sharded")
    data, model = start(), two_layers()
    utils = torch.optim.swa_utils
    average = utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn(0.99))
    average.update_parameters(model)
    train(
        model, windows(data, ours["rt"]), sgd(model), after=lambda: average.update_parameters(model)
    )
    assert_close(load_file("average.safetensors"), whole(average.module))


@SCENARIOS.add(["whole"], ["sharded"])
def average_of_bf16_weights(layout):
    """Their rounding is random, so the reference averages this run's own weights."""
    seen, step = [], halfstep.PreparedOptimizer.step

    def recording_step(optimizer):
        parameters = nn.ParameterList(optimizer.param_groups[0]["params"])
        if not seen:
            seen.append(whole(parameters))
        step(optimizer)
        if optimizer.updates == len(seen):
            seen.append(whole(parameters))

    with mock.patch.object(halfstep.PreparedOptimizer, "step", recording_step):
        ours = run("Average the weights", shard=layout == "sharded")
    rt, average = ours["rt"], ours["average"]
    assert seen[-1]["0"].dtype == torch.bfloat16
    expected = [weight.float() for weight in seen[0].values()]
    for weights in seen[1:]:
        expected = [
            0.99 * e + 0.01 * w.float() for e, w in zip(expected, weights.values(), strict=True)
        ]
    assert_close(list(whole(average).values()), expected)
    assert_close(load_file("average.safetensors"), whole(average))
    sharded = hasattr(average.state_dict()["0.weight"], "device_mesh")
    assert sharded == (layout == "sharded" and rt.world_size > 1)

    (plain := two_layers()).load_state_dict(whole(average))
    with torch.no_grad(), average.applied():
        assert_close(ours["model"](ours["x"]), plain(ours["x"]), rtol=0, atol=0.02)  # in bf16

    rt.save("saved")
    rt.backward(ours["model"](ours["x"]).mean())
    rt.close_window()
    rt.load("saved")
    assert_close(list(whole(average).values()), expected)


@SCENARIOS.add()
def preemption():
    forwards = itertools.count(1)

    def signal_the_last_rank(variables, _):
        rt = variables["rt"]
        if next(forwards) == 3 and rt.rank == rt.world_size - 1:  # in the middle of a window
            signal.raise_signal(signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="Preempted"):
            run("Save when preempted", signal_the_last_rank)
        ours = run("Save when preempted", signal_the_last_rank)
    assert next(forwards) - 1 == 2 * len(ours["loader"])  # no batch came twice
    data, model = start(), nn.Linear(8, 1)
    train(model, windows(data, ours["rt"]), sgd(model, momentum=0.9))
    assert_close(whole(ours["model"]), whole(model))


@SCENARIOS.add()
def cross_validation():
    ours, data, scores = run("Cross-validate"), start(), []
    order = torch.randperm(100)
    for fold in order.tensor_split(3):
        model, rest = nn.Linear(8, 1), Subset(data, order[~torch.isin(order, fold)].tolist())
        train(model, windows(rest, ours["rt"]), sgd(model))
        ((x, y),) = DataLoader(Subset(data, fold.tolist()), 100)
        scores.append((model(x) - y).square().mean().item())
    assert ours["scores"] == pytest.approx(scores, rel=1e-5)


@SCENARIOS.add(["forward"], ["backward"])
def out_of_memory(where):
    forwards = itertools.count(1)

    def fail(*_):
        raise torch.OutOfMemoryError

    def run_out_on_the_last_rank(variables, output):
        rt = variables["rt"]
        # With one piece, with the second of two, and later with the third of four.
        if next(forwards) in (1, 3, 10) and rt.rank == rt.world_size - 1:
            # By the time that the weight's hook runs, the bias has its gradient.
            fail() if where == "forward" else output.grad_fn.next_functions[2][0].register_hook(
                fail
            )

    ours = run("Retry after running out of memory", run_out_on_the_last_rank)
    assert ours["pieces"] == 8
    data, model = start(), nn.Linear(8, 1)
    train(model, windows(data, ours["rt"]), sgd(model))
    assert_close(whole(ours["model"]), whole(model))


@SCENARIOS.add(["whole"], ["sharded"])
def one_clip(layout):
    ours = run("Clip several optimizers together", precision="fp32", shard=layout == "sharded")
    data, model = start(), two_layers()
    optimizers = sgd(model[0]), torch.optim.AdamW(model[2].parameters(), lr=0.01)
    train(model, windows(data, ours["rt"]), *optimizers, clip=0.5)
    assert_close(whole(ours["model"]), whole(model))
