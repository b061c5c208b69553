"""A stand-in for the native stack's `torch.neuron`, which enforces AWS's documented rules."""

import torch
import torch.distributed as dist

from halfstep_neuron._native import NativeNeuronBackend


class Device:
    """Its tensors live on the CPU."""

    def __init__(self, available=True):
        self.available, self.started = available, False
        self.generator = torch.Generator()

    def is_available(self):
        return self.available

    def device_count(self):
        self.started = True
        return int(self.available)

    def current_device(self):
        self.started = True
        return 0

    def synchronize(self):
        self.started = True

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self):
        self.started = True
        return self.generator.get_state()

    def set_rng_state(self, state):
        self.generator.set_state(state)
        torch.default_generator.manual_seed(self.generator.initial_seed())

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16, torch.float32]

    def is_initialized(self):
        return self.started

    def _is_in_bad_fork(self):
        return False

    def open_group(self, store, rank, size, timeout):
        if self.started:
            raise RuntimeError("init_process_group must come before the Neuron runtime starts")
        return dist.ProcessGroupGloo(store, rank, size, timeout)


class OnCpu(NativeNeuronBackend):
    device_type = "cpu"


def install():
    """For a process of its own, as torch cannot forget a process-group backend."""
    torch.neuron = Device()
    dist.Backend.register_backend("neuron", torch.neuron.open_group, devices=["cpu"])
