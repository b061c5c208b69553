"""Two jobs on one folder, objects that come after a load, and arguments as people type them."""

import json
import os

import numpy as np
import pytest
import torch
from loops import batches, micro_step, mlp, prepared, weights
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import halfstep
from halfstep import CheckpointError
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.manifest import Manifest
from halfstep._cli.main import main
from halfstep._weights import writing


def trained(seed=0, steps=1):
    rt, model, optimizer = prepared(mlp(seed), "fp32", lambda m: torch.optim.Adam(m.parameters()))
    for batch in batches(*[4] * steps):
        micro_step(rt, model, optimizer, batch)
    return rt, model, optimizer


def once_before(monkeypatch, owner, name, action):
    def first_call(*args):
        monkeypatch.undo()
        action()
        return getattr(owner, name)(*args)

    monkeypatch.setattr(owner, name, first_call)


@pytest.mark.parametrize(("moment", "found"), [("verify", "newer"), ("shared", "older")])
def test_a_load_finishes_or_takes_the_newer_while_its_checkpoint_is_deleted(
    moment, found, tmp_path, monkeypatch
):
    saver, reader = trained()[0], trained(1)[0]
    older = saver.save(tmp_path, extra="older")
    once_before(monkeypatch, Archive, moment, lambda: saver.save(tmp_path, keep=1, extra="newer"))
    assert (reader.load(tmp_path), older.exists()) == (found, False)


@pytest.mark.skipif(os.name != "posix", reason="needs file locks")
def test_overlapping_exports_both_succeed_and_clear_what_a_killed_one_left(tmp_path, monkeypatch):
    (first, one, _), (second, other, _), path = (
        trained(),
        trained(1),
        tmp_path / "model.safetensors",
    )
    (tmp_path / ".halfstep-writing-killed").mkdir()
    once_before(monkeypatch, writing._Writer, "finish", lambda: second.export(other, path))
    first.export(one, path)
    torch.testing.assert_close(load_file(path), dict(one.state_dict()), rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == [path]


def test_keep_deletes_only_what_the_job_saved_or_resumed_whole(tmp_path):
    theirs = trained()[0].save(tmp_path)
    (evaluator := halfstep.Runtime("cpu-bf16")).prepare(mlp())
    evaluator.load(tmp_path)
    for rt in trained(1)[0], evaluator:
        first, second = (rt.save(tmp_path, keep=1) for _ in range(2))
        assert (theirs.exists(), first.exists(), second.exists()) == (True, False, True)
    (resumed := trained()[0]).load(theirs)
    resumed.save(tmp_path, keep=1)
    assert not theirs.exists()


def test_a_resumed_job_rotates_the_folders_that_it_did_not_load_from(tmp_path):
    for _ in range(3):
        (rt := trained()[0]).load(tmp_path / "latest", missing_ok=True)
        saved = [rt.save(tmp_path / name, keep=1) for name in ("best", "latest")]
    assert sorted(tmp_path.glob("*/*")) == saved


def test_two_jobs_from_one_checkpoint_keep_each_others(tmp_path):
    start, saved = trained()[0].save(tmp_path / "start"), []
    for _ in range(2):
        (rt := trained()[0]).load(start)
        saved.append(rt.save(tmp_path / "sweep", keep=1))
    assert sorted(tmp_path.glob("*/*")) == [start, *saved]


@pytest.mark.parametrize("late", ["optimizer 0", "scheduler 0", "loader 0", "average 0", "'noise'"])
def test_what_comes_after_the_load_stops_the_run_until_it_is_loaded_too(late, tmp_path):
    def start(before_the_rest):
        rt = halfstep.Runtime("cpu-bf16")
        model = rt.prepare(mlp())
        optimizer, made = torch.optim.Adam(model.parameters()), {}
        makers = {
            "optimizer 0": lambda: rt.prepare(optimizer),
            "scheduler 0": lambda: rt.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1)),
            "loader 0": lambda: rt.prepare(DataLoader(batches(4, 4, 4), None)),
            "average 0": lambda: rt.average(model),
            "'noise'": lambda: rt.register("noise", torch.Generator()),
        }
        made |= {name: make() for name, make in makers.items() if name != late}
        before_the_rest(rt)
        made[late] = makers[late]()

        def step():
            for batch in made["loader 0"]:
                micro_step(rt, model, made["optimizer 0"], batch)

        return rt, step

    rt, step = start(lambda rt: None)
    step()
    rt.save(tmp_path)
    rt, step = start(lambda rt: rt.load(tmp_path))
    for call in step, lambda: rt.save(tmp_path, keep=1):
        with pytest.raises(CheckpointError, match=f"state of {late}, which came only after"):
            call()
    rt.load(tmp_path)
    step()


