"""Makes fp32 mean fp32. By default, a GPU's fp32 convolutions keep 10 bits of mantissa (TF32)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def full_fp32() -> Iterator[None]:
    """torch has an older and a newer set of switches, and its getters raise if the two disagree."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for switch in _newer_switches():
            stack.callback(_put_back, switch, switch.fp32_precision)
            switch.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        try:
            allowed = cudnn.allow_tf32
        except RuntimeError:  # It disagrees with "ieee".
            allowed = True
        stack.callback(setattr, cudnn, "allow_tf32", allowed)
        cudnn.allow_tf32 = False
        for switch in _newer_switches():  # The older switch has made some inherit again.
            switch.fp32_precision = "ieee"
        yield


def _newer_switches() -> list[Any]:
    """One for each operation of each library, from torch 2.9 on."""
    if not hasattr(torch.backends, "fp32_precision"):
        return []
    libraries = [getattr(torch.backends, name) for name in dir(torch.backends)]
    found = (getattr(each, name, None) for each in libraries for name in ("matmul", "conv", "rnn"))
    return [switch for switch in found if hasattr(switch, "fp32_precision")]


def _put_back(switch: Any, value: str) -> None:
    """A getter does not tell an inherited value from the switch's own, so try inheriting first."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value
