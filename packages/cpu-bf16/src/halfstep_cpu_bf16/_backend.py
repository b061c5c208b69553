"""The cpu-bf16 backend."""

from typing import Any

import torch

from halfstep.backends import EagerBackend
from halfstep_cpu_bf16 import _hardware


class CpuBackend(EagerBackend):
    """bf16, fp16 or fp32 on the CPU."""

    name = "cpu-bf16"
    device_type = "cpu"

    def __init__(self, precision: object = None, **options: Any) -> None:
        super().__init__(precision, **options)

    @classmethod
    def describe(cls) -> dict[str, str]:
        native = {precision: _hardware.is_native(precision) for precision in ("bf16", "fp16")}
        return {
            "cpu": _hardware.model(),
            "instructions": _hardware.instruction_level(),
            **{f"native {name}": "yes" if yes else "no" for name, yes in native.items()},
            "usable cores": str(_hardware.usable_cores()),
            "torch": torch.__version__,
        }

    def caveat(self) -> str | None:
        if self.precision == "fp32" or _hardware.is_native(self.precision):
            return None
        return f"torch has no {self.precision} instructions on this CPU, so it is emulated."
