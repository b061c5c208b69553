"""The XLA stack, which is halfstep-xla with Neuron's settings."""

import os
import re
import sys
from typing import Any

import torch

from halfstep import BackendUnavailableError
from halfstep_neuron import _stacks
from halfstep_xla import XlaBackend

_WORKERS = {
    "trn1.2xlarge": (1, 2),
    "trn1.32xlarge": (1, 2, 8, 32),
    "trn1n.32xlarge": (1, 2, 8, 32),
    "trn2.48xlarge": (1, 4, 16, 64),
}
_CORE_SIZES = ("NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE")
_ROUNDING = "NEURON_RT_STOCHASTIC_ROUNDING_EN"


class XlaNeuronBackend(XlaBackend):
    """`stochastic_rounding` applies to every downcast. None leaves it to the environment."""

    name = "neuron"
    precisions = ("bf16", "fp32")
    priority = 25
    stack = "xla"

    def __init__(
        self, precision: object = None, *, stochastic_rounding: bool | None = None, **options: Any
    ) -> None:
        if not isinstance(stochastic_rounding, (bool, type(None))):
            raise TypeError(f"stochastic_rounding must be a bool, not {stochastic_rounding!r}.")
        self._stochastic_rounding = stochastic_rounding
        super().__init__(precision, **options)

    @classmethod
    def unavailable(cls) -> str | None:
        if not _stacks.chips() and os.environ.get("PJRT_DEVICE") != "CPU":
            return "There is no /dev/neuron0. Set PJRT_DEVICE=CPU to rehearse without Trainium."
        return super().unavailable()

    @classmethod
    def describe(cls) -> dict[str, str]:
        return _stacks.describe() | super().describe()

    def select_device(self) -> torch.device:
        """torch_xla reads Neuron's settings as it is imported, which is next."""
        _check_workers()
        if self._stochastic_rounding is not None:
            _set_rounding(self._stochastic_rounding)
        flags = os.environ.get("NEURON_CC_FLAGS", "")
        # Compilers before SDK 2.27 would otherwise run fp32 matmuls in bf16.
        if not re.search(r"(^|\s)--auto[-_]cast(=|\s)", flags):
            os.environ["NEURON_CC_FLAGS"] = f"{flags} --auto-cast=none".strip()
        return super().select_device()

    def dry_run(self) -> bool:
        """During a `neuron_parallel_compile` trial every output is zero."""
        return os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0")


def _check_workers() -> None:
    instance = _stacks.instance_type()
    workers = int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
    # AWS lists the counts only for Trn2's default, which joins its cores in pairs.
    unpaired = instance.startswith("trn2") and "1" in map(os.environ.get, _CORE_SIZES)
    if instance not in _WORKERS or unpaired or not workers:
        return
    several_nodes = int(os.environ.get("WORLD_SIZE") or 1) > workers
    allowed = _WORKERS[instance][-1:] if several_nodes else _WORKERS[instance]
    if workers not in allowed:
        raise BackendUnavailableError(
            f"A {instance} {'in a job of several nodes ' if several_nodes else ''}cannot run "
            f"{workers} workers. Set --nproc to {' or '.join(map(str, allowed))}."
        )


def _set_rounding(stochastic: bool) -> None:
    wanted = str(int(stochastic))
    if os.environ.get(_ROUNDING, "0") != wanted and "torch_xla" in sys.modules:
        raise BackendUnavailableError(
            "It is too late to change stochastic rounding: torch_xla is already imported. Make the "
            f"Runtime first, or set {_ROUNDING}={wanted}."
        )
    os.environ[_ROUNDING] = wanted
