"""What the checkpoint tests run in other processes."""

import functools
import itertools
import os
import resource
import signal
import sys

import pytest
import safetensors.torch
import torch
from checkpoint_helpers import Net, Training, assert_same, check_resume, flip_a_bit

import halfstep
from halfstep import CheckpointError

FP16 = {"precision": "fp16", "scaler": {"init_scale": 2.0**18, "growth_interval": 2}}
STEADY = {"precision": "fp32", "noisy": False, "batches": 60}
STEADY["optimizer"] = functools.partial(torch.optim.AdamW, lr=0.02, eps=1e-2)


def resume_on_ranks(run, shard, thorough):
    points = None if thorough else [4, 7]
    plain = check_resume(run / "bf16", points=points, shard=shard)
    check_resume(run / "fp16", 13, None if thorough else [11], shard=shard, **FP16)
    check_resume(run / "split", 6, None if thorough else [2], between=True, shard=shard)
    with torch.no_grad():  # which leaves FSDP's root gathered
        plain.model.eval()(torch.arange(3))
        plain.rt.save(run / "evaluated")
        fresh = Training(5, shard=shard)
        fresh.model.eval()(torch.arange(3))
        fresh.rt.load(run / "evaluated")
        assert_same(fresh.model(torch.arange(3)), plain.model(torch.arange(3)))
    plain.rt.export(plain.model, run / "model.safetensors")
    model, weights = Net(), plain.weights()
    model.load_state_dict(safetensors.torch.load_file(run / "model.safetensors"))
    del weights["temperature"]
    if plain.rt.is_main:
        assert_same(dict(model.state_dict()), weights)


def steady(**options):
    """Updates on 6 batches each, however many ranks share them."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    return Training(accumulate=6 // world_size, **STEADY | options), world_size


def advance(run, batches, source=None, **options):
    """Resume from `source`, train until `batches` are done in all, and save to `run`."""
    job, world_size = steady(seed=int(source is not None), **options)
    done = job.rt.load(source) if source else 0
    job.train(job.tally.state["seen"] + (batches - done) // world_size)
    job.rt.save(run, extra=batches)
    return job.weights()


def advance_in_turn(legs):
    return [advance(*arguments, **options) for arguments, options in legs]


def fail_on_one_rank(run):
    job = Training().train(4)
    rt, second = job.rt, job.rt.rank == 1
    old = rt.save(run, extra=rt.rank)

    with pytest.raises(CheckpointError, match=r"extra\['f'\].*rank 1"):
        rt.save(run, keep=1, extra={"f": print if second else 0})
    with pytest.raises(CheckpointError, match="do not share it"):
        rt.save(run / "apart" / str(rt.rank))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for culprit, background in itertools.product((0, 1), (False, True)):
        if rt.rank == culprit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        with pytest.raises(CheckpointError, match="File too large"):
            rt.save(run, keep=1, extra=torch.ones(1 << 20), background=background)
            rt.load(run)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(run.iterdir()) == [run / "apart", old]
        rt.barrier()

    new = job.train(6).rt.save(run)
    before = job.state()
    if second:
        job.tally.load_state_dict = lambda state: state["absent"]
    with pytest.raises(CheckpointError, match=r"'tally' refused.*rank 1"):
        rt.load(old)
    vars(job.tally).pop("load_state_dict", None)
    assert_same(job.state(), before)

    if second:
        flip_a_bit(new / "rank-1.safetensors")
    rt.barrier()
    with pytest.warns(UserWarning, match="rank-1.safetensors is damaged"):
        return rt.load(run)


def counting_job():
    rt = halfstep.Runtime("cpu-bf16")
    return rt, rt.prepare(torch.nn.Linear(2000, 1000, bias=False))


def save_for_ever(run, reports, background):
    """The weights of the n-th save are all n. Reports each n that `save` has returned for."""
    rt, model = counting_job()
    for count in itertools.count((rt.load(run, missing_ok=True) or 0) + 1):
        model.weight.data.fill_(count)
        rt.save(run, keep=1, extra=count, background=background)
        reports.send(count)


def exit_during_a_background_save(run, limit):
    rt, _ = counting_job()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
    rt.save(run, keep=1, extra=int(limit), background=True)


def resume_on_xla(run, **options):
    check_resume(run, 7, [1, 3, 4], backend="xla", **options)


def move_through_spmd(run):
    os.environ["CPU_NUM_DEVICES"] = "2"
    advance(run, 14, run, backend="xla", shard=True, spmd=True)


def resume_without_xla(run):
    assert "torch_xla" not in sys.modules
    sys.modules["torch_xla"] = None  # importing it now fails
    return advance(run, 14, run)
