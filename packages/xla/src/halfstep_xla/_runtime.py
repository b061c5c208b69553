"""Starts the XLA runtime, cuts its graphs and holds its generator."""

import os

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import neuron, pjrt, tpu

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
        _become_a_replica()
    if spmd and xr.process_count() > 1:
        raise BackendUnavailableError(
            f"SPMD, and so shard=True, covers one host, and this job has {xr.process_count()}. "
            "Leave both out, and start one process per device with torchrun."
        )
    if full_matmuls and hardware() == "TPU":  # which otherwise multiplies fp32 in bf16
        torch_xla.backends.set_mat_mul_precision("highest")
    _let_autograd_reach(device := torch_xla.device())
    return device, spmd


def _become_a_replica() -> None:
    """What torch-xla's own rendezvous does under torchrun."""
    if missing := [name for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE") if not os.environ.get(name)]:
        raise BackendUnavailableError(
            f"XLA needs {' and '.join(missing)} to give each process its device. Start the job "
            "with `halfstep run` or torchrun, or set that in your launcher."
        )
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    if hardware() == "TPU":
        _check_tpu_processes(local_size, int(os.environ["WORLD_SIZE"]))
    if hardware() == "NEURON" and not dist.is_torchelastic_launched():
        # Without torchrun's mark, the import of torch_xla has told Neuron nothing of the job.
        os.environ["TORCHELASTIC_RUN_ID"] = "halfstep"
        neuron.configure_pjrt_environment()
    if local_size > 1:
        pjrt.initialize_multiprocess(int(os.environ["LOCAL_RANK"]), local_size)
    else:
        pjrt.initialize_singleprocess()


def _check_tpu_processes(local_size: int, size: int) -> None:
    """The TPU runtime waits for a process on every chip of the slice."""
    chips = tpu.num_local_processes()
    total = tpu.process_bounds_size() or chips * tpu.num_tpu_workers()
    if chips and (local_size, size) != (chips, total):
        raise BackendUnavailableError(
            f"This TPU needs one process per chip: {chips} on this host and {total} in all. The "
            f"job has {local_size} and {size}. Set --nproc to {chips}, and start it on every host."
        )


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
    torch_xla.sync(wait=wait, reset_scope=False)  # a profiler's scope may be open
    xm.set_rng_state(state)
    if wait:
        xm.wait_device_ops()


def get_rng_state() -> int:
    return xm.get_rng_state()


def set_rng_state(state: int) -> None:
    xm.set_rng_state(state % 2**64)
