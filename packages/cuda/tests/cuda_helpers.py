"""Stands in for what torch.cuda says about the machine, and marks tests that need a real one."""

import types

import pytest
import torch

CARDS = {
    "T4": (7, 5),
    "A100": (8, 0),
    "L4": (8, 9),
    "H100": (9, 0),
    "B200": (10, 0),
    "RTX 5090": (12, 0),
}

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no NVIDIA GPU"),
]


def pretend_gpus(monkeypatch, *names):
    """Make torch.cuda describe these cards. No tensor can go to them."""
    machine = types.SimpleNamespace(current=0)

    def properties(device=None):
        index = getattr(device, "index", device)
        name = names[machine.current if index is None else index]
        major, minor = CARDS[name]
        return types.SimpleNamespace(name=name, major=major, minor=minor, total_memory=80 * 2**30)

    answers = {
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: len(names),
        "current_device": lambda: machine.current,
        "set_device": lambda device: setattr(machine, "current", device.index or 0),
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: CARDS[properties(device).name],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    # In a CUDA build of torch, optimizers would otherwise ask the real driver about streams.
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available=False: None
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return machine
