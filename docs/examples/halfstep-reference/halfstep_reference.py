"""A whole backend, from outside halfstep: stock torch on the CPU, with a thread count."""

import platform

import torch

from halfstep.backends import EagerBackend


class ReferenceBackend(EagerBackend):
    name = "reference"
    device_type = "cpu"  # any torch.device type
    precisions = ("bf16", "fp16", "fp32")  # the default comes first
    process_group = "gloo"
    priority = -1  # "auto" never picks it

    def __init__(self, precision=None, *, threads=None, **options):
        super().__init__(precision, **options)
        if threads is not None:
            torch.set_num_threads(threads)

    @classmethod
    def unavailable(cls):
        """Say why not, without importing a vendor's library."""
        return None if torch.amp.is_autocast_available("cpu") else "torch has no CPU autocast."

    @classmethod
    def describe(cls):
        return {"machine": platform.machine()}
