"""What a user's type checker sees."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import halfstep


@pytest.mark.installs
def test_mypy_accepts_a_script_and_finds_its_mistakes(request, tmp_path):
    """From a folder without this project's settings, as a user runs it."""
    script, cache = Path(__file__).with_name("typed_script.py"), request.config.cache.mkdir("mypy")
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", cache, script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_exported_types_are_those_that_prepare_returns():
    original = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    optimizer, scheduler, loader = halfstep.Runtime("cpu-bf16").prepare(
        original, torch.optim.lr_scheduler.StepLR(original, 1), DataLoader([1])
    )
    assert type(optimizer) is halfstep.PreparedOptimizer
    assert type(scheduler) is halfstep.PreparedScheduler
    assert type(loader) is halfstep.PreparedLoader
    assert type(optimizer.last_step) is halfstep.StepResult
    assert not isinstance(optimizer, torch.optim.AdamW)
