"""Opens and closes torch's default process group, of which a process has only one."""

import atexit
import contextlib
import os
import sys
import warnings
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from halfstep._devices import synchronize
from halfstep._errors import HalfstepError
from halfstep._ranks import calls, side_group
from halfstep._ranks.faults import waiting
from halfstep._ranks.meetings import Meeting

_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_JOINING = "the joining of the job"
_EXIT_SECONDS = 3.0


class _Opened(NamedTuple):
    meeting: Meeting
    holders: dict[object, torch.device]
    """Who still uses the group."""


_opened: dict[Any, _Opened] = {}
"""The group that halfstep opened."""


def exists() -> bool:
    return dist.is_available() and dist.is_initialized()


def hold(holder: object, backend: str, device: torch.device, timeout: float | None) -> None:
    """Adopt the group, or open it if a launcher started this process."""
    if not exists():
        if not _launched():
            return
        _open(backend, timeout)
    elif timeout is not None:
        _set_timeout(timedelta(seconds=timeout))
    if ours := _ours():
        ours.holders[holder] = device


def release(holder: object) -> None:
    """Close the group if halfstep opened it and `holder` was the last to use it."""
    if (ours := _ours()) and ours.holders.pop(holder, None) and not ours.holders:
        close()


def close() -> None:
    if _ours():
        calls.stop_checking()
        side_group.opened.clear()
        dist.destroy_process_group()
    _opened.clear()


def abandon() -> None:
    """For a rank that has failed: closing can wait for ranks that are waiting for this one."""
    _opened.clear()


@atexit.register
def _close_at_exit() -> None:
    """Nothing tells `sys.exit(1)` from a script's end, so only ranks that all end may close."""
    if hasattr(sys, "last_value") or not (ours := _ours()):
        return
    if dist.get_backend() == "gloo":  # which closes without waiting
        close()
        return
    with contextlib.suppress(RuntimeError):  # The store's host has gone.
        for device in set(ours.holders.values()):
            synchronize(device)  # The others may need a collective that is still in the queue.
        if ours.meeting.all_come("exit", _EXIT_SECONDS):
            close()


def _ours() -> _Opened | None:
    return _opened.get(dist.group.WORLD) if exists() else None


def _set_timeout(limit: timedelta) -> None:
    if (side := side_group.opened.get(dist.group.WORLD)) is not None:
        dist.distributed_c10d._set_pg_timeout(limit, side)
    if torch.__version__ >= "2.9" or dist.get_backend() != "gloo":
        dist.distributed_c10d._set_pg_timeout(limit)
        return
    world: Any = dist.group.WORLD
    if (fixed := world._get_backend(torch.device("cpu")).options._timeout) != limit:
        warnings.warn(
            f"The timeout stays at {fixed.total_seconds():g} s: torch 2.8 cannot change it once a "
            "gloo group is open. Pass it to the first Runtime, or to init_process_group.",
            stacklevel=2,
        )


def _launched() -> bool:
    missing = [name for name in _JOB_VARIABLES if not os.environ.get(name)]
    size = os.environ.get("WORLD_SIZE") or "1"
    if missing and size != "1":
        raise HalfstepError(
            f"WORLD_SIZE is {size!r}, but the environment lacks {', '.join(missing)}. Start the "
            "job with `halfstep run` or torchrun, or unset WORLD_SIZE to run in one process."
        )
    return not missing


def _open(backend: str, timeout: float | None) -> None:
    # Left to itself, torch gives some transports 10 minutes, which a long save can outlast.
    patience = dist.default_pg_timeout if timeout is None else timedelta(seconds=timeout)
    with waiting(_JOINING, timeout):
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
        meeting = Meeting(store, rank, size, _JOINING, patience)
        dist.init_process_group(
            backend, store=meeting.store, rank=rank, world_size=size, timeout=patience
        )
        _opened[dist.group.WORLD] = _Opened(meeting, {})
        # A rank that went on and ended at once would break the connecting of the others.
        meeting.call_roll("connected", patience)
