"""Jobs that Slurm starts, and that torchrun restarts."""

import os
import socket
import subprocess
import sys

import pytest
from test_docs import ROOT, samples

from halfstep._ranks import slurm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback")

STEP = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "9",
    "SLURM_PROCID": "8",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NODELIST": "r[02-03]n[007,9],big1",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),1",
}
RESTARTED = """
import os, sys, time, pathlib, torch, halfstep
node, folder = sys.argv[1], pathlib.Path(sys.argv[2])
first = not (folder / node).exists()
(folder / node).touch()
rt = halfstep.Runtime("cpu-bf16", timeout=60)
total = rt.reduce(1, "sum")
if first and node == "a":
    os._exit(1)
time.sleep(100 * first)
(folder / f"{node}-joined").write_text(str(total))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_together(commands_and_variables):
    base = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    jobs = [subprocess.Popen(command, env=base | own) for command, own in commands_and_variables]
    try:
        assert [job.wait(200) for job in jobs] == [0] * len(jobs)
    finally:
        for job in jobs:
            job.terminate()


def adopted(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    slurm.adopt()
    return {name: value for name, value in os.environ.items() if name not in variables}


def test_a_task_learns_its_place(monkeypatch):
    assert adopted(monkeypatch, STEP | {"MASTER_PORT": "1"}) == {
        "RANK": "8",
        "WORLD_SIZE": "9",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "r02n007",
    }


@pytest.mark.parametrize(
    "change",
    [
        {"SLURM_STEP_ID": ""},
        {"SLURM_STEP_ID": "4294967290"},
        {"RANK": "3"},
        {"WORLD_SIZE": "1"},
        {"SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=["batch script", "shell", "torchrun", "sweep", "one task"],
)
def test_what_is_no_task_of_a_job_is_left_alone(change, monkeypatch):
    assert adopted(monkeypatch, STEP | change) == {}


@pytest.mark.ranks
def test_the_tasks_of_srun_run_the_guides_script_as_one_job(tmp_path, monkeypatch):
    (code,) = samples(ROOT / "docs/guides/cluster.md", ' title="train.py"')
    code += "assert (rt.gather_objects(rt.local_rank), optimizer.updates) == ([0, 1], 39)"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFSTEP_BACKEND", "cpu-bf16")
    job = STEP | {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    tasks = (job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01")
    run_together(([sys.executable, "-c", code], each) for each in tasks)


@pytest.mark.ranks
def test_the_ranks_of_two_nodes_meet_again_after_a_restart(tmp_path):
    (script := tmp_path / "train.py").write_text(RESTARTED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job"]
    run_together(
        ([*torchrun, "--local-addr=127.0.0.1", script, node, tmp_path], {}) for node in "ab"
    )
    assert [path.read_text() for path in tmp_path.glob("*-joined")] == ["2", "2"]
