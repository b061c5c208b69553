"""`halfstep.launch`, `halfstep run` and plain torchrun: starting, thread shares and faults."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from loader_helpers import Host

import halfstep
from halfstep._ranks.threads import THREAD_VARIABLES, usable_cores

pytestmark = pytest.mark.ranks

SHARE = max(1, usable_cores() // 2)


@pytest.fixture
def no_thread_count(monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_a_closure_runs_after_backward_and_its_tensors_come_back(
    monkeypatch, capfd, no_thread_count
):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    monkeypatch.setenv("GREETING", "hello")

    def work(factor):
        rt = halfstep.Runtime(Host())
        rt.print(os.environ["GREETING"])
        (gradient,) = torch.autograd.grad((weight * factor * rt.rank).sum(), weight)
        return gradient, torch.get_num_threads(), torch.rand(())

    gradients, threads, draws = zip(*halfstep.launch(work, 2, args=(3,)), strict=True)
    assert [gradient.tolist() for gradient in gradients] == [[0, 0], [3, 3]]
    assert threads == (SHARE, SHARE)
    assert draws[0] != draws[1]
    assert capfd.readouterr().out.count("hello") == 1
    assert not dist.is_initialized()
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert halfstep.launch(work, 2, (1,))[0][1] == 3


def test_a_module_that_was_loaded_by_path_is_shipped(tmp_path, monkeypatch):
    (tmp_path / "m.py").write_text("def half(): return 21\ndef whole(): return 2 * half()\n")
    spec = importlib.util.spec_from_file_location("nowhere.m", tmp_path / "m.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert halfstep.launch(module.whole, 1) == [42]


def test_a_function_may_use_torchs_backends():
    assert halfstep.launch(lambda: torch.backends.cudnn.benchmark, 1) == [False]


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="nprocs"):
        halfstep.launch(print, 0)
    with pytest.raises(ValueError, match="plain fork"):
        halfstep.launch(print, 2, start_method="fork")
    with pytest.raises(TypeError, match="Make such objects inside fn"):
        halfstep.launch(print, 2, [threading.Lock()])


def fail_on_rank_one(how):
    rt = halfstep.Runtime(Host())
    if rt.rank == 1:
        how()
    if rt.rank == 2:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3600)
    rt.barrier()


def test_the_first_error_is_raised_with_its_rank_and_source_line():
    with pytest.raises(KeyError, match="missing") as caught:
        halfstep.launch(fail_on_rank_one, 3, [lambda: {}["missing"]])
    assert "Rank 1 failed first" in str(caught.value.__cause__)
    assert '{}["missing"]' in str(caught.value.__cause__)


def interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "Rank 1 was killed by SIGTERM"),
        (interrupt, "Rank 1 was killed by SIGINT"),
        (lambda: os._exit(0), "Rank 1 exited with 0"),
        (lambda: sys.exit(3), r"(?s)Rank 1 failed first.*SystemExit: 3"),
    ],
)
def test_a_rank_that_dies_is_blamed_rather_than_those_that_lost_it(how, message):
    with pytest.raises(halfstep.HalfstepError, match=message):
        halfstep.launch(fail_on_rank_one, 2, [how])


@pytest.mark.parametrize("number", [signal.SIGTERM, getattr(signal, "SIGRTMIN", signal.SIGHUP) + 1])
def test_a_killed_rank_is_told_from_those_that_were_stopped_after_it(number):
    def work():
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), number)
        time.sleep(3600)

    with pytest.raises(halfstep.HalfstepError, match=r"Rank 1 was killed by (SIG|signal \d)"):
        halfstep.launch(work, 2)


def test_a_rank_that_ends_early_leaves_an_error_that_names_the_operation():
    def work():
        rt = halfstep.Runtime(Host())
        return rt.is_main and rt.gather(1)

    with pytest.raises(
        halfstep.HalfstepError, match="Lost contact with another rank during gather"
    ):
        halfstep.launch(work, 2)


@pytest.mark.parametrize("adopted", [False, True])
def test_a_rank_that_never_arrives_gives_a_timeout(adopted):
    def work():
        if adopted:
            dist.init_process_group("gloo")
        else:  # Meet first, so that only the reduction can run out of time.
            Host().collectives.close()
        rt = halfstep.Runtime(Host(timeout=2))
        time.sleep(3600 * rt.rank)
        rt.reduce(1)

    if adopted and torch.__version__ < "2.9":
        with pytest.raises(UserWarning, match="timeout stays at 1800 s"):
            halfstep.launch(lambda: (warnings.simplefilter("error"), work()), 2)
        return
    message = r"reduce\(mean\) within the timeout of 2 s.*Runtime\(timeout=seconds\)"
    with pytest.raises(halfstep.HalfstepError, match=message):
        halfstep.launch(work, 2)


def test_a_rank_that_never_joins_is_named():
    def work():
        time.sleep(3600 * int(os.environ["RANK"]))
        Host(timeout=1)

    with pytest.raises(halfstep.HalfstepError, match=r"joining.*lacks rank 1.*timeout of 1 s"):
        halfstep.launch(work, 2)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_a_notebook_or_a_script_without_a_main_guard_launches(start_method):
    cell = f"""
