"""Keeps ranks that are in different calls out of each other's collectives.

Transports pair collectives by their order alone, and hang or deliver garbage if they differ. To
compare every call first would slow the step. But all ranks have made the same calls so far, and so
expect the same next one: a rank that makes it just goes on, and only one that makes another waits
to see the others do so too. A thread tells the group's store where each rank is.

Only hosts take part, so nothing waits for a device. An accelerator queues its collectives, and a
host that meets no surprise may then be many calls ahead.
"""

import atexit
import contextlib
import json
import math
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.distributed as dist

from halfstep._errors import HalfstepError
from halfstep._ranks.faults import explain
from halfstep._ranks.forecast import Forecast
from halfstep._ranks.meetings import default_store, group_timeout

_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 2.0
"""After this a rank is taken for gone, which the collective itself will find out for sure.

A queued collective would not, and a rank that was only slow could join it unchecked.
"""

_purpose: ContextVar[str | None] = ContextVar("purpose", default=None)
_boards: "weakref.WeakKeyDictionary[object, _Board]" = weakref.WeakKeyDictionary()
"""By process group, once something has asked for the check."""


class _Place(NamedTuple):
    """A rank's latest call."""

    number: int = 0
    last_surprise: int = 0
    """The number of the latest one before it that was not the expected one."""
    signature: str = ""
    name: str = ""


class _Board:
    def __init__(self, store: dist.Store, device: torch.device) -> None:
        self._store, self._rank, self._device = store, dist.get_rank(), device
        self._silence = _SILENCE_SECONDS if device.type == "cpu" else math.inf
        self._last_surprise = 0
        self._keys = [str(rank) for rank in range(dist.get_world_size())]
        self._forecast, self._place = Forecast(), _Place()
        self._posting, self.closed = threading.Lock(), threading.Event()
        self._post()
        self.thread = threading.Thread(target=self._beat, name="halfstep-calls", daemon=True)
        self.thread.start()

    def enter(self, signature: str, name: str, timeout: float | None) -> None:
        before, number = self._place, self._place.number + 1
        surprising = signature != self._forecast.next_call()
        self._place = _Place(number, self._last_surprise, signature, name)
        if surprising:
            try:
                self._wait_for_the_others(timeout)
            except BaseException:
                self._place = before
                raise
            self._last_surprise = number
        self._forecast.learn(signature)

    def _wait_for_the_others(self, timeout: float | None) -> None:
        started = time.monotonic()
        heard: dict[int, tuple[float, float]] = {}
        self._post()
        while posts := self._read():
            now, late = time.monotonic(), []
            for rank, (beat, place) in enumerate(posts):
                if place.number >= self._place.number:
                    self._compare(rank, place)
                    continue
                if rank not in heard or heard[rank][0] != beat:
                    heard[rank] = beat, now
                late.append(now - heard[rank][1])
            waited = now - started
            if late and waited > group_timeout(self._device, timeout).total_seconds():
                raise explain(self._place.name, timeout, TimeoutError("timed out"))
            if not late or max(late) > self._silence:
                return
            time.sleep(min(waited / 10, _BEAT_SECONDS))

    def _compare(self, rank: int, theirs: _Place) -> None:
        mine = self._place
        if theirs.number > mine.number:
            if theirs.last_surprise >= mine.number:
                return
            theirs = _Place(signature=(expected := self._forecast.next_call()), name=expected)
        if theirs.signature != mine.signature:
            calls = {rank: theirs, self._rank: mine}
            named = [
                f"{place.signature if theirs.name == mine.name else place.name} on rank {each}"
                for each, place in sorted(calls.items())
            ]
            raise different_calls("; ".join(named))

    def _beat(self) -> None:
        while not self.closed.wait(_BEAT_SECONDS):
            self._post()

    def _post(self) -> None:
        with self._posting, self._while_the_store_lasts():
            self._store.set(self._keys[self._rank], json.dumps([time.time(), *self._place]))

    def _read(self) -> list[tuple[float, _Place]]:
        posts = []
        with self._while_the_store_lasts():
            posts = [json.loads(post) for post in self._store.multi_get(self._keys)]
        return [(beat, _Place(*place)) for beat, *place in posts]

    @contextlib.contextmanager
    def _while_the_store_lasts(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:  # Its host has ended, which the next collective will explain.
            self.closed.set()


def start_checking(device: torch.device) -> None:
    """Check every later collective of the default group. All ranks call this together."""
    if dist.group.WORLD in _boards or (store := _tcp_store()) is None:
        return
    # The store may hold the posts of an earlier group.
    token = torch.tensor(secrets.randbits(62), device=device)
    dist.broadcast(token, 0)
    board = _Board(dist.PrefixStore(f"halfstep/calls/{int(token)}", store), device)
    _boards[dist.group.WORLD] = board
    weakref.finalize(dist.group.WORLD, board.closed.set)
    atexit.register(stop_checking)


def stop_checking() -> None:
    while _boards:
        _, board = _boards.popitem()
        board.closed.set()
        board.thread.join()


def check(call: str, tensor: torch.Tensor | None, timeout: float | None) -> None:
    """Raise, on the rank that strays, if another is in another call or sends another tensor."""
    if _boards and dist.is_initialized() and (board := _boards.get(dist.group.WORLD)):
        load = "" if tensor is None else f" of {tensor.numel()} {str(tensor.dtype)[6:]}"
        board.enter(call + load, _purpose.get() or call, timeout)


@contextlib.contextmanager
def known_as(purpose: str) -> Iterator[None]:
    """In errors, give the block's collectives the name that the user knows."""
    token = _purpose.set(purpose)
    try:
        yield
    finally:
        _purpose.reset(token)


def different_calls(found: str) -> HalfstepError:
    return HalfstepError(
        f"The ranks are in different calls: {found}. All ranks must make the same calls in the "
        "same order, and with shard=True that includes every forward and backward. To pass over "
        "a batch on one rank, give its backward weight=0. Keep experts or heads that only some "
        "ranks call in a ModuleDict, or leave them out of shard={'wrap': ...}."
    )


def _tcp_store() -> dist.Store | None:
    """The default group's store, unless it is a file, which would grow with every post."""
    store = server = default_store()
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    return store if isinstance(server, dist.TCPStore) else None
