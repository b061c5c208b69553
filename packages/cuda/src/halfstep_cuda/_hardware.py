"""Which GPU this process should use, or why there is none."""

import ctypes
import os
import sys
import warnings

import torch

from halfstep import BackendUnavailableError


def why_no_gpu() -> str | None:
    """Tell a missing build, driver and GPU apart, as each has its own fix."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    if not _has_driver():
        return "No NVIDIA driver was found. Install one, or start the container with --gpus all."
    if complaints:
        return f"The NVIDIA driver did not start: {' '.join(str(complaints[0].message).split())}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"No GPU is visible with CUDA_VISIBLE_DEVICES={visible!r}. Unset or correct it."
    return "The NVIDIA driver is installed, but it finds no GPU. Check nvidia-smi."


def choose_gpu(requested: int | str | torch.device | None) -> torch.device:
    """The GPU that was asked for, else the local rank's, else torch's current one."""
    index = _parse_index(requested)
    if reason := why_no_gpu():
        raise BackendUnavailableError(reason)
    source = f"device={requested!r}"
    if index is None:
        index = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
        source = f"Local rank {index}"
        if os.environ.get("SLURM_LOCALID") == str(index) and torch.cuda.device_count() == 1:
            index = 0  # Slurm shows each task its own.
    if not 0 <= index < (count := torch.cuda.device_count()):
        raise BackendUnavailableError(
            f"{source} needs GPU {index}, but this process sees {count}. Start at most one process "
            "per GPU, or pass device=0 if each process is shown its own."
        )
    return torch.device("cuda", index)


def has_native_bf16(device: torch.device) -> bool:
    # torch.cuda.is_bf16_supported() also says yes where bf16 is only emulated.
    return torch.cuda.get_device_capability(device) >= (8, 0)


def launching_on(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _parse_index(requested: int | str | torch.device | None) -> int | None:
    text = str(requested).removeprefix("cuda:")
    if requested is None or text == "cuda":
        return None
    if not text.isdecimal():
        raise ValueError(f"device must name a GPU, such as 0 or 'cuda:0', not {requested!r}.")
    return int(text)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
