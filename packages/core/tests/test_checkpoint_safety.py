"""What saving and loading do when something goes wrong, and the `checkpoint` command."""

import errno
import json
import os
import shutil
import threading

import pytest
import torch
from checkpoint_helpers import Tally, Training, assert_same, flip_a_bit, reseal
from torch import nn

import halfstep
from halfstep import CheckpointError
from halfstep._cli.main import main


def names(run):
    return sorted(path.name for path in run.iterdir())


@pytest.fixture
def job():
    return Training().train(4)


def test_the_newest_is_the_last_saved_whatever_its_step(tmp_path, job):
    first = job.rt.save(tmp_path, extra="first")
    job.train(10).rt.save(tmp_path, extra="later")
    assert job.rt.load(first) == "first"
    for extra in "again", 0:
        job.rt.save(tmp_path, keep=2, extra=extra)
    assert names(tmp_path) == ["checkpoint-000003-step-1", "checkpoint-000004-step-1"]
    assert job.rt.load(str(tmp_path)) == 0
    assert job.rt.load(job.rt.save(tmp_path).rename(tmp_path / "best")) == {}


def test_nothing_to_load(tmp_path, job):
    (tmp_path / "manifest.json").write_text("someone else's")
    for path in tmp_path, tmp_path / "absent":
        assert job.rt.load(path, missing_ok=True) is None
        with pytest.raises(CheckpointError, match="no checkpoint in"):
            job.rt.load(path)
    assert names(tmp_path) == ["manifest.json"]


def test_wrong_arguments_write_nothing(tmp_path, job):
    for keep, error in (0, ValueError), (-1, ValueError), (True, TypeError), (1.5, TypeError):
        with pytest.raises(error, match="keep"):
            job.rt.save(tmp_path, keep=keep)
    job.tally.state["hook"] = print
    with pytest.raises(CheckpointError, match=r"registered\['tally'\]\['hook'\]"):
        job.rt.save(tmp_path)
    assert names(tmp_path) == []
    del job.tally.state["hook"]
    with pytest.raises(CheckpointError, match="Save to the folder above"):
        job.rt.save(job.rt.save(tmp_path))
    (tmp_path / "file").write_text("")
    for call in job.rt.save, job.rt.load:
        with pytest.raises(CheckpointError, match="file"):
            call(tmp_path / "file")


