"""Ranks that meet in the job's store, which needs neither a transport nor a device."""

import secrets
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from halfstep._ranks.faults import explain
from halfstep._text import some

_stores: list[dist.Store] = []
"""Rank 0 may be their server, which must outlive the other ranks' last use."""


class Meeting:
    """A fresh part of a store, which may still hold what an earlier group or attempt wrote.

    All ranks make their meetings in the same order.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, purpose: str, patience: timedelta
    ) -> None:
        _stores.append(store)
        self._rank, self._size, self._purpose = rank, size, purpose
        # No count of restarts is common to all nodes, so each rank asks rank 0 under a new name.
        door: Any = dist.PrefixStore(f"halfstep/door/{len(_stores)}", store)
        name = secrets.token_hex(8)
        door.append("asking", f"{name} ")
        try:
            if rank:
                door.wait([name], patience)
                name = door.get(name).decode()
        except RuntimeError as error:
            raise self._lacking([0], patience, error) from error
        self.store = dist.PrefixStore(f"halfstep/{name}", store)
        deadline, told = time.monotonic() + patience.total_seconds(), {name}
        keys = self._answer("arrived")
        while rank == 0 and not self.store.check(keys) and time.monotonic() < deadline:
            for asking in {*door.get("asking").decode().split()} - told:
                door.set(asking, name)
                told.add(asking)
            time.sleep(0.005)
        self._wait(keys, patience if rank else timedelta(milliseconds=1), patience)

    def call_roll(self, stage: str, patience: timedelta) -> None:
        """Wait for every rank. Unlike the transport, this can say who is missing."""
        self._wait(self._answer(stage), patience, patience)

    def _wait(self, keys: list[str], still: timedelta, patience: timedelta) -> None:
        try:
            if not self.store.check(keys):
                self.store.wait(keys, still)
        except RuntimeError as error:
            absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
            raise self._lacking(absent, patience, error) from error

    def _lacking(self, ranks: list[int], patience: timedelta, error: Exception) -> Exception:
        operation = f"{self._purpose}, which lacks rank {some(ranks)},"
        return explain(operation, patience.total_seconds(), error)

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
