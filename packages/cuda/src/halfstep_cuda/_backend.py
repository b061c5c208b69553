"""The cuda backend."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from halfstep.backends import Bf16Kernels, EagerBackend
from halfstep_cuda import _hardware, _triton
from halfstep_cuda._graphs import CudaRecorder


class CudaBackend(EagerBackend):
    """bf16, fp16 or fp32 on an NVIDIA GPU. The default is bf16 where that is native, else fp16.

    `device` overrides the local rank's GPU. `tf32` turns TensorFloat-32 on or off for fp32 matmuls
    and convolutions in the whole process; None leaves torch's settings alone.
    """

    name = "cuda"
    device_type = "cuda"
    process_group = "nccl"
    priority = 30

    def __init__(
        self,
        precision: object = None,
        *,
        device: int | str | torch.device | None = None,
        tf32: bool | None = None,
        **options: Any,
    ) -> None:
        if tf32 is not None and not isinstance(tf32, bool):
            raise TypeError(f"tf32 must be True, False or None, not {tf32!r}.")
        self._requested_device = device
        super().__init__(precision, **options)
        if precision is None and self.precision == "bf16":
            self.precision = "bf16" if _hardware.has_native_bf16(self.device) else "fp16"
        if tf32 is not None:
            # Not scoped to autocast(), since backward runs outside it.
            _set_tf32(tf32)
        _triton.serve_the_fused_loss()

    @classmethod
    def unavailable(cls) -> str | None:
        return _hardware.why_no_gpu()

    @classmethod
    def describe(cls) -> dict[str, str]:
        facts = {"torch": str(torch.__version__), "CUDA": torch.version.cuda or "not in this build"}
        for index in range(0 if _hardware.why_no_gpu() else torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            facts[f"GPU {index}"] = (
                f"{card.name}, compute capability {card.major}.{card.minor}, "
                f"{card.total_memory / 2**30:.0f} GiB"
            )
        return facts

    def select_device(self) -> torch.device:
        device = _hardware.choose_gpu(self._requested_device)
        # NCCL, and every bare "cuda" in the user's code, go to the current device.
        torch.cuda.set_device(device)
        return device

    def caveat(self) -> str | None:
        if self.precision != "bf16" or _hardware.has_native_bf16(self.device):
            return None
        card = torch.cuda.get_device_name(self.device)
        return f"{card} has no bf16 instructions, so bf16 is emulated. fp16 is native there."

    def bf16_kernels(self) -> Bf16Kernels:
        on_gpu = self.device.type == "cuda"
        kernels = _triton.update_kernels(self.device, self.transfer) if on_gpu else None
        # Replicas must round alike, so all use Triton or none does.
        everywhere = self.collectives.all_reduce(torch.tensor(float(kernels is not None)), "min")
        return kernels if kernels and everywhere else Bf16Kernels()

    def graph_recorder(self) -> CudaRecorder:
        return CudaRecorder(self.device, _recording_stream(self.device))

    def overwrites_gradients(self) -> bool:
        return _replays_graphs(self.device)

    def transfer(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda" or not tensor.is_cpu or not _is_dense(tensor):
            return super().transfer(tensor)
        if not tensor.is_pinned():
            # Unlike pin_memory(), this also takes an expanded tensor.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def flush(self, wait: bool = False) -> None:
        if wait and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _set_tf32(on: bool) -> None:
    """torch has an older and a newer set of switches, and its getters raise if the two disagree."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = on
    for name in "conv", "rnn":  # which would otherwise inherit torch.backends.fp32_precision
        if (operation := getattr(torch.backends.cudnn, name, None)) is not None:
            operation.fp32_precision = "tf32" if on else "ieee"


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _replays_graphs(device: torch.device) -> bool:
    """Whether Inductor has CUDA graphs there, whoever compiled them."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    try:
        return bool(trees and trees.get_manager(device.index, create_if_none_exists=False))
    except (AttributeError, TypeError, AssertionError):  # another torch, or another thread
        return True


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
