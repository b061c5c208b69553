"""`python -m tools.evidence` on the pretend GPU, where it takes an accelerator's branches."""

import os
import re
import sys

import pytest
from pretend_gpu import PretendBackend, count_waits
from pretend_gpu_runner import needs_pretend_gpu, on_pretend_gpu

from tools.benchmarks import contenders
from tools.evidence import plan, session
from tools.evidence.__main__ import main
from tools.evidence.report import markdown
from tools.evidence.results import Evidence, Measured


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs the command with the pretend GPU installed as a backend."""
    (info := tmp_path / "pretend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pretend\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[halfstep.backends]\npretend=pretend_gpu_plugin:Backend"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))

    def run(backend, *parts):
        output = tmp_path / "report.md"
        flags = ["--size", "small", "--rounds", "2", "--output", str(output), "--only", *parts]
        return main([backend, "--budget", "2000", *flags]), output.read_text(encoding="utf-8")

    return run


def row(text, name):
    return re.findall(rf"^\| {name} \| (.*) \|$", text, re.MULTILINE)[-1].split(" | ")


@pytest.mark.slow
@needs_pretend_gpu
def test_it_measures_time_memory_and_waits_and_says_what_the_backend_lacks(report):
    code, text = report("pretend", "conformance", "eager", "fp16")
    assert code == 0, text
    assert row(text, "llama, bf16")[0] == "passed"
    losses = []
    for name in "by hand", "halfstep", "halfstep, bf16 weights", "by hand, fp16", "halfstep, fp16":
        step, ratio, _, memory_ratio, waits, loss, *_ = row(text, name)
        assert step.endswith("ms") and float(ratio.split()[0]) > 0 < float(memory_ratio)
        assert waits == "0"
        losses.append(float(loss))
    assert max(losses) - min(losses) < 0.02
    assert "cannot serve fp8" in row(text, "halfstep, fp8")[-1]
    assert text.count("| unmeasured |") == len(plan.TARGETS)


@pytest.mark.slow
@needs_pretend_gpu
@pytest.mark.parametrize(("fault", "said"), [("crash", "process died"), ("hang", "out of time")])
def test_it_goes_on_past_a_crash_a_hang_and_an_error(report, monkeypatch, fault, said):
    entrants = [plan.BF16_WEIGHTS, plan.BY_HAND, plan.IN_FP16[1]]
    monkeypatch.setitem(plan.COMPARISONS, "eager", plan.Comparison("Faults", 300, entrants))
    if fault == "hang":  # so that only the one that hangs, which is first, has little time
        limits = iter([15])
        monkeypatch.setattr(
            session, "_most_of", lambda end: session.time.monotonic() + next(limits, 200)
        )
    monkeypatch.setenv("PRETEND_FAULT", fault)
    code, text = report("pretend", "eager")
    assert code == 1 and "Failures: 2." in text
    assert said in row(text, "halfstep, bf16 weights")[-1]
    assert fault == "crash" or os.name != "posix" or "in bf16_kernels" in text
    assert row(text, "by hand")[0].endswith("ms")
    assert r"a \<b\>bold\</b\> \| \`error\`" in text and "\x1b" not in text


def test_a_backend_that_cannot_start_leaves_a_report_with_the_versions(report):
    code, text = report("no-such-backend", "eager")
    assert code == 1 and "No backend is named" in text
    assert row(text, "torch") != ["not installed"]


@pytest.mark.parametrize(
    ("card", "seconds", "verdict"),
    [("NVIDIA H100", 0.79, "met"), ("NVIDIA H100", 0.81, "missed"), ("A100", 0.79, "unmeasured")],
)
def test_only_an_h100_meets_or_misses_a_target(card, seconds, verdict):
    def measured(seconds):
        turn = {"seconds": seconds, "peak": 2**30, "waits": ["loop.py:3"] * 2, "loss": 1.0}
        return Measured({"seconds": 1, "note": ""}, [turn] * 3)

    found = {plan.HALFSTEP.name: measured(1.0), plan.FP8.name: measured(seconds)}
    text = markdown(Evidence("cuda", versions={"GPU 0": card}, comparisons={"compiled": found}))
    assert row(text, "compiled fp8, over compiled bf16")[1:] == ["0.80", f"{seconds:.3f}", verdict]
    assert row(text, "halfstep")[4] == "2 (loop.py:3)"
    assert "unfinished" in text


@on_pretend_gpu
def test_the_peer_benchmark_drains_an_accelerators_queue_once_in_20_steps():
    backend, steps = PretendBackend(), []
    with count_waits() as waits:
        count = contenders.steps_between_waits(backend)
        contenders.take_turn(lambda: steps.append(len(waits.blocking)), backend, count)
    assert steps == [0] * 20 and len(waits.blocking) == 1
