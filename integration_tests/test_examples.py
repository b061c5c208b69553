"""Runs docs/examples, and checks that each of them learns."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import halfstep

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def numbers(pattern, output):
    return list(map(float, re.findall(pattern.replace("#", r"(-?[\d.]+)"), output)))


def test_backend_alone(run):
    assert numbers("loss #", run("backend_alone.py"))[0] < 1e-3


def test_gan(run):
    assert numbers(" #", run("gan.py")) == pytest.approx([2, -1], abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_digits(ranks):
    def rank():
        hits = runpy.run_path(str(EXAMPLES / "digits.py"))["hits"]
        return len(hits), hits.float().mean().item() > 0.94

    assert halfstep.launch(rank, ranks) == [(297, True)] * ranks


@pytest.mark.slow
def test_lora(run):
    losses = numbers("loss #", run("lora.py"))
    assert losses[-1] < losses[0] / 2
    assert Path("runs/lora/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_finetune_learns_resumes_and_generates(run):
    lines = [f"Ledger {n}: the tide gauge reads {'very ' * (n % 3)}low." for n in range(7)]
    Path("text").write_text("\n\n".join(lines))
    first = numbers("perplexity #", run("finetune.py", "text"))
    output = run("finetune.py", "text", "--epochs", "2")
    second = numbers("perplexity #", output)
    assert output.startswith("epoch 1")
    assert first[0] > first[1] == second[0] > second[1]
    assert "sample: 'Ledger 0" in output
