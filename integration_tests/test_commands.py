import json
import re
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from halfstep import Runtime
from halfstep._bench import search
from halfstep._cli.main import main
from halfstep._demo.training import Training

pytestmark = pytest.mark.ranks

QUICK = ["--rounds=2", "--budget=40"]  # too little time to begin a compile
LANGUAGE = """
import small_transformers as small

def factory():
    model, batch = small.llama(vocab_size=2048, attention_dropout=0.5), [small.tokens(32, 0, 48)]
    return model, lambda model: small.language_loss(model, batch)
"""
FACTORY = """
import torch

def wide():
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(6)))
    x = torch.randn(4096, 16)
    return model, lambda model: model(x).square().mean()

def overflowing():
    return torch.nn.Linear(4, 4), lambda model: model(torch.full((2, 4), 1e6)).mean()

def wrong():
    return 3

def raising():
    raise RuntimeError("no data\\nat all")

def needy(size):
    pass

def viewing():
    model = torch.nn.Conv2d(2, 3, 2)
    return model, lambda model: model(torch.ones(2, 2, 4, 4)).view(2, -1).square().mean()

def losing(loss):
    return lambda: (torch.nn.Linear(2, 2), lambda model: loss(model(torch.ones(3, 2))))

number, pair = losing(lambda y: y.sum().item()), losing(lambda y: (y.sum(), y))
rows, whole = losing(lambda y: y), losing(lambda y: y.argmax())
misshapen, detached = losing(lambda y: y @ y), losing(lambda y: y.sum().detach())
"""


