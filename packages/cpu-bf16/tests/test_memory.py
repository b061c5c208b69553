"""Keeping freed memory changes the process, so each case has one of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import halfstep
from halfstep_cpu_bf16 import _memory

pytestmark = pytest.mark.skipif(bool(_memory.why_not()), reason=str(_memory.why_not()))

SCRIPT = """
import os, resource, sys, torch, halfstep

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def keeps():
    block = torch.ones(2**25)
    before = resident()
    del block
    return resident() > before - 2**26

rt = halfstep.Runtime("cpu-bf16", keep_freed_memory=sys.argv[1] == "True")
found = [keeps()]
rt.prepare(torch.nn.Linear(2, 2))
found.append(keeps())
before = resident()
if not os.fork():
    torch.set_num_threads(1)
    os._exit(resident() > before - 2**26 or keeps())
print(*found, os.wait()[1] == 0, rt.backend.describe()["keeps freed memory"])
"""


def run(keep=True, **environment):
    command = [sys.executable, "-c", SCRIPT, str(keep)]
    return subprocess.check_output(command, env=os.environ | environment, text=True).split(None, 3)


def test_it_begins_at_prepare_and_a_forked_worker_inherits_neither_memory_nor_setting():
    assert run()[:3] == ["False", "True", "True"]


@pytest.mark.parametrize(("asked", "starts"), [(None, []), (True, ["kept"])])
def test_a_model_that_is_to_be_sharded_starts_it_only_if_asked(asked, starts, monkeypatch):
    calls = []
    monkeypatch.setattr(_memory, "keep_freed_memory", lambda: calls.append("kept"))
    halfstep.get_backend("cpu-bf16", keep_freed_memory=asked).convert(torch.nn.Linear(2, 2))
    assert calls == starts


def test_it_can_be_turned_off():
    assert run(keep=False)[1] == "False"


@pytest.mark.parametrize(
    "setting", [("MALLOC_TRIM_THRESHOLD_", "9999"), ("GLIBC_TUNABLES", "glibc.malloc.top_pad=0")]
)
def test_it_yields_to_the_users_settings(setting):
    _, keeps, _, said = run(**dict([setting]))
    assert keeps == "False"
    assert setting[0] in said


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_it_yields_to_another_allocator(tmp_path):
    source = "void *__libc_malloc(unsigned long);"
    source += "void *malloc(unsigned long size) { return __libc_malloc(size); }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "own.so"]
    subprocess.run(command, input=source, text=True, check=True)
    _, keeps, _, said = run(LD_PRELOAD=str(tmp_path / "own.so"))
    assert keeps == "False"
    assert "another allocator" in said
