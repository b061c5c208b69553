"""The native stack: `neuron` is an eager device."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from halfstep import BackendUnavailableError, Collectives
from halfstep.backends import EagerBackend
from halfstep_neuron import _dropout_generator, _stacks

T = TypeVar("T")


def _neuron() -> Any:
    return torch.neuron  # type: ignore[attr-defined]


class NativeNeuronBackend(EagerBackend):
    name = "neuron"
    device_type = "neuron"
    process_group = "neuron"
    priority = 25
    stack = "native"
    fused_optimizers = (
        False  # an op without a kernel falls back to the host, so a trial says nothing
    )

    @classmethod
    def unavailable(cls) -> str | None:
        stack = _stacks.installed_stack()
        if stack is None:
            return _stacks.why_no_stack()
        if stack == "xla":
            return "The XLA stack needs halfstep-xla. Install halfstep-neuron[xla]."
        if not _neuron().is_available():
            return "torch.neuron finds no device. It needs Trn2 or Trn3, and AWS's driver."
        return None

    @classmethod
    def describe(cls) -> dict[str, str]:
        return _stacks.describe()

    def select_device(self) -> torch.device:
        # Without an index: naming one would start the runtime, which must wait for the group.
        return torch.device(self.device_type)

    def connect(self, timeout: float | None) -> Collectives:
        collectives = super().connect(timeout)
        if not _neuron().device_count():
            raise BackendUnavailableError(f"No NeuronCore is left for rank {collectives.rank}.")
        # The process group binds each process to its own core.
        self.device = torch.device(self.device_type, _neuron().current_device())
        return collectives

    def caveat(self) -> str | None:
        if self.precision == "fp16":
            return "AWS does not document fp16 loss scaling on Neuron. Prefer bf16."
        return None

    def dry_run(self) -> bool:
        return os.environ.get("TORCH_NEURONX_COMPILE_ONLY", "").startswith(("1", "t", "T"))

    def compile(self, module: nn.Module, **options: Any) -> Callable[..., Any]:
        return super().compile(module, **{"backend": "neuron", "dynamic": False, **options})

    def checkpoint(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if kwargs.get("preserve_rng_state", True) and not torch.compiler.is_compiling():
            function = _dropout_generator.replaying(function)
        return super().checkpoint(function, *args, **kwargs)

    def flush(self, wait: bool = False) -> None:
        if wait:
            _neuron().synchronize()

    def seed(self, seed: int) -> None:
        _neuron().manual_seed_all(seed)

    def state_dict(self) -> dict[str, Any]:
        state = {"neuron_rng": _neuron().get_rng_state()}
        if (on_chip := _dropout_generator.get_state()) is not None:
            state["neuron_dropout_rng"] = on_chip.cpu()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "neuron_rng" in state:
            # Setting the device's state also reseeds the CPU's generator.
            on_cpu = torch.get_rng_state()
            _neuron().set_rng_state(state["neuron_rng"])
            torch.set_rng_state(on_cpu)
        if "neuron_dropout_rng" in state:
            _dropout_generator.set_state(state["neuron_dropout_rng"].to(self.device))
