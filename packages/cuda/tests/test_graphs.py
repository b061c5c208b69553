"""`graphs=True` on the pretend GPU. test_cuda_gpu.py runs the same checks on a real one."""

from unittest import mock

import graph_checks
import pytest
import torch
from graph_checks import Job
from pretend_gpu import count_waits
from pretend_gpu_runner import launch_on_pretend_gpus, needs_pretend_gpu, on_pretend_gpu
from pretend_graphs import RecordingBackend, as_cuda
from torch import nn

import halfstep
from halfstep._bench import search


@pytest.mark.parametrize("name", graph_checks.CHECKS)
@on_pretend_gpu
def test_graphs(name):
    with as_cuda():
        graph_checks.CHECKS[name](RecordingBackend)


@on_pretend_gpu
def test_a_replayed_step_waits_for_nothing_and_launches_the_same_at_any_depth():
    def work_of(layers):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        job = Job(RecordingBackend, model, "bf16", graphs=True)
        batch = job.batch(4)
        for _ in range(3):
            with count_waits() as waits:
                job.step(job.model(batch).sum())
        assert waits.blocking == []
        assert waits.operations.count("graph") == 2
        return waits.operations

    with as_cuda():
        assert work_of(2) == work_of(9)


@pytest.mark.ranks
@on_pretend_gpu
def test_bench_tries_graphs_and_counts_all_the_memory_that_a_device_holds():
    def run(model):
        return model(batch)["loss"]

    batch, device = torch.ones(4, 8).cumsum(0).to("pretend"), torch.get_device_module("pretend")
    memory = {"memory_reserved": lambda: 100, "max_memory_reserved": lambda: 170}
    memory |= dict.fromkeys(["empty_cache", "reset_peak_memory_stats"], lambda: None)
    with (
        as_cuda(),
        mock.patch.multiple(device, create=True, **memory),
        mock.patch.object(search, "_COMPILE_SECONDS", 10**6),
    ):
        found = search.Search(RecordingBackend, graph_checks.Net(0.5), run, rounds=2, budget=600)
        found.run({}, announce=lambda setting: None)
    replayed = [row for row in found.rows if row["setting"].get("graphs")]
    assert search.faithful(replayed) == replayed != []
    assert {row["peak_bytes"] for row in found.rows} == {70}


@needs_pretend_gpu
def test_two_ranks_reduce_what_they_replay():
    def program(job):
        job.train([4, 6, 4, 4], first=10 * job.rt.rank)

    def rank():
        with as_cuda():
            job = graph_checks.assert_as_without_graphs(RecordingBackend, program, accumulate=2)
        return job.state()["tied.weight"]

    assert torch.equal(*launch_on_pretend_gpus(rank, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graphs": True}, "graphs=True is for GPUs"),
        ({"graphs": "false"}, "graphs must be a bool"),
        ({"graphs": True, "compile": {"mode": "reduce-overhead"}}, "records graphs itself"),
    ],
)
def test_what_cannot_go_with_it_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        halfstep.Runtime("cpu-bf16", **options)


@on_pretend_gpu
def test_sharding_is_refused():
    with as_cuda(), pytest.raises(ValueError, match="shard= gathers"):
        halfstep.Runtime(RecordingBackend(), graphs=True, shard=True)
