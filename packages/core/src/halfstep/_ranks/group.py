"""Opens and closes torch's default process group, of which a process has only one."""

import atexit
import os
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from halfstep._errors import HalfstepError
from halfstep._ranks import calls
from halfstep._ranks.faults import explain, waiting

_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_JOINING = "the joining of the job"

_holders: dict[Any, set[object]] = {}
"""For the group that halfstep opened, who still uses it."""
_stores: list[Any] = []
"""One per opening. Rank 0 may be their server, which must outlive the other ranks' last use."""


def exists() -> bool:
    return dist.is_available() and dist.is_initialized()


def hold(holder: object, backend: str, timeout: float | None) -> None:
    """Adopt the group, or open it if a launcher started this process."""
    if not exists():
        if not _launched():
            return
        _open(backend, timeout)
    elif timeout is not None:
        _set_timeout(timedelta(seconds=timeout))
    if dist.group.WORLD in _holders:
        _holders[dist.group.WORLD].add(holder)


def release(holder: object) -> None:
    """Close the group if halfstep opened it and `holder` was the last to use it."""
    holders = _holders.get(dist.group.WORLD) if exists() else None
    if holders == {holder}:
        close()
    elif holders:
        holders.discard(holder)


def close() -> None:
    if exists() and dist.group.WORLD in _holders:
        calls.stop_checking()
        dist.destroy_process_group()
    _holders.clear()


@atexit.register
def _close_at_exit() -> None:
    # After an uncaught error, closing can wait for ranks that are waiting for this one.
    if not hasattr(sys, "last_value"):
        close()


def _set_timeout(limit: timedelta) -> None:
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
    limit = None if timeout is None else timedelta(seconds=timeout)
    patience = limit or dist.default_pg_timeout
    with waiting(_JOINING, timeout):
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
        _stores.append(store)
        # The launcher's store outlives a group, and still holds the addresses of the last one.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"halfstep/{attempt}/{len(_stores)}", store)
        _call_roll(store, "arrived", rank, size, timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        _holders[dist.group.WORLD] = set()
        # A rank that went on and ended at once would break the connecting of the others.
        _call_roll(store, "connected", rank, size, timeout)


def _call_roll(store: dist.Store, stage: str, rank: int, size: int, timeout: float | None) -> None:
    """Wait for every rank. Unlike the transport, this can say who is missing."""
    keys = [f"{stage}/{other}" for other in range(size)]
    store.set(keys[rank], "")
    try:
        store.wait(keys)
    except RuntimeError as error:
        absent = ", ".join(str(other) for other, key in enumerate(keys) if not store.check([key]))
        raise explain(f"{_JOINING}, which lacks rank {absent},", timeout, error) from error
