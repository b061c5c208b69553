"""Ranks that meet in the job's store, which needs neither a transport nor a device."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from halfstep._ranks.faults import explain

_stores: list[dist.Store] = []
"""Rank 0 may be their server, which must outlive the other ranks' last use."""


class Meeting:
    """A fresh part of a store, which may still hold what an earlier group wrote.

    All ranks make their meetings in the same order.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        _stores.append(store)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"halfstep/{attempt}/{len(_stores)}", store)
        self._rank, self._size = rank, size

    def call_roll(self, stage: str, purpose: str, patience: timedelta) -> None:
        """Wait for every rank. Unlike the transport, this can say who is missing."""
        keys = self._answer(stage)
        try:
            self.store.wait(keys, patience)
        except RuntimeError as error:
            absent = [str(rank) for rank, key in enumerate(keys) if not self.store.check([key])]
            operation = f"{purpose}, which lacks rank {', '.join(absent)},"
            raise explain(operation, patience.total_seconds(), error) from error

    def all_come(self, stage: str, seconds: float) -> bool:
        """Whether every rank comes in that time. Those that come later get the same answer."""
        keys, deadline = self._answer(stage), time.monotonic() + seconds
        while not (complete := self.store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.store.compare_set(stage, "", str(complete)) == b"True"

    def _answer(self, stage: str) -> list[str]:
        keys = [f"{stage}/{rank}" for rank in range(self._size)]
        self.store.set(keys[self._rank], "")
        return keys


def default_store() -> dist.Store | None:
    find = getattr(dist.distributed_c10d, "_get_default_store", None)
    return find() if find else None


def group_timeout(device: torch.device, given: float | None) -> timedelta:
    """What the runtime was given, or else the default group's own, which may be the user's."""
    if given is not None:
        return timedelta(seconds=given)
    world: Any = dist.group.WORLD
    try:
        return world._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout
