"""Gives the tasks of a bare `srun` the variables that torchrun would have set."""

import os
import re

_OWN_STEPS = 0xFFFFFFF0
"""Slurm numbers a batch script and an interactive shell from here up. Each is one process."""


def adopt() -> None:
    """Another launcher's variables win, and `WORLD_SIZE=1` keeps the tasks apart."""
    found = os.environ
    step = found.get("SLURM_STEP_ID") or found.get("SLURM_STEPID") or str(_OWN_STEPS)
    size = found.get("SLURM_STEP_NUM_TASKS") or found.get("SLURM_NTASKS", "1")
    in_a_step = step.isdigit() and int(step) < _OWN_STEPS and "SLURM_PROCID" in found
    if not in_a_step or size == "1" or found.get("RANK") or found.get("WORLD_SIZE", size) != size:
        return
    hosts = found.get("SLURM_STEP_NODELIST") or found.get("SLURM_JOB_NODELIST", "")
    counts = _counts(
        found.get("SLURM_STEP_TASKS_PER_NODE") or found.get("SLURM_TASKS_PER_NODE", size)
    )
    # The same on every task, and seldom that of another job or step on the same host.
    port = 15000 + (int(found.get("SLURM_JOB_ID", 0)) * 64 + int(step)) % 15013
    for name, value in {
        "RANK": found["SLURM_PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": found.get("SLURM_LOCALID", "0"),
        "LOCAL_WORLD_SIZE": counts[int(found.get("SLURM_NODEID", 0)) % len(counts)],
        "MASTER_ADDR": _first_host(hosts),
        "MASTER_PORT": port,
    }.items():
        found.setdefault(name, str(value))


def _first_host(hosts: str) -> str:
    """Of a list such as "gpu[007-009,12],big1"."""
    return re.sub(r"\[([^-,\]]*)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _counts(text: str) -> list[int]:
    """Each node's, from such as "4(x2),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