class Crash(BaseException):
    pass


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), Crash()])
def test_a_fault_at_any_system_call_leaves_a_whole_checkpoint(tmp_path, monkeypatch, fault):
    rt = halfstep.Runtime("cpu-bf16")
    rt.prepare(nn.Linear(2, 2))
    outcomes = []
    while not outcomes or outcomes[-1] != "no fault":
        rt.save(tmp_path, keep=1, extra="old")
        assert len(names(tmp_path)) == 1  # and that cleaned up after the last round
        calls = iter(range(len(outcomes)))
        struck = []

        def failing(real, calls=calls, struck=struck):
            def call(*args, **kwargs):
                if next(calls, None) is None:  # and from then on, so nothing can clean up
                    struck.append(real)
                    raise fault
                return real(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in "mkdir", "fsync", "rename", "unlink", "rmdir":
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                rt.save(tmp_path, keep=1, extra="new")
                allowed = ["new"]
            except (CheckpointError, Crash):
                allowed = ["old", "new"]
        found = rt.load(tmp_path)
        assert found in allowed
        outcomes.append(found if struck else "no fault")
    assert {"old", "new"} < set(outcomes)


def test_files_reach_the_disk_before_the_name_does_and_before_pruning(tmp_path, job, monkeypatch):
    old = job.rt.save(tmp_path)
    synced = {}

    def fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = list(tmp_path.glob("checkpoint-*"))

    monkeypatch.setattr(os, "fsync", fsync)
    new = job.rt.save(tmp_path, keep=1)
    assert all(synced[path.stat().st_ino] == [old] for path in (new, *new.iterdir()))
    assert sorted(synced[tmp_path.stat().st_ino]) == [old, new]


def test_pruning_deletes_only_what_we_wrote(tmp_path, job):
    run = tmp_path / "run"
    annotated, moved, plain = (job.rt.save(run) for _ in range(3))
    (annotated / "notes.txt").write_text("mine")
    moved.symlink_to(moved.rename(tmp_path / "elsewhere"))
    shutil.copytree(plain, run / f"{plain.name}-best")
    (run / "checkpoint-000000-step-5").mkdir()
    (run / "checkpoint-000000-step-5" / "manifest.json").write_text("{}")
    (run / ".halfstep-draft-of-mine").mkdir()
    before = set(run.iterdir())
    newest = job.rt.save(run, keep=1)
    assert set(run.iterdir()) == before - {plain} | {newest}
    assert job.rt.load(moved) == job.rt.load(annotated) == {}


@pytest.mark.parametrize("name", ["manifest.json", "rank-0.json", "rank-0.safetensors"])
def test_damage_falls_back_and_then_names_the_file(tmp_path, job, name):
    old, new = (job.rt.save(tmp_path, extra=extra) for extra in ("old", "new"))
    flip_a_bit(new / name)
    with pytest.warns(UserWarning, match=f"{new.name}/{name} is damaged.*back to.*{old.name}"):
        assert job.rt.load(tmp_path) == "old"
    with pytest.raises(CheckpointError, match=name):
        job.rt.load(new)
    newest = job.rt.save(tmp_path, keep=2)
    assert old.exists(), "a damaged checkpoint counted as one that is kept"
    for folder in old, newest:
        (folder / name).unlink()
    before = job.train(6).state()
    with pytest.raises(CheckpointError, match=f"{old.name}/{name}"):
        job.rt.load(tmp_path, missing_ok=True)
    assert_same(job.state(), before)


def test_a_newer_version_is_refused_and_not_passed_over(tmp_path, job):
    job.rt.save(tmp_path)
    newer = job.rt.save(tmp_path)
    (newer / "manifest.json").write_text('{"format": "halfstep-checkpoint", "version": 3}')
    with pytest.raises(CheckpointError, match=r"version 3.*Upgrade halfstep"):
        job.rt.load(tmp_path)
    job.rt.save(tmp_path, keep=1)
    assert newer.exists()


def rename_a_layer(job):
    model = job.rt.unwrap(job.model)
    model.spare = model._modules.pop("unused")


def tie_two_biases(job):
    job.model.blocks[2].bias = job.model.blocks[0].bias


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"width": 6}, None, r"embed.weight is \[7, 5\] there and \[7, 6\] here"),
        ({}, rename_a_layer, r"Missing from the checkpoint: spare.weight.*Only in.*unused.bias"),
        ({}, tie_two_biases, r"Tied here.*blocks.2.bias and blocks.0.bias"),
        ({"optimizer": torch.optim.SGD}, None, "AdamW there and SGD here"),
        ({"optimizer": lambda p: torch.optim.AdamW(p[1:])}, None, "groups of sizes"),
        ({"optimizer": lambda p: torch.optim.AdamW(p[::-1])}, None, "another order"),
        ({"scheduler": torch.optim.lr_scheduler.LinearLR}, None, "LinearLR here"),
        ({"batches": 9}, None, "samples was 20 and is 36"),
        ({}, lambda job: job.rt.register("late", Tally()), "nothing registered as 'late'"),
        ({}, lambda job: job.rt.prepare(nn.Linear(1, 1)), "no state for model 1"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(tmp_path, job, options, change, message):
    job.rt.save(tmp_path)
    other = Training(1, **options).train(4)
    if change:
        change(other)
    before = other.state()
    with pytest.raises(CheckpointError, match=message):
        other.rt.load(tmp_path)
    assert_same(other.state(), before)


@pytest.mark.parametrize(
    "culprit", ["tally", "model", "optimizer", "scheduler", "loader", "backend"]
)
def test_a_load_that_fails_half_way_is_taken_back(tmp_path, job, monkeypatch, culprit):
    job.rt.save(tmp_path)
    expected = Training(1).train(11).state()
    other = Training(1)
    target = {
        "tally": other.tally,
        "model": other.rt.unwrap(other.model),
        "optimizer": other.optimizer.optimizer,
        "scheduler": other.scheduler.scheduler,
        "loader": other.loader,
        "backend": other.rt.backend,
    }[culprit]
    real = type(target).load_state_dict

    def fail_once(self, state, **options):
        monkeypatch.undo()
        real(self, state, **options)
        raise KeyError("too late")

    def try_to_load():
        if other.tally.state["seen"] == 7:
            monkeypatch.setattr(type(target), "load_state_dict", fail_once)
            with pytest.raises(CheckpointError, match="too late"):
                other.rt.load(tmp_path)

    assert_same(other.train(11, try_to_load).state(), expected)


def test_a_state_of_the_wrong_build_under_right_hashes_changes_nothing(tmp_path, job):
    folder = job.rt.save(tmp_path)
    text = (folder / "rank-0.json").read_text()
    before = job.train(7).state()
    for section, keys in json.loads(text).items():
        for key in keys.keys() - {"tensor_parallel", "left_out"}:  # which have defaults
            document = json.loads(text)
            del document[section][key]
            (folder / "rank-0.json").write_text(json.dumps(document))
            reseal(folder)
            with pytest.raises(CheckpointError, match=key):
                job.rt.load(tmp_path)
    assert_same(job.state(), before)


def test_what_is_not_prepared_is_reported(tmp_path, job, caplog):
    job.rt.save(tmp_path)
    rt = halfstep.Runtime("cpu-bf16")
    with pytest.raises(CheckpointError, match=r"Call rt\.prepare first"):
        rt.load(tmp_path)
    model = rt.prepare(type(job.rt.unwrap(job.model))())
    rt.load(tmp_path)
    assert_same(model.state_dict(), job.model.state_dict())
    for name in "optimizer 0", "scheduler 0", "loader 0", "'tally'":
        assert f"{name} is not restored" in caplog.text


def test_a_save_at_an_odd_place_in_the_loop_is_reported_at_the_load(tmp_path, caplog):
    job = Training(accumulate=1)
    batch = next(batches := iter(job.loader))
    saved = {}
    job.backward(*batch)
    saved["optimizer.step() is still to be called"] = job.rt.save(tmp_path)
    job.optimizer.step()
    saved["scheduler 0 has not yet stepped"] = job.rt.save(tmp_path)
    job.scheduler.step()
    saved[""] = job.rt.save(tmp_path)
    batches.close()
    for note, folder in saved.items():
        caplog.clear()
        job.rt.load(folder)
        assert note in caplog.text and len(caplog.records) == bool(note)


def test_a_dry_run_writes_nothing(tmp_path, job, monkeypatch, caplog):
    monkeypatch.setattr(job.rt.backend, "dry_run", lambda: True)
    job.rt.save(tmp_path / "run")
    job.rt.export(job.model, tmp_path / "model.safetensors")
    assert names(tmp_path) == []
    assert caplog.text.count("dry run") == 2


def test_a_background_save_holds_the_state_of_its_call(tmp_path, job, monkeypatch):
    trained, real = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: trained.wait(60) and real(descriptor))
    before, extra = job.state(), {"history": [torch.ones(2)]}
    folder = job.rt.save(tmp_path, extra=extra, background=True)
    extra["history"][0] += 1
    extra["history"].append(2)
    job.train(9)
    assert not folder.exists()
    trained.set()
    assert_same(job.rt.load(tmp_path), {"history": [torch.ones(2)]})
    assert_same(job.state(), before)


