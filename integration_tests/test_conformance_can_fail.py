"""Each deliberately broken backend must be caught, by the check that is meant to."""

import contextlib
import json

import pytest
from torch import nn

import halfstep
from halfstep._cli import check
from halfstep._cli.main import main
from halfstep.backends import DynamicScaler, EagerBackend, MeanReducer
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
    [(NoUnscale, "scaler"), (LostTies, "ties"), (NoAutocast, "autocast")],
)
def test_on_one_rank(broken, name):
    assert statuses(name, Sound, broken) == ["passed", "failed"]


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
