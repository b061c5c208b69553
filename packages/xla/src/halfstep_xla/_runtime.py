"""Starts the XLA runtime, cuts its graphs and holds its generator."""

import os

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from halfstep import BackendUnavailableError


def hardware() -> str:
    return str(xr.device_type())


def start(spmd: bool, full_matmuls: bool) -> tuple[torch.device, bool]:
    """Return this process's device, and whether SPMD is on. It is on for a whole process."""
    spmd = spmd or xr.is_spmd()
    launched = int(os.environ.get("WORLD_SIZE") or 1) > 1
    if spmd and launched:
        raise BackendUnavailableError(
            "With SPMD, and so with shard=True, one process drives every device of one host. "
            "Start the script with plain python."
        )
    if spmd and not xr.is_spmd():
        xr.use_spmd()
    if launched and hardware() != "CPU" and not torch_xla._XLAC._xla_runtime_is_initialized():
        # What torch-xla's own rendezvous does under torchrun.
        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        if local_size > 1:
            pjrt.initialize_multiprocess(int(os.environ["LOCAL_RANK"]), local_size)
        else:
            pjrt.initialize_singleprocess()
    if full_matmuls and hardware() == "TPU":  # which otherwise multiplies fp32 in bf16
        torch_xla.backends.set_mat_mul_precision("highest")
    _let_autograd_reach(device := torch_xla.device())
    return device, spmd


def _let_autograd_reach(device: torch.device) -> None:
    """Autograd counts devices once, so after a backward on the CPU it has no thread for XLA."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device=device, requires_grad=True).neg().backward()
    except RuntimeError:
        torch.autograd.set_multithreading_enabled(False)


def flush(wait: bool) -> None:
    # A sync reseeds the generator. Undoing that makes random numbers independent of where graphs
    # are cut, so a save or an evaluation does not change the run.
    state = xm.get_rng_state()
    torch_xla.sync(wait=wait)
    xm.set_rng_state(state)
    if wait:
        xm.wait_device_ops()


def get_rng_state() -> int:
    return xm.get_rng_state()


def set_rng_state(state: int) -> None:
    xm.set_rng_state(state % 2**64)
