"""A stand-in for the native stack's `torch.neuron`, which enforces AWS's documented rules."""

import torch
import torch.distributed as dist

from halfstep_neuron._native import NativeNeuronBackend


class ChipGenerator:
    """AWS's module of that generator. Dropout draws from it, and `Device`'s state leaves it out."""

    module = "torch_neuronx.python_ops.nki_kernels.rng_state"
    _has_nki_rng = True

    def __init__(self):
        self._seed = self._draws = 0

    def get_rng_state(self):
        return torch.tensor([self._seed, self._draws], dtype=torch.int32).view(torch.uint32)

    def set_rng_state(self, state):
        assert (state.shape, state.dtype) == ((1, 2), torch.int32)
        self._seed, self._draws = state[0].tolist()

    def dropout(self, x, p=0.5, training=True, inplace=False):
        if not (training and p):
            return x
        self._draws += 1
        generator = torch.Generator().manual_seed(self._seed * 1009 + self._draws)
        return x * (torch.rand(x.shape, generator=generator) >= p) / (1 - p)


class Device:
    """Its tensors live on the CPU."""

    def __init__(self, available=True):
        self.available, self.started = available, False
        self.generator, self.chip = torch.Generator(), ChipGenerator()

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
        self.chip.set_rng_state(torch.tensor([[seed % 2**31, 0]], dtype=torch.int32))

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
        if self.started and not dist.is_initialized():
            raise RuntimeError("init_process_group must come before the Neuron runtime starts")
        return dist.ProcessGroupGloo(store, rank, size, timeout)


class OnCpu(NativeNeuronBackend):
    device_type = "cpu"


def install():
    """For a process of its own, as torch cannot forget a process-group backend."""
    torch.neuron = Device()
    dist.Backend.register_backend("neuron", torch.neuron.open_group, devices=["cpu"])
