"""Ranks on a device that queues its work, joined by a transport with NCCL's habits."""

import multiprocessing
import multiprocessing.reduction
import os
import socket
import subprocess
import sys
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from loader_helpers import Host
from pretend_gpu import DEVICE, PretendBackend, count_waits
from pretend_gpu_runner import launch_on_pretend_gpus, needs_pretend_gpu
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import halfstep
from halfstep._ranks import calls
from halfstep._ranks.faults import PeerError, waiting
from halfstep.backends._sharding.calls import CheckedCalls

pytestmark = pytest.mark.ranks


class OwnShare(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(6.0).add(10 * dist.get_rank()).split(1))


def waits_of_each_operation():
    rt = halfstep.Runtime(PretendBackend(timeout=60))
    model, temperature = nn.Linear(4, 4), nn.Parameter(torch.ones((), device=rt.device))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1, fused=True)
    model, optimizer = rt.prepare(model, optimizer)
    stream = rt.prepare(DataLoader(OwnShare(), batch_size=None), split=False)
    indexed = rt.prepare(DataLoader(range(8), batch_size=2))
    rows = torch.full((rt.rank + 1, 2), rt.rank, device=rt.device)

    def update():
        rt.backward((model(torch.ones(2, 4, device=rt.device)) * temperature).mean())
        optimizer.step()
        optimizer.zero_grad()
        return []

    update(), update()  # DDP rebuilds its buckets once
    operations = {
        "a loose parameter": update,
        "a stream": lambda: list(stream),
        "reduce": lambda: [rt.reduce(rows.float().sum()), rt.reduce(rows.sum(), "max")],
        "gather": lambda: rt.gather([rows, rows.float(), rows.bool()]),
        "gather_for_metrics": lambda: [rt.gather_for_metrics(batch) for batch in indexed],
        "broadcast": lambda: [rt.broadcast(rows, source=1)],
    }
    found = {}
    for name, operation in operations.items():
        with count_waits() as waits:
            results = operation()
        found[name] = waits.blocking, [result.tolist() for result in results]
    return found


def without_gloo_on_one_rank():
    """The trial's timeout stands for the minute in which the other rank waits in vain."""
    opening = dist.new_group

    def new_group(**options):
        if dist.get_rank():
            raise RuntimeError("Unable to find address for: eth7")
        return opening(**options | {"timeout": timedelta(seconds=0.5)})

    rt, dist.new_group = halfstep.Runtime(PretendBackend(timeout=60)), new_group
    try:
        return rt.gather_objects(rt.rank), rt.gather_objects("again")
    finally:
        dist.new_group = opening
        rt.close()


class Unit(nn.Module):
    """Has the members of an FSDP2 unit. Its all-gather returns at once, as a queued one does."""

    def __init__(self):
        super().__init__()
        self.gathers, self.mesh_info = 0, types.SimpleNamespace(shard_mesh_size=2)

        def queue(output):
            self.gathers += 1

        queue.allocate = None
        self._all_gather_comm = self._reduce_scatter_comm = queue
        vars(self)["_fsdp_param_group"] = self

    def _get_fsdp_state(self):
        return self

    def set_custom_all_gather(self, collective):
        self._all_gather_comm = collective

    def set_custom_reduce_scatter(self, collective):
        self._reduce_scatter_comm = collective

    def forward(self):
        self._all_gather_comm(torch.empty(8, device=DEVICE))


def slip_while_the_other_host_is_ahead():
    rt = halfstep.Runtime(PretendBackend(timeout=60))
    first, second, twin, novel = units = nn.ModuleList(Unit() for _ in range(4))
    CheckedCalls(units, list(units), rt.device, 60)
    with count_waits() as waits:
        for _ in range(3):
            first(), second()
        if rt.rank == 0:  # It queues two more steps, and stops at a call that is new to it too.
            first(), second(), first(), second(), novel()
        else:
            first()
            time.sleep(1)
            with pytest.raises(halfstep.HalfstepError) as caught:
                twin()
            second(), first(), second(), novel()
    return waits.blocking + waits.events, twin.gathers, rt.rank and str(caught.value)


def slip_while_the_other_host_is_silent():
    """A rank that holds the interpreter's lock for long posts nothing meanwhile."""
    rt = halfstep.Runtime(PretendBackend(timeout=60))
    first, twin = units = nn.ModuleList(Unit() for _ in range(2))
    CheckedCalls(units, list(units), rt.device, 60)
    for _ in range(4):
        first()
    if rt.rank == 0:
        with calls._boards[dist.group.WORLD]._posting:
            time.sleep(3)
    else:
        with pytest.raises(halfstep.HalfstepError, match="different calls"):
            twin()
    first()
    rt.barrier()
    return twin.gathers


