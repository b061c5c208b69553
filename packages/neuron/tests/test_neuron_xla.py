"""The XLA stack, rehearsed on the real XLA CPU device. Only its detection is faked."""

import json
import math
import os
import subprocess
import sys
from importlib import util

import pytest
from loops import batches, micro_step, mlp, prepared

import halfstep
from halfstep_neuron import _stacks

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not util.find_spec("torch_xla"), reason="needs torch-xla"),
]


@pytest.fixture(autouse=True)
def xla_stack(monkeypatch):
    monkeypatch.setattr(_stacks, "has_module", lambda name: True)
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("NEURON_CC_FLAGS", "")
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "0")


def test_it_conforms_under_neurons_settings(monkeypatch):
    # torch-xla reads this once, so the suite gets a process of its own.
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "1")
    script = (
        "import os, sys, halfstep_neuron._stacks as stacks; stacks.has_module = lambda _: True;"
        "from halfstep._cli.main import main;"
        "main(['check', 'neuron', '--json', '--option', 'stochastic_rounding=True']);"
        "assert os.environ['NEURON_RT_STOCHASTIC_ROUNDING_EN'] == '1'"
    )
    report = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert [check for check in report["checks"] if check["status"] == "failed"] == []
    assert {check["precision"] for check in report["checks"]} == {"bf16", "fp32"}
    assert report["environment"]["stack"] == "xla"


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("", "--auto-cast=none"),
        ("--model-type transformer", " --auto-cast=none"),
        ("--auto-cast-type bf16", " --auto-cast=none"),
        ("--auto-cast all", ""),
        ("-O1 --auto-cast=matmult", ""),
    ],
)
def test_auto_cast_is_off_unless_the_user_chose(given, added, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", given)
    for _ in range(2):
        assert halfstep.get_backend("neuron").make_scaler().get_scale() == 1
    assert os.environ["NEURON_CC_FLAGS"] == given + added


def test_stochastic_rounding_that_comes_too_late_is_an_error():
    halfstep.get_backend("neuron")
    with pytest.raises(halfstep.BackendUnavailableError, match="too late"):
        halfstep.get_backend("neuron", stochastic_rounding=True)


@pytest.mark.parametrize(
    ("instance", "local", "total", "fix"),
    [("trn1.32xlarge", 4, 4, "1 or 2 or 8 or 32"), ("trn2.48xlarge", 16, 32, "to 64")],
)
def test_a_worker_count_that_the_chips_cannot_form_is_refused(
    instance, local, total, fix, monkeypatch
):
    monkeypatch.setattr(_stacks, "instance_type", lambda: instance)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local))
    monkeypatch.setenv("WORLD_SIZE", str(total))
    with pytest.raises(halfstep.BackendUnavailableError, match=fix):
        halfstep.get_backend("neuron")


def test_trn2_runs_128_workers_only_with_its_cores_unpaired(monkeypatch):
    monkeypatch.setattr(_stacks, "instance_type", lambda: "trn2.48xlarge")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "128")
    with pytest.raises(halfstep.BackendUnavailableError, match="cannot run 128"):
        halfstep.get_backend("neuron")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    assert halfstep.get_backend("neuron").stack == "xla"


def test_fp16_and_a_host_without_chips_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="cannot serve fp16"):
        halfstep.get_backend("neuron", precision="fp16")
    monkeypatch.delenv("PJRT_DEVICE")
    with pytest.raises(halfstep.BackendUnavailableError, match="/dev/neuron0"):
        halfstep.get_backend("neuron")


def test_a_parallel_compile_trial_judges_and_saves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
    rt, model, optimizer = prepared(mlp(), "bf16", backend="neuron", skip_nonfinite=True)
    micro_step(rt, model, optimizer, [(t * math.nan).to(rt.device) for t in batches(2)[0]])
    rt.save(tmp_path)
    assert optimizer.last_step.status == "applied"
    assert not list(tmp_path.iterdir())