def losses(output):
    return list(map(float, re.findall(r"loss \w+ +([\d.]+)", output)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_demo_learns_a_short_text_in_any_encoding(encoding, tmp_path, capsys):
    text = tmp_path / "text"
    text.write_text("Un café, s'il vous plaît.\r\n" * 8, encoding)
    assert main(["demo", "--text", str(text), "--steps", "12", "--precision", "float16"]) == 0
    output = capsys.readouterr().out
    before, after = losses(output)
    assert after < before - 1
    assert re.search(r"tokens per second +[\d,]+\nskipped steps +\d+", output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["demo", "--text", "absent"], "No such file"),
        (["demo", "--text", "empty"], "is empty"),
        (["demo", "--text", "."], "directory"),
        (["demo", "--backend", "cpu"], "cpu-bf16"),
        (["demo", "--backend", "cpu-bf16", "--precision", "fp8"], "cannot serve fp8"),
        (["demo", "--backend", "cpu-bf16", "--weights", "fp16"], "range is too narrow"),
        (["check", "cpu-bf16", "--option", "fast=1"], "fast_path"),
        (["bench", "absent:factory"], "Cannot import"),
        (["bench", "factories.py:wrong"], "returned int"),
        (["bench", "factories"], "module:factory"),
        (["bench", "factories.py:detached"], "no gradient"),
        *(
            ([command, target], cause)
            for command in ("audit", "bench")
            for target, cause in [
                ("absent.py:factory", "No such file"),
                ("broken.py:factory", "SyntaxError"),
                ("factories.py:raising", "factories.py:16 with RuntimeError: no data at all"),
                ("factories.py:needy", "'size'"),
                ("factories.py:number", "float tensor, not float"),
                ("factories.py:pair", "float tensor, not tuple"),
                ("factories.py:whole", "float tensor, not torch.int64"),
                ("factories.py:rows", "Use .mean()"),
                ("factories.py:misshapen", "cannot be multiplied"),
            ]
        ),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, folder, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    (tmp_path / "broken.py").write_text("def factory(:")
    (tmp_path / "language.py").write_text(LANGUAGE)
    (tmp_path / "factories.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_saves_and_resumes_to_the_same_weights(number, folder, monkeypatch):
    def interrupted(training):
        for loss in run(training):
            if training.done == 3:
                signal.raise_signal(number)
            yield loss

    def weights(name):
        (checkpoint,) = sorted(path for path in (folder / name).iterdir() if path.is_dir())[-1:]
        tensors = {}
        for file in checkpoint.rglob("*.safetensors"):
            tensors |= load_file(file)
        return tensors

    run = Training.run
    assert main(["demo", "--steps", "6", "--out", "whole"]) == 0
    monkeypatch.setattr(Training, "run", interrupted)
    assert main(["demo", "--steps", "6", "--out", "halves"]) == 128 + number
    assert main(["demo", "--steps", "6", "--out", "halves"]) == 0
    assert weights("whole")
    torch.testing.assert_close(weights("halves"), weights("whole"), rtol=0, atol=0)


def test_the_demo_runs_on_two_ranks():
    command = [sys.executable, "-m", "halfstep", "run", "--nproc", "2", "-m", "halfstep", "demo"]
    output = subprocess.check_output([*command, "--steps", "10"], text=True)
    before, after = losses(output)
    assert "2 ranks" in output
    assert after < before - 0.5


def test_bench_measures_time_memory_and_drift(folder, capsys):
    assert main(["bench", "factories.py:wide", "--backend=cpu-bf16", *QUICK, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {row["precision"]: row for row in report["precisions"]}
    assert 0 == rows["fp32"]["drift"] < rows["fp16"]["drift"] < rows["bf16"]["drift"] < 0.05
    activations = 6 * 4096 * 16 * 4
    assert activations < rows["fp32"]["peak_bytes"] < 2 * activations
    assert report["recommendation"] in rows
    (narrow,) = report["bf16_weights"]
    assert (narrow["precision"], narrow["weights"]) == ("bf16", "bf16")
    assert 0 < narrow["drift"] < 0.05
    assert narrow["peak_bytes"] < rows["bf16"]["peak_bytes"]


def test_bench_puts_fp8_beside_bf16(folder, capsys):
    pytest.importorskip("torchao")
    options = ["--option=emulate=True", "--option=device=cpu", "--option=min_features=16"]
    assert (
        main(["bench", "factories.py:wide", "--backend=cuda-fp8", *options, *QUICK, "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    for *_, bf16, fp8 in report["precisions"], report["bf16_weights"]:
        assert (bf16["precision"], fp8["precision"]) == ("bf16", "fp8")
        assert bf16["backend"] != fp8["backend"] == "cuda-fp8"
        assert fp8["over_bf16"] == pytest.approx(fp8["over_fp32"] / bf16["over_fp32"])
        assert 0 < bf16["drift"] < fp8["drift"]


def test_bench_prints_lines_that_run_and_shows_its_progress(folder, capsys, monkeypatch):
    monkeypatch.setattr(search, "_COMPILE_SECONDS", 10**6)
    assert main(["bench", "language.py:factory", "--backend=cpu-bf16", "--rounds=2"]) == 0
    output, progress = capsys.readouterr()
    assert "of 300 s  bf16, weights=bf16, fuse_loss" in progress
    assert re.search(r"compile=blocks.* left out: the time ran out", output)
    assert "too far" not in output  # although the model has dropout
    lines = dict(
        re.findall(r"^(Fastest|Leanest): (Runtime\(.*\))  # .* of its memory$", output, re.M)
    )
    assert list(lines) == ["Fastest", "Leanest"]
    assert "fuse_loss=True" in lines["Leanest"]
    for line in lines.values():
        assert eval(line, {"Runtime": Runtime}).backend.name == "cpu-bf16"


def test_bench_rejects_an_option_that_fails(folder, capsys):
    assert main(["bench", "factories.py:viewing", "--backend=cpu-bf16", *QUICK]) == 0
    output = capsys.readouterr().out
    assert re.search(r"channels_last (is|are) left out: view size is not compatible", output)
    assert "channels_last=True" not in output


def test_the_demo_learns_with_bf16_weights(folder, capsys):
    assert main(["demo", "--backend=cpu-bf16", "--weights=bf16", "--steps=15", "--out=run"]) == 0
    before, after = losses(capsys.readouterr().out)
    assert after < 0.8 * before
    (path,) = folder.glob("run/*/*.safetensors")
    assert {t.dtype for t in load_file(path).values() if t.ndim > 1} == {torch.bfloat16}


def test_bench_leaves_out_a_precision_that_diverges(folder, capsys):
    assert main(["bench", "factories.py:overflowing", "--backend=cpu-bf16", *QUICK]) == 0
    assert "fp16 is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bf16", "drift", "fp8", "fastest", "leanest"),
    [
        (0.5, 0.01, 0.6, "bf16", "bf16"),
        (0.5, 0.01, 0.495, "bf16", "bf16"),
        (0.5, 0.01, 0.4, "fp8", "fp8"),
        (0.5, 0.4, 1.2, "fp32", "fp8"),
        (0.99, 0.01, 1.2, "fp32", "bf16"),
    ],
)
def test_bench_gives_up_bits_only_for_a_clear_gain(bf16, drift, fp8, fastest, leanest):
    keys = "precision", "over_by_hand", "drift", "peak_bytes"
    measured = ("fp32", 1, 0, 9), ("bf16", bf16, drift, 6), ("fp8", fp8, 0.05, 6)
    rows = [dict(zip(keys, row, strict=True), most_drift=0.1) for row in measured]
    assert search.fastest(rows)["precision"] == fastest
    assert search.leanest(rows)["precision"] == leanest
