"""Each deliberately broken backend must be caught, by the check that is meant to."""

import contextlib
import json

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep._cli import check
from halfstep._cli.main import main
from halfstep.backends import Bf16Kernels, DynamicScaler, EagerBackend, MeanReducer
from halfstep.testing import run_checks


class Sound(EagerBackend):
    name, device_type, precisions = "sound", "cpu", ("fp16",)


class NoUnscale(Sound):
    class Scaler(DynamicScaler):
        def step(self, optimizer):
            optimizer.step()

        def update(self):
            pass

    def make_scaler(self, **settings):
        return self.Scaler(self.collectives, **settings)


class LostTies(Sound):
    def place(self, module, keep_fp32=()):
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach().clone())
        return module


class NoAutocast(Sound):
    def autocast(self):
        return contextlib.nullcontext()


class AttentionUncast(Sound):
    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            casts = function is not nn.functional.scaled_dot_product_attention
            with torch.autocast("cpu", torch.float16, enabled=casts):
                return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def autocast(self):
        with super().autocast(), self.Mode():
            yield


class StockCpuAutocast(Sound):
    def autocast(self):
        return torch.autocast("cpu", torch.float16)


class StatisticsStandStill(Sound):
    def place(self, module, keep_fp32=()):
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 0
        return module


class RecomputesAnotherMask(Sound):
    def checkpoint(self, function, *args):
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


class LosesItsGenerator(Sound):
    def load_state_dict(self, state):
        self.reseed = True

    def transfer(self, tensor):
        if vars(self).pop("reseed", False):
            torch.manual_seed(0)
        return tensor


class SoundInBf16(Sound):
    precisions = ("bf16",)


class RoundsToNearest(SoundInBf16):
    class Kernels(Bf16Kernels):
        def update(self, rule, vectors, scalars, key, applies):
            results = rule(*(vector.float() for vector in vectors), scalars)
            for vector, result in zip(vectors, results, strict=False):
                vector.copy_(result)

    def bf16_kernels(self):
        return self.Kernels()


class KeepsCompiling(Sound):
    compiles = 0

    def flush(self, wait=False):
        self.compiles += 1

    def compile_count(self):
        return self.compiles


class AveragesTwice(Sound):
    class Reducer(MeanReducer):
        def average(self):
            super().average()
            super().average()

    def distribute(self, module, shard=False, keep_fp32=()):
        return self.Reducer(module.parameters(), self.collectives, self.device)


class SumsAgain(AveragesTwice):
    class Reducer(MeanReducer):
        def average(self):
            super().average()
            for parameter in self.parameters:
                parameter.grad = self.collectives.all_reduce(parameter.grad, "sum")


def statuses(name, *backends):
    return [run_checks(backend, [name])[0].status for backend in backends]


@pytest.mark.parametrize(
    ("broken", "name"),
    [
        *((NoUnscale, "scaler"), (LostTies, "ties"), (NoAutocast, "autocast")),
        *((AttentionUncast, "llama"), (StatisticsStandStill, "convnet")),
        *((RecomputesAnotherMask, "dropout"), (LosesItsGenerator, "dropout")),
    ],
)
def test_on_one_rank(broken, name):
    assert statuses(name, Sound, broken) == ["passed", "failed"]


@pytest.mark.parametrize(
    ("broken", "faults"),
    [
        (AttentionUncast, ["scaled_dot_product_attention raised"]),
        (StockCpuAutocast, ["sum gave float16", "exp gave float16", "pow gave float16"]),
    ],
)
def test_the_table_of_operations_names_each_that_is_unsafe(broken, faults):
    assert statuses("operations", Sound) == ["passed"]
    (result,) = run_checks(broken, ["operations"])
    assert all(fault in result.detail for fault in faults), result


def test_bf16_weights_that_round_small_updates_away():
    assert statuses("bf16_weights", SoundInBf16) == ["passed"]
    assert "AdamW made" in run_checks(RoundsToNearest, ["bf16_weights"])[0].detail


def test_a_backend_that_keeps_compiling():
    assert statuses("steady_state", KeepsCompiling) == ["failed"]


def test_a_double_reduction_whether_or_not_it_changes_the_numbers():
    def rank():
        return statuses("invariant", Sound, SumsAgain) + statuses(
            "one_reduction", Sound, AveragesTwice
        )

    assert halfstep.launch(rank, 2) == [["passed", "failed", "passed", "failed"]] * 2


def test_the_command_reports_a_failure_and_exits_non_zero(monkeypatch, capsys):
    monkeypatch.setattr(check, "make_backend", lambda *_, precision=None: LostTies(precision))
    assert main(["check", "cpu-bf16", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [each["check"] for each in report["checks"] if each["status"] == "failed"] == ["ties"]
    assert {"torch", "python", "device"} <= set(report["environment"])
