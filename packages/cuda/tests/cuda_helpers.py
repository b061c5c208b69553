"""Stands in for what torch.cuda says about the machine, and marks tests that need a real one."""

import contextlib
import functools
import types

import pytest
import torch

from halfstep._audit.full_fp32 import full_fp32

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


TF32_SETTINGS = [
    ("cudnn.allow_tf32", True),
    ("cudnn.allow_tf32", False),
    ("cuda.matmul.allow_tf32", True),
    ("matmul_precision", "high"),
    ("matmul_precision", "medium"),
    ("fp32_precision", "tf32"),
    ("fp32_precision", "ieee"),
    ("cuda.matmul.fp32_precision", "tf32"),
    ("cudnn.conv.fp32_precision", "ieee"),
]


@contextlib.contextmanager
def tf32_setting(setting):
    """One of the ways in which a user sets TF32. Afterwards, all switches are as they were."""
    path, value = setting
    *owners, name = path.split(".")
    if name == "fp32_precision" and not hasattr(torch.backends, name):
        pytest.skip("this torch has only the older switches")
    with full_fp32():
        if name == "matmul_precision":
            torch.set_float32_matmul_precision(value)
        else:
            if not owners:  # Only an operation with no setting of its own inherits.
                torch.backends.cuda.matmul.fp32_precision = "none"
                torch.backends.cudnn.allow_tf32 = False
            setattr(functools.reduce(getattr, owners, torch.backends), name, value)
        try:
            yield
        finally:
            if path == "fp32_precision":
                torch.backends.fp32_precision = "none"


def tf32_switches():
    """Whether each getter says that TF32 is on, or that it raises."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    getters = {
        "precision": lambda: torch.get_float32_matmul_precision() != "highest",
        "older matmul": lambda: matmul.allow_tf32,
        "older cudnn": lambda: cudnn.allow_tf32,
    }
    answers = {}
    for name, getter in getters.items():
        try:
            answers[name] = getter()
        except RuntimeError:
            answers[name] = "raises"
    if hasattr(torch.backends, "fp32_precision"):
        newer = {"matmul": matmul, "conv": cudnn.conv, "rnn": cudnn.rnn}
        answers |= {name: each.fp32_precision == "tf32" for name, each in newer.items()}
    return answers