@pytest.mark.parametrize("call", ["save", "load", "close"])
def test_a_background_error_surfaces_once(tmp_path, job, monkeypatch, call):
    old = job.rt.save(tmp_path)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        job.rt.save(tmp_path, keep=1, background=True)
        with pytest.raises(CheckpointError, match=r"background save.*No space left"):
            getattr(job.rt, call)(*[tmp_path] * (call != "close"))
    assert list(tmp_path.iterdir()) == [old]
    assert job.rt.load(tmp_path) == {}


def test_the_command_lists_describes_and_verifies(tmp_path, job, capsys):
    assert main(["checkpoint", str(tmp_path)]) == 1
    assert "no checkpoint" in capsys.readouterr().err
    job.rt.register("\x1b[2J", Tally())
    old, new = job.rt.save(tmp_path), job.train(8).rt.save(tmp_path)
    assert main(["checkpoint", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert [line.split()[:2] for line in output.splitlines()[1:3]] == [
        [old.name, "1"],
        [new.name, "2"],
    ]
    assert f"{new.name} holds" in output and "AdamW" in output and "\x1b" not in output

    flip_a_bit(new / "rank-0.safetensors")
    assert main(["checkpoint", "--quick", str(tmp_path)]) == main(["checkpoint", str(old)]) == 0
    capsys.readouterr()
    assert main(["checkpoint", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert [line.split()[-1] for line in output.splitlines()[1:3]] == ["ok", "damaged"]
    assert f"{old.name} holds" in output and "rank-0.safetensors is damaged" in output
