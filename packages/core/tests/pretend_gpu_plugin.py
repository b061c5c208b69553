"""The pretend GPU as an installed backend, with the parts of `torch.cuda` that measure a step.

Importing it installs the device. PRETEND_FAULT plants a fault in the contender with bf16 weights.
"""

import os
import time
import types
import warnings

import pretend_gpu
import torch

pretend_gpu.install()
_state = types.SimpleNamespace(warns=False, peak=0)
_block, _allocate = pretend_gpu._queue.block, pretend_gpu._device_storage


def block(kind):
    if _state.warns:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    _block(kind)


def allocate(memory):
    _state.peak = max(_state.peak, memory.nbytes())
    return _allocate(memory)


pretend_gpu._queue.block, pretend_gpu._device_storage = block, allocate
vars(torch.get_device_module(pretend_gpu.DEVICE)).update(
    set_sync_debug_mode=lambda mode: setattr(_state, "warns", mode == "warn"),
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=80 * 2**30),
    max_memory_allocated=lambda: _state.peak,  # of one tensor, which is enough to tell dtypes apart
    reset_peak_memory_stats=lambda: setattr(_state, "peak", 0),
    empty_cache=lambda: None,
)


class Backend(pretend_gpu.PretendBackend):
    def bf16_kernels(self):
        fault = os.environ.get("PRETEND_FAULT")
        if fault == "hang":
            time.sleep(3600)
        if fault == "crash":
            os._exit(1)

    def make_scaler(self, **settings):
        if self.precision == "fp16" and os.environ.get("PRETEND_FAULT"):
            raise RuntimeError("a <b>bold</b> | `error` \x1b[2J")
        return super().make_scaler(**settings)
