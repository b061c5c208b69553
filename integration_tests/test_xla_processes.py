import json
import os
import re
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not util.find_spec("torch_xla"), reason="needs torch-xla"),
]


def python(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PJRT_DEVICE": "CPU"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_spmd_on_two_cpu_devices():
    script = Path(__file__).with_name("xla_spmd.py")
    assert python(script, CPU_NUM_DEVICES="2").endswith("done\n")


def test_the_demo_trains():
    output = python("-m", "halfstep", "demo", "--backend", "xla", "--steps", "25")
    before, after = map(float, re.findall(r"loss \w+ +([\d.]+)", output))
    assert after < before - 1.5


def test_two_launched_processes_gather_inside_a_loss():
    script = (
        "import functools, gather_ranks, halfstep;"
        "run = functools.partial(gather_ranks.random_programs, precision='fp32', shard=False);"
        "print(halfstep.launch(run, 2, args=(2, [7], 'xla'), start_method='spawn'))"
    )
    assert python("-c", script).splitlines()[-1] == "[None, None]"


def test_two_launched_processes_conform():
    script = (
        "import functools, json, halfstep, halfstep.testing as t;"
        "make = lambda precision='bf16': halfstep.get_backend('xla', precision=precision);"
        "run = lambda: t.run_checks(make, ['skips', 'clipping', 'collectives']);"
        "print(json.dumps([r.status for r in halfstep.launch(run, 2, start_method='spawn')[0]]))"
    )
    assert json.loads(python("-c", script).splitlines()[-1]) == ["passed"] * 9
