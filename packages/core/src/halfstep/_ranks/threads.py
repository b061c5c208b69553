"""Divides a host's cores between its ranks."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import torch

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def core_share(ranks: int) -> int:
    return max(1, usable_cores() // ranks)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, capped by its container's quota."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([visible or 1, *_quotas(root)])))


def take_core_share(ranks: int) -> None:
    """Use one of `ranks` equal shares of the cores, unless the user chose a thread count."""
    if not _chosen_by_environment() and not _chosen_by_call():
        torch.set_num_threads(core_share(ranks))


def _chosen_by_environment() -> bool:
    chosen = {name: os.environ[name] for name in THREAD_VARIABLES if os.environ.get(name)}
    if chosen == {"OMP_NUM_THREADS": "1"} and "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun sets this when it finds nothing, so ask what torchrun was started with.
        return "OMP_NUM_THREADS" in _launcher_variables()
    return bool(chosen)


def _launcher_variables() -> set[str]:
    """The names that the nearest ancestor that is not part of a rank was started with."""
    pid = str(os.getppid())
    with contextlib.suppress(OSError):
        while True:
            entries = Path("/proc", pid, "environ").read_bytes().split(b"\0")
            names = {os.fsdecode(entry).partition("=")[0] for entry in entries}
            if "TORCHELASTIC_RUN_ID" not in names:
                return names
            pid = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[1]
    return set()


def _chosen_by_call() -> bool:
    """Whether `torch.set_num_threads` has been called, which torch does not tell."""
    with contextlib.suppress(OSError, AttributeError):
        # The call turns MKL's dynamic threading off, even if it leaves the count as it was.
        if "MKL_DYNAMIC" not in os.environ:
            return not ctypes.CDLL(torch._C.__file__).mkl_serv_get_dynamic()
    cores = os.cpu_count() or 1
    defaults = (1,) if "OMP_NUM_THREADS" in os.environ else (cores, cores // 2, usable_cores())
    return torch.get_num_threads() not in defaults


def _quotas(root: Path) -> Iterator[float]:
    """The limit, in cores, of this process's control group and of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container the group's own folder is often mounted as the top one.
        relative = Path(group.lstrip("/"))
        for parent in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / mount / parent
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max" or -1.
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
