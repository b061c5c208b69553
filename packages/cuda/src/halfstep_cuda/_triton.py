"""Decides whether a Triton kernel may run, and has plain torch do its work if not.

Triton comes with torch's CUDA builds for Linux. It is imported only when a kernel is first needed.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.backends import Bf16Kernels, cross_entropy_rows
from halfstep_cuda import _hardware


def update_kernels(device: torch.device, upload: Callable[[Tensor], Tensor]) -> Bf16Kernels | None:
    def load() -> Bf16Kernels:
        from halfstep_cuda._updates import TritonKernels

        kernels = TritonKernels(device, upload)
        kernels.check(device)
        return kernels

    return _checked(load, device, "Updates of bf16 weights run")


@functools.cache
def serve_the_fused_loss() -> None:
    def rows(logits: Tensor, *rest: Any) -> Tensor:
        return _loss_kernel(logits.device)(logits, *rest)

    torch.library.impl("halfstep::cross_entropy_rows", "cuda", rows)


@functools.cache
def _loss_kernel(device: torch.device) -> Callable[..., Tensor]:
    def load() -> Callable[..., Tensor]:
        from halfstep_cuda import _loss

        _loss.probe(lambda tensor: tensor.to(device))
        return _loss.cross_entropy_rows

    return _checked(load, device, "The fused loss runs") or cross_entropy_rows


def _checked(load: Callable[[], Any], device: torch.device, work: str) -> Any:
    reason = "Triton needs compute capability 8.0"
    if _hardware.has_native_bf16(device):
        try:
            return load()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # its compiler, the C compiler and the driver each have theirs
            reason = f"the Triton kernel failed its check: {type(error).__name__}: {error}"
    warnings.warn(f"{work} in plain torch, which is slower, since {reason}", stacklevel=2)
    return None
