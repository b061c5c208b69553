"""Runs docs/examples, and checks that each of them learns."""

import contextlib
import io
import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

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


def run_sharded_llm(*arguments):
    """What the example printed on this rank, and its model's logits for some tokens."""
    sys.argv = ["sharded_llm.py", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        names = runpy.run_path(str(EXAMPLES / "sharded_llm.py"))
    with torch.no_grad():
        return output.getvalue(), names["model"](torch.arange(100, 116)[None]).logits.clone()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True], ids=["in full", "with LoRA"])
def test_sharded_llm_learns_resumes_and_reloads(lora, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    arguments = ["--backend", "cpu-bf16", "--out", str(tmp_path), *["--lora"] * lora]
    (first, _), _ = halfstep.launch(run_sharded_llm, 2, [*arguments, "--steps", "2"])
    (second, logits), _ = halfstep.launch(run_sharded_llm, 2, arguments)
    assert numbers("update #", first + second) == list(range(1, 9))
    assert numbers("# of 4", first)[0] < numbers("# of 4", second)[0] == 4
    saved = sum(file.stat().st_size for file in (tmp_path / "checkpoints").glob("*/*"))
    assert (saved < 2**25) == lora

    if lora:
        base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        plain = peft.PeftModel.from_pretrained(base, tmp_path / "model")
    else:
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with torch.no_grad(), halfstep.get_backend("cpu-bf16").autocast():
        assert torch.equal(plain(torch.arange(100, 116)[None]).logits.float(), logits)


@pytest.fixture
def chats(tmp_path):
    row = {"answer": "The tide gauge reads low.", "worse": "I have no idea."}
    lines = (json.dumps({"prompt": f"What does ledger {n} say?", **row}) for n in range(4))
    (path := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    return str(path)


@pytest.mark.slow
def test_chat_learns_resumes_and_logs(run, chats):
    (first,) = numbers("update 1: loss #", run("chat.py", chats))
    losses = numbers("loss #", run("chat.py", chats, "--epochs", "3"))
    assert len(losses) == 2
    assert losses[-1] < first / 2
    assert list(Path("runs/chat/logs").iterdir())
    assert Path("runs/chat/model/model.safetensors").exists()


@pytest.mark.slow
def test_trl_trains_on_answers_and_then_on_preferences(run, chats):
    losses = numbers("'loss': '#", run("trl_qlora.py", chats))
    assert losses[0] > losses[1]
    assert losses[2] == pytest.approx(math.log(2), abs=1e-3)
    assert losses[3] < losses[2]
    assert Path("runs/trl/adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_diffusion_learns_and_saves_a_pipeline_of_its_average(run):
    from diffusers import DDPMPipeline

    assert numbers("loss #", run("diffusion.py", "--epochs", "2"))[-1] < 0.4
    assert DDPMPipeline.from_pretrained("runs/diffusion/pipeline").unet.config.sample_size == 8