@pytest.fixture(scope="module")
def ranks():
    def work():
        scenarios = without_gloo_on_one_rank, waits_of_each_operation
        scenarios += slip_while_the_other_host_is_ahead, slip_while_the_other_host_is_silent
        return {scenario.__name__: scenario() for scenario in scenarios}

    return launch_on_pretend_gpus(work, 2)


@needs_pretend_gpu
def test_what_hosts_tell_each_other_never_waits_for_the_device(ranks):
    joined = [[0, 0], [1, 1], [1, 1]]
    for rank, results in enumerate(ranks):
        assert results["waits_of_each_operation"] == {
            "a loose parameter": ([], []),
            "a stream": ([], [[10 * rank + each] for each in range(6)]),
            "reduce": ([], [2, 4]),
            "gather": ([], [joined] * 3),
            "gather_for_metrics": ([], [[0, 1, 2, 3], [4, 5, 6, 7]]),
            "broadcast": ([], [joined[1:]]),
        }


@needs_pretend_gpu
def test_where_gloo_cannot_connect_all_ranks_use_the_device(ranks):
    assert [each["without_gloo_on_one_rank"] for each in ranks] == [([0, 1], ["again"] * 2)] * 2


@needs_pretend_gpu
def test_a_rank_that_calls_another_unit_raises_before_it_queues_anything(ranks):
    first, (waits, gathers, error) = (each["slip_while_the_other_host_is_ahead"] for each in ranks)
    assert first[0] == waits == [] and gathers == 0
    assert "(model.1)" in error.partition("rank 0")[0] and "(model.2) on rank 1" in error
    assert [each["slip_while_the_other_host_is_silent"] for each in ranks] == [0, 0]


@pytest.mark.parametrize(
    ("error", "blamed"),
    [
        (dist.DistBackendError("ncclInvalidUsage: Duplicate GPU detected : rank 1"), False),
        (dist.DistBackendError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'"), False),
        (dist.DistNetworkError("The server socket has failed to listen on any address"), False),
        (dist.DistBackendError("NCCL error: remote process exited or there was a network"), True),
        (dist.DistBackendError("Watchdog caught collective operation timeout: WorkNCCL"), True),
        (dist.DistBackendError("This may indicate a possible application crash on rank 0"), True),
    ],
)
def test_a_local_fault_of_the_transport_is_not_blamed_on_another_rank(error, blamed):
    with pytest.raises(PeerError if blamed else type(error)), waiting("the forward", None):
        raise error


# As NCCL does, this transport has a default timeout of its own, and closes with all ranks or never.
TRANSPORT = """
import os, sys, time, torch.distributed as dist, halfstep
from datetime import timedelta
from halfstep.backends import ProcessGroupCollectives

def create(store, rank, size, timeout):
    print("timeout", timeout.total_seconds())
    return dist.ProcessGroupGloo(store, rank, size, timeout)

def destroy():
    dist.barrier()
    print("closed")

dist.Backend.register_backend("queued", create, devices=["cpu"])
dist.distributed_c10d._get_default_timeout = lambda backend: timedelta(minutes=10)
dist.destroy_process_group = destroy
ranks = ProcessGroupCollectives("queued", "cpu")
if "fail" in sys.argv:
    time.sleep(3600) if ranks.rank == 0 else sys.exit(7)
"""


@pytest.mark.parametrize("ending", ["fail", "succeed"])
def test_a_rank_that_exits_closes_the_transport_only_together_with_the_others(ending):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, "-c", TRANSPORT, ending]
    first, second = (
        subprocess.Popen(command, env=job | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    )
    try:
        out, _ = second.communicate(timeout=120)
    finally:
        for process in first, second:
            process.kill()
            process.communicate()
    assert "timeout 1800" in out
    assert (second.returncode, "closed" in out) == ((7, False) if ending == "fail" else (0, True))


def test_launch_needs_nothing_that_windows_lacks(monkeypatch):
    serve = dist.TCPStore

    def without_libuv(*args, use_libuv=True, **options):
        assert not use_libuv
        return serve(*args, use_libuv=False, **options)

    def work():
        return os.environ.get("GLOO_SOCKET_IFNAME"), halfstep.Runtime(Host()).reduce(1, "sum")

    windows = types.SimpleNamespace(platform="win32", modules=sys.modules)
    monkeypatch.setattr("halfstep._ranks.launch.sys", windows)
    monkeypatch.setattr(dist, "TCPStore", without_libuv)
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    for owner, name in (
        (multiprocessing, "set_forkserver_preload"),
        (multiprocessing.reduction, "DupFd"),
    ):
        monkeypatch.delattr(owner, name, raising=False)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert halfstep.launch(work, 2) == [(None, 2)] * 2
