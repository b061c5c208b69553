"""Runs tests on the pretend GPU, in one helper process that they all share.

    @on_pretend_gpu
    def test_a_sum_does_not_wait():
        with count_waits() as waits:
            torch.ones(3, device=DEVICE).sum()
        assert waits.blocking == []

A test's arguments travel by pickle, so parameters and `tmp_path` work. Fixtures that act on their
own process, such as `monkeypatch` and `caplog`, do not.
"""

import atexit
import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

import pretend_gpu
import pytest

import halfstep
from halfstep._ranks.shipping import pickle_call

needs_pretend_gpu = pytest.mark.skipif(
    not pretend_gpu.SUPPORTED or os.name != "posix",
    reason="needs a torch that can define a device in Python, and POSIX's pipes",
)


def on_pretend_gpu(test):
    """Makes a test run in the helper process. Marks go above it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        __tracebackhide__ = True
        outcome, text = _ask(pickle_call(functools.partial(test, **kwargs), args))
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    return needs_pretend_gpu(run)


def launch_on_pretend_gpus(function, nprocs, args=()):
    """`halfstep.launch` with a pretend GPU in each rank, for a test marked `needs_pretend_gpu`."""
    return halfstep.launch(_install_and_call, nprocs, [pickle_call(function, tuple(args))])


def _install_and_call(call):
    pretend_gpu.install()
    return pickle.loads(call)()


@functools.cache
def _helper():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", __file__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    atexit.register(_stop, process)
    return process, ours


def _stop(process):
    process.kill()
    process.wait()


def _ask(call):
    process, connection = _helper()
    try:
        connection.send_bytes(call)
        return connection.recv()
    except BaseException as error:  # After a crash or a timeout, the next test gets a new helper.
        _helper.cache_clear()
        _stop(process)
        if isinstance(error, (EOFError, ConnectionError)):
            return "failed", "The pretend GPU's process died."
        raise


def _serve(connection):
    while True:
        try:
            call = connection.recv_bytes()
        except EOFError:
            return
        try:
            _install_and_call(call)
        except pytest.skip.Exception as reason:
            connection.send(("skipped", str(reason)))
        except (Exception, pytest.fail.Exception):
            connection.send(("failed", traceback.format_exc()))
        else:
            connection.send(("passed", ""))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
