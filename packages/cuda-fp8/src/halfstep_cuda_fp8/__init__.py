"""halfstep's fp8 backend, on torchao or Transformer Engine."""

from halfstep_cuda_fp8._backend import CudaFp8Backend
from halfstep_cuda_fp8._policy import Report

__all__ = ["CudaFp8Backend", "Report"]
