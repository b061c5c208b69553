"""The generator on the chip, which dropout draws from and `torch.neuron.get_rng_state` omits."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def get_state() -> Tensor | None:
    """On the device, or None where dropout draws from the CPU's generator."""
    kernels = _kernels()
    return kernels and kernels.get_rng_state().view(torch.int32)


def set_state(state: Tensor) -> None:
    if kernels := _kernels():
        kernels.set_rng_state(state.unsqueeze(0))


def replaying(function: Callable[..., T]) -> Callable[..., T]:
    """Later calls draw what the first one drew, and leave the generator as they found it."""
    states: list[Tensor] = []

    def run(*args: Any, **kwargs: Any) -> T:
        if (now := get_state()) is None:
            return function(*args, **kwargs)
        if not states:
            states.append(now)
            return function(*args, **kwargs)
        set_state(states[0])
        try:
            return function(*args, **kwargs)
        finally:
            set_state(now)

    return run


def _kernels() -> Any:
    try:
        kernels = import_module("torch_neuronx.python_ops.nki_kernels.rng_state")
    except ImportError:
        return None
    return kernels if getattr(kernels, "_has_nki_rng", False) else None
