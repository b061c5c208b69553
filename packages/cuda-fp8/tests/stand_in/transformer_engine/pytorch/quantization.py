import types

import torch
import torch.distributed as dist

from ..common import recipe as recipes

# Process-global, as in the library.
_state = types.SimpleNamespace(recipe=None, group=None, depth=0, first=False, tracked=[])


def _answer(available, reason, return_reason):
    return (available, "" if available else reason) if return_reason else available


def is_fp8_available(return_reason=False):
    reason = "Device compute capability 8.9 or higher required for FP8 execution."
    return _answer(torch.cuda.get_device_capability() >= (8, 9), reason, return_reason)


def is_mxfp8_available(return_reason=False):
    reason = "Device compute capability 10.0 or higher required for MXFP8 execution."
    return _answer((10, 0) <= torch.cuda.get_device_capability() < (12, 0), reason, return_reason)


def is_nvfp4_available(return_reason=False):
    reason = "Device compute capability 10.0 or higher required for NVFP4 execution."
    return _answer(torch.cuda.get_device_capability() >= (10, 0), reason, return_reason)


def is_fp8_block_scaling_available(return_reason=False):
    reason = "FP8 block scaled GEMM requires compute capability 9.0 or higher and CUDA >= 12.9."
    cuda = tuple(map(int, torch.version.cuda.split(".")))
    available = torch.cuda.get_device_capability() >= (9, 0) and cuda >= (12, 9)
    return _answer(available, reason, return_reason)


class FP8GlobalStateManager:
    @classmethod
    def is_fp8_enabled(cls):
        return _state.recipe is not None


class autocast:
    def __init__(self, enabled=True, calibrating=False, recipe=None, amax_reduction_group=None):
        assert recipe is not None or not enabled, "The default recipe depends on the card."
        assert not calibrating
        self._recipe, self._group = recipe if enabled else None, amax_reduction_group
        self._outer = None

    def __enter__(self):
        if self._outer is not None:
            raise RuntimeError("autocast context manager cannot be entered more than once")
        if self._recipe is not None:
            probe = {
                recipes.Float8BlockScaling: is_fp8_block_scaling_available,
                recipes.MXFP8BlockScaling: is_mxfp8_available,
                recipes.NVFP4BlockScaling: is_nvfp4_available,
            }.get(type(self._recipe), is_fp8_available)
            available, reason = probe(return_reason=True)
            if not available:
                raise RuntimeError(reason)
        self._outer = _state.recipe, _state.group
        _state.recipe, _state.group = self._recipe, self._group
        _state.first = _state.first or _state.depth == 0
        _state.depth += 1

    def __exit__(self, exc_type, exc_val, exc_tb):
        (_state.recipe, _state.group), self._outer = self._outer, None
        _state.depth -= 1
        if self._recipe is not None and _state.depth == 0 and torch.is_grad_enabled():
            _update_scales("scaling_fwd")


def _dtype(recipe, key):
    hybrid_gradient = key == "scaling_bwd" and recipe.fp8_format is recipes.Format.HYBRID
    return torch.float8_e5m2 if hybrid_gradient else torch.float8_e4m3fn


def _update_scales(key):
    for meta in _state.tracked:
        recipe, (scale, history) = meta["recipe"], meta[key]
        if recipe.reduce_amax and dist.is_initialized():
            dist.all_reduce(history[0], dist.ReduceOp.MAX, group=meta["fp8_group"])
        if callable(recipe.amax_compute_algo):
            amax = recipe.amax_compute_algo(history)
        else:
            amax = history.amax(0) if recipe.amax_compute_algo == "max" else history[0].clone()
        new = torch.finfo(_dtype(recipe, key)).max / amax / 2**recipe.margin
        new = new.clamp(max=torch.finfo(torch.float32).max)
        scale.copy_(torch.where((amax > 0) & amax.isfinite(), new, scale))
        history.copy_(torch.where(history[0] != 0, history.roll(-1, 0), history))
        history[0] = 0
