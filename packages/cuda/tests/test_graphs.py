"""`graphs=True` on the pretend GPU. test_cuda_gpu.py runs the same checks on a real one."""

import graph_checks
import pytest
import torch
from graph_checks import Job
from pretend_gpu import count_waits
from pretend_gpu_runner import launch_on_pretend_gpus, needs_pretend_gpu, on_pretend_gpu
from pretend_graphs import RecordingBackend, as_cuda
from torch import nn

import halfstep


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
