"""What torch offers for any kind of device."""

import os

import torch

from halfstep._errors import BackendUnavailableError


def synchronize(device: torch.device) -> None:
    """Wait for the current device of that kind. One that offers no way to wait has no queue."""
    if wait := getattr(getattr(torch, device.type, None), "synchronize", None):
        wait()


def device_of_this_rank(device_type: str) -> torch.device:
    """The local rank's, made current, if torch's accelerator is of that kind and has several."""
    rank = int(os.environ.get("LOCAL_RANK", -1))
    if device_type == "cpu" or rank < 0:
        return torch.device(device_type)
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator == torch.device(device_type) else 0
    if count < 2:  # A launcher may show each rank one device, and ranks may share the only one.
        return torch.device(device_type)
    if rank >= count:
        raise BackendUnavailableError(
            f"Local rank {rank} needs a device of its own, but torch sees {count} of kind "
            f"{device_type}. Start at most {count} ranks on this host."
        )
    torch.accelerator.set_device_index(rank)
    return torch.device(device_type, rank)
