"""Runs a function on several ranks of this host, for notebooks and tests."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist

from halfstep._arguments import whole
from halfstep._errors import HalfstepError
from halfstep._ranks import group
from halfstep._ranks.reports import how_it_ended, read_reports, silent_culprit, write_report
from halfstep._ranks.threads import THREAD_VARIABLES, core_share
from halfstep._tree import map_tensors

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 0.5
"""After a failure, how long the other ranks get to end: before SIGTERM, and before SIGKILL."""


def launch(
    fn: Callable[..., T],
    nprocs: int,
    args: Iterable[Any] = (),
    *,
    start_method: Literal["forkserver", "spawn"] = "forkserver",
) -> list[T]:
    """Call `fn(*args)` in each of `nprocs` new processes, and return the results by rank.

    A `Runtime` made inside `fn` joins the other ranks. The first error ends them all and is raised
    here. Ranks fork from a clean server that has imported torch; with `"spawn"` each imports it
    anew, and so sees the variables that torch reads only at import. Windows has no fork, so
    ranks are always spawned there.
    """
    nprocs = whole("nprocs", nprocs, 1)
    if start_method not in ("forkserver", "spawn"):
        raise ValueError(
            f"start_method must be 'forkserver' or 'spawn', not {start_method!r}. "
            "A plain fork breaks once this process has run backward or used a device."
        )
    if not callable(fn):
        raise TypeError(f"fn must be a function, not a {type(fn).__name__}.")
    from halfstep._ranks.shipping import pickle_call

    call = pickle_call(fn, tuple(args))
    forked = (
        start_method == "forkserver" and start_method in multiprocessing.get_all_start_methods()
    )
    if forked:
        # Making an optimizer imports dynamo, which takes as long as torch itself.
        multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    with tempfile.TemporaryDirectory(prefix="halfstep-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(call)
        store = _serve_store()
        job = _Job(
            folder,
            _environment(nprocs, store.port),
            _thread_count(nprocs),
            forked,
            multiprocessing.get_start_method(allow_none=True),
            (_Inherited(1), _Inherited(2)) if forked else (),
        )
        _supervise(job, nprocs, "forkserver" if forked else "spawn")
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(nprocs)]


class _Inherited(NamedTuple):
    """Unpickles by pointing the rank's descriptor at the caller's, rather than the server's."""

    descriptor: int

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _redirect, (DupFd(self.descriptor), self.descriptor)


def _redirect(duplicate: Any, descriptor: int) -> None:
    os.dup2(duplicate.detach(), descriptor)


class _Job(NamedTuple):
    folder: Path
    environment: dict[str, str]
    threads: int
    forked: bool
    worker_start_method: str | None
    outputs: tuple[_Inherited, ...]


def _serve_store() -> dist.TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=sys.platform != "win32",  # torch is built without it there
    )


def _environment(nprocs: int, port: int) -> dict[str, str]:
    loopback = {"win32": None, "darwin": "lo0"}.get(sys.platform, "lo")
    return {
        **os.environ,
        "WORLD_SIZE": str(nprocs),
        "LOCAL_WORLD_SIZE": str(nprocs),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        **({"GLOO_SOCKET_IFNAME": loopback} if loopback else {}),
    }


def _thread_count(nprocs: int) -> int:
    chosen = (os.environ.get(name, "").partition(",")[0] for name in reversed(THREAD_VARIABLES))
    return next((int(text) for text in chosen if text.isdigit()), 0) or core_share(nprocs)


def _supervise(job: _Job, nprocs: int, start_method: str) -> None:
    with _main_module_hidden():
        ranks = torch.multiprocessing.start_processes(
            _run_rank, (job,), nprocs, join=False, start_method=start_method
        ).processes
    try:
        while (running := _running(ranks)) and not _failed(ranks):
            connection.wait(running)
        failed = _failed(ranks)
        _give_time(ranks)
        failed |= _failed(ranks)  # before any signal of ours, so these have failed by themselves
        for process in ranks:
            process.terminate()
        _give_time(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.join()
    unfinished = [rank for rank in range(nprocs) if not (job.folder / f"{rank}.result").exists()]
    failed |= {rank: 0 for rank in unfinished if ranks[rank].exitcode == 0}
    if failed:
        _raise_first_failure(job.folder, failed)


def _running(ranks: list[Any]) -> list[int]:
    return [process.sentinel for process in ranks if process.exitcode is None]


def _failed(ranks: list[Any]) -> dict[int, int]:
    return {rank: process.exitcode for rank, process in enumerate(ranks) if process.exitcode}


def _give_time(ranks: list[Any]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))


def _raise_first_failure(folder: Path, codes: dict[int, int]) -> NoReturn:
    reports = read_reports(folder)
    if (rank := silent_culprit(reports, codes)) is not None:
        raise HalfstepError(f"Rank {rank} {how_it_ended(codes[rank])} before it had finished.")
    first = reports[0]
    origin = HalfstepError(f"Rank {first.rank} failed first.\n\n{first.traceback}")
    try:
        error = pickle.loads(first.pickled_error)
    except Exception:
        raise origin from None
    raise error from origin


def _run_rank(rank: int, job: _Job) -> None:
    from halfstep._ranks.shipping import dumps

    try:
        _become_rank(rank, job)
        result = pickle.loads((job.folder / "call").read_bytes())()
        result = map_tensors(lambda tensor: tensor.detach().cpu(), result)
        (job.folder / f"{rank}.result").write_bytes(dumps(result))
    except KeyboardInterrupt:  # Die of the signal, as a script would, so that it is named.
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        pickled = b""
        # A rank's SystemExit must not end the caller.
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):
                pickled = dumps(error)
        write_report(job.folder, rank, error, pickled)
        group.abandon()
        sys.exit(1)
    if job.forked:
        atexit._run_exitfuncs()  # which it would skip
    group.close()


def _become_rank(rank: int, job: _Job) -> None:
    """Shed what came from the fork server, which may have started long ago."""
    import numpy

    if job.forked:
        atexit._clear()
        # From Python 3.12.4 on, this is how a child's finalizers get to run.
        atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    os.environ.clear()
    os.environ.update(job.environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(job.threads)
    torch.default_generator.seed()
    numpy.random.seed()
    multiprocessing.set_start_method(job.worker_start_method, force=True)
    threading.Thread(target=_exit_with_caller, daemon=True).start()


def _exit_with_caller() -> None:
    caller = multiprocessing.parent_process()
    assert caller is not None
    caller.join()
    os._exit(1)


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Otherwise each rank would run the caller's script again. `fn` brings what it needs of it."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