def test_another_kind_of_optimizer_may_start_afresh_after_a_load(tmp_path):
    earlier = trained()[0].save(tmp_path)
    rt = halfstep.Runtime("cpu-bf16")
    model = rt.prepare(mlp())
    rt.load(tmp_path)
    micro_step(rt, model, rt.prepare(torch.optim.SGD(model.parameters())), *batches(4))
    rt.save(tmp_path, keep=1)
    assert earlier.exists()


def test_damage_to_any_bit_of_a_manifest_is_damage(tmp_path):
    path = trained()[0].save(tmp_path) / "manifest.json"
    whole = path.read_bytes()
    assert json.loads(whole)["version"] == 2
    for at in range(len(whole)):
        for bit in 1, 4, 128:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with pytest.raises(CheckpointError, match="is damaged"):
                Manifest.read(path.parent)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_checkpoints_weights_load_alone(frozen, tmp_path):
    def job(seed):
        rt, model = halfstep.Runtime("cpu-bf16"), mlp(seed)
        model[0].requires_grad_(False)
        return rt, *rt.prepare(torch.nn.Linear(2, 2), model, torch.optim.Adam(model.parameters()))[
            1:
        ]

    rt, model, optimizer = job(0)
    micro_step(rt, model, optimizer, *batches(4))
    rt.save(tmp_path, frozen=frozen)
    again, fresh, untouched = job(int(frozen))
    assert again.load_weights(fresh, tmp_path) == []
    assert torch.equal(weights(fresh), weights(model))
    assert (untouched.updates, untouched.state) == (0, {})
    if not frozen:
        with pytest.raises(CheckpointError, match="another frozen base"):
            again.load_weights(mlp(1), tmp_path)


def test_the_command_exports_a_model_or_its_average(tmp_path, capsys):
    rt, model, optimizer = trained()
    average, out = rt.average(model, 0.5), tmp_path / "out.safetensors"
    rt.prepare(mlp(1))
    micro_step(rt, model, optimizer, *batches(4))
    command = ["export", str(rt.save(tmp_path / "run")), str(out)]
    assert main(command) == 1
    assert "Choose with --model, from 0 to 1" in capsys.readouterr().err
    for flags, source in ([], model), (["--average"], average):
        assert main([*command, "--model", "0", *flags]) == 0
        torch.testing.assert_close(load_file(out), dict(source.state_dict()), rtol=0, atol=0)


def test_a_home_folder_is_expanded_and_a_url_refused(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    rt, model, _ = trained()
    calls = (
        rt.save,
        rt.load,
        *(lambda p, c=c: c(model, f"{p}/w") for c in (rt.export, rt.load_weights)),
    )
    for call in calls:
        call("~/run")
        with pytest.raises(ValueError, match="is a URL"):
            call("s3://bucket/run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_numpys_numbers_count_and_the_word_false_does_not(tmp_path):
    one, yes = np.int64(1), np.True_
    options = {"scaler": {"growth_interval": one}, "shard": {"replicate": one}, "timeout": one}
    rt = halfstep.Runtime("cpu-bf16", accumulate=one, upcast_outputs=yes, fast_path=yes, **options)
    loader = rt.prepare(DataLoader([1]))
    rt.seed(one), loader.set_epoch(one), rt.broadcast(1, one - 1), rt.save(tmp_path, keep=one)
    assert (loader.epoch, torch.initial_seed()) == (1, 1)
    for call in (
        lambda: rt.load(tmp_path, missing_ok="false"),
        lambda: rt.save(tmp_path, background="false"),
        lambda: rt.seed(1, per_rank="false"),
        lambda: rt.gather(1, grad="false"),
        lambda: halfstep.Runtime("cpu-bf16", upcast_outputs="false"),
        lambda: halfstep.Runtime("cpu-bf16", recompute="False"),
        lambda: halfstep.Runtime("cpu-bf16", compile={"fullgraph": "false"}),
        lambda: halfstep.Runtime("cpu-bf16", ddp={"broadcast_buffers": "false"}),
    ):
        with pytest.raises(TypeError, match="must be True or False"):
            call()


def test_preparing_one_more_pair_looks_at_no_earlier_one(monkeypatch):
    rt, models = halfstep.Runtime("cpu-bf16"), [mlp() for _ in range(3)]
    rt.prepare(models[0], torch.optim.SGD(models[0].parameters()))
    monkeypatch.setattr(models[0], "named_modules", None)
    for model in models[1:]:
        rt.prepare(model)
        assert rt.prepare(torch.optim.SGD(model.parameters())).updates == 0