import halfstep
class Result(dict): pass
def work(): return Result(rank=halfstep.Runtime("cpu-bf16").rank)
results = halfstep.launch(work, 2, start_method={start_method!r})
assert results == [{{"rank": 0}}, {{"rank": 1}}] and type(results[0]) is Result
"""
    subprocess.run([sys.executable, "-"], input=cell, text=True, check=True, timeout=300)


def start(*words, **options):
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.terminate()
    return process.returncode, out, err


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "train.py").write_text("""
import os, sys, time, torch, halfstep, sibling
os.sched_getaffinity = lambda pid: set(range(64))
if "--set" in sys.argv:
    torch.set_num_threads(int(sys.argv[-1]))
rt = halfstep.Runtime()
rt.print(__name__, rt.backend.name, sys.argv[1:], rt.gather_objects(rt.local_rank), end=" ")
rt.print("threads", torch.get_num_threads())
rt.barrier()
if rt.rank == 1 and "--raise" in sys.argv:
    raise KeyError("the first error")
if rt.rank == 1 and "--kill" in sys.argv:
    time.sleep(0.3)  # A gloo thread that is still busy as Python exits can abort the process.
    os.kill(os.getpid(), int(sys.argv[-1]))
rt.barrier()
""")
    return tmp_path / "train.py"


def test_run_passes_arguments_on_and_ends_with_the_first_error(script, no_thread_count):
    command = ["halfstep", "run", "--nproc", 2, "--backend", "cpu-bf16", script, "--n", "--raise"]
    code, out, err = finish(start(*command))
    assert "__main__ cpu-bf16 ['--n', '--raise'] [0, 1] threads" in out
    assert code == 1
    assert "rank 1 failed first" in err and "OMP_NUM_THREADS" not in err
    assert err.endswith("KeyError: 'the first error'\n")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_run_names_a_killed_rank_of_a_module(script, number):
    command = ["halfstep", "run", "--nproc", 3, "--backend", "cpu-bf16", "-m", "train", "--kill"]
    code, _, err = finish(start(*command, number.value, cwd=script.parent))
    assert code == 128 + number
    assert err.endswith(f"halfstep run: rank 1 was killed by {number.name}.\n")


@pytest.mark.slow
def test_run_names_a_missing_script():
    code, _, err = finish(start("halfstep", "run", "--nproc", 2, "absent.py"))
    assert (code, err.count("\n")) == (1, 1) and "no script 'absent.py'" in err


@pytest.mark.slow
def test_two_nodes_make_one_job(script, monkeypatch):
    monkeypatch.setenv("HALFSTEP_BACKEND", "cpu-bf16")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank"]
    nodes = [
        start("halfstep", "run", "--nproc", 2, *flags, 0, script),
        start("torch.distributed.run", "--nproc-per-node", 2, *flags, 1, script),
    ]
    (first, out, err), (second, _, _) = map(finish, nodes)
    assert (first, second) == (0, 0), err
    assert "[0, 1, 0, 1]" in out


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "call"), [("2", None), (None, 3)])
def test_under_torchrun_ranks_keep_its_count_or_the_users(
    script, monkeypatch, no_thread_count, variable, call
):
    monkeypatch.setenv("HALFSTEP_BACKEND", "cpu-bf16")
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    code, out, err = finish(
        start("torch.distributed.run", *flags, script, *["--set", call] * bool(call))
    )
    assert code == 0, err
    assert out.endswith(f"threads {variable or call}\n")
