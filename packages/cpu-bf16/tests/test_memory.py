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

def keeps(sizes):
    blocks = [torch.ones(size) for size in sizes]
    before = resident()
    del blocks
    return resident() > before - 2**26

def kept():
    return "large" if keeps([2**25]) else "small" if keeps([2**22] * 12) else "none"

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**20) * 2 + 1
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

rt = halfstep.Runtime("cpu-bf16", keep_freed_memory=eval(sys.argv[1]))
model = rt.prepare(torch.nn.Linear(2, 2))
found, before = [kept()], resident()
if not os.fork():
    torch.set_num_threads(1)
    # Larger than all that `kept` freed, so that no gap in the heap can hold it.
    os._exit(keeps([2**27]) or min(faults() for _ in range(9)) > 100)
found.append(os.wait()[1] == 0)
kept()
before, said = resident(), rt.backend.describe()["keeps freed memory"]
rt.close()
print(*found, resident() < before - 2**26, keeps([2**27]), said)
"""


def run(keep, **environment):
    command = [sys.executable, "-c", SCRIPT, str(keep)]
    return subprocess.check_output(command, env=os.environ | environment, text=True).split(None, 4)


@pytest.mark.parametrize(("keep", "kept"), [(None, "small"), (True, "large")])
def test_it_lasts_until_close_and_a_forked_worker_is_as_without_it(keep, kept):
    assert run(keep)[:4] == [kept, "True", "True", "False"]


@pytest.mark.parametrize(("asked", "starts"), [(None, []), (True, [True])])
def test_a_model_that_is_to_be_sharded_starts_it_only_if_asked(asked, starts, monkeypatch):
    calls = []
    monkeypatch.setattr(_memory, "Keeping", lambda large: calls.append(large))
    halfstep.get_backend("cpu-bf16", keep_freed_memory=asked).convert(torch.nn.Linear(2, 2))
    assert calls == starts


@pytest.mark.parametrize(("asked", "holders"), [(None, 1), (False, 0)])
def test_it_ends_with_its_backend_and_can_be_turned_off(asked, holders, monkeypatch):
    monkeypatch.setattr(_memory, "_holders", {})
    backend = halfstep.get_backend("cpu-bf16", keep_freed_memory=asked)
    backend.place(torch.nn.Linear(2, 2))
    assert len(_memory._holders) == holders
    del backend
    assert not _memory._holders


@pytest.mark.parametrize(
    "setting", [("MALLOC_TRIM_THRESHOLD_", "9999"), ("GLIBC_TUNABLES", "glibc.malloc.top_pad=0")]
)
def test_it_yields_to_the_users_settings(setting):
    keeps, *_, said = run(True, **dict([setting]))
    assert keeps != "large"
    assert setting[0] in said


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_it_yields_to_another_allocator(tmp_path):
    source = "void *__libc_malloc(unsigned long);"
    source += "void *malloc(unsigned long size) { return __libc_malloc(size); }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "own.so"]
    subprocess.run(command, input=source, text=True, check=True)
    keeps, *_, said = run(True, LD_PRELOAD=str(tmp_path / "own.so"))
    assert keeps != "large"
    assert "another allocator" in said
