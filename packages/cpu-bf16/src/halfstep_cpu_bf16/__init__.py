"""halfstep's CPU backend."""

from halfstep_cpu_bf16._backend import CpuBackend

__all__ = ["CpuBackend"]
