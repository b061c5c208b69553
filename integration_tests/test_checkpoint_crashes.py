"""Real kills, full disks, locked folders and exits, during saves."""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import checkpoint_jobs as jobs
import pytest

import halfstep


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkill_during_a_save_never_costs_the_last_checkpoint(tmp_path, kills):
    context, delays = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    rt, model = jobs.counting_job()
    interrupted = 0
    for kill in range(kills):
        background = kill % 2 == 1
        reports, sender = context.Pipe(duplex=False)
        child = context.Process(target=jobs.save_for_ever, args=(tmp_path, sender, background))
        child.start()
        sender.close()
        try:
            reports.recv()
            start, saved = time.monotonic(), reports.recv()
            time.sleep(delays.uniform(0, 2) * (time.monotonic() - start))
        finally:
            child.kill()
            child.join()
        interrupted += len(list(tmp_path.iterdir())) > 1
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # no falling back: what has a name is whole
            count = rt.load(tmp_path)
        assert count >= saved - background
        assert (model.weight == count).all()
    print(f"{kills} of {kills} kills left a whole checkpoint; {interrupted} left debris beside it")
    assert [rt.save(tmp_path, keep=1)] == list(tmp_path.iterdir())


@pytest.mark.slow
def test_exit_waits_for_a_background_save_and_reports_its_failure(tmp_path):
    def leave(limit):
        code = (
            "import atexit, sys, checkpoint_jobs\n"
            "atexit.register(print, 'handlers ran')\n"
            "log = open(sys.argv[1] + '/log', 'w'); log.write('flushed')\n"
            "checkpoint_jobs.exit_during_a_background_save(*sys.argv[1:])"
        )
        return subprocess.run(
            [sys.executable, "-c", code, tmp_path, str(limit)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=120,
        )

    assert leave(10**9).returncode == 0
    failed = leave(10**6)
    assert failed.returncode == 1
    assert "CheckpointError" in failed.stderr and "File too large" in failed.stderr
    assert (failed.stdout, (tmp_path / "log").read_text()) == ("handlers ran\n", "flushed")
    assert jobs.counting_job()[0].load(tmp_path) == 10**9


def test_a_launched_rank_fails_with_its_background_save(tmp_path, capfd):
    with pytest.raises(halfstep.HalfstepError, match="ank 0"):
        halfstep.launch(jobs.exit_during_a_background_save, 1, (tmp_path, 10**6))
    assert "File too large" in capfd.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_unwritable_folder_costs_nothing():
    rt, _ = jobs.counting_job()
    with tempfile.TemporaryDirectory() as run:
        old, user = rt.save(run, extra="old"), os.geteuid()
        os.chmod(run, 0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(halfstep.CheckpointError, match="Permission denied"):
                rt.save(run, keep=1)
        finally:
            os.seteuid(user)
            os.chmod(run, 0o755)
        assert list(Path(run).iterdir()) == [old]
        assert rt.load(run) == "old"
