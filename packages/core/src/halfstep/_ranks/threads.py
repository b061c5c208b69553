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
    if not any(map(os.environ.get, THREAD_VARIABLES)) and not _chosen_by_call():
        torch.set_num_threads(core_share(ranks))


def _chosen_by_call() -> bool:
    """Whether `torch.set_num_threads` has been called, which torch does not tell."""
    with contextlib.suppress(OSError, AttributeError):
        # The call turns MKL's dynamic threading off, even if it leaves the count as it was.
        if "MKL_DYNAMIC" not in os.environ:
            return not ctypes.CDLL(torch._C.__file__).mkl_serv_get_dynamic()
    cores = os.cpu_count() or 1
    return torch.get_num_threads() not in (cores, cores // 2, usable_cores())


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
