"""halfstep's backend for NVIDIA GPUs in bf16, fp16 and fp32."""

from halfstep_cuda._backend import CudaBackend

__all__ = ["CudaBackend"]
