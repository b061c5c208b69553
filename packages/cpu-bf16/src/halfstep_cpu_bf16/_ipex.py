"""Intel Extension for PyTorch, limited to what leaves the module's fp32 parameters in charge.

Its 16-bit weights and its prepacking would hide parameters, gradients and state from the step.
"""

import functools
import importlib
import warnings
from importlib import metadata
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, Optimizer

from halfstep import BackendUnavailableError

_DISTRIBUTION = "intel-extension-for-pytorch"
_FIX = 'Install "halfstep-cpu-bf16[ipex]", which brings torch 2.8, or drop ipex=True.'
# IPEX's step takes no notice of these settings.
_IGNORED = ("fused", "decoupled_weight_decay", "differentiable")


def load() -> Any:
    """Import IPEX. Beside the wrong torch its import can end the process, so that comes first."""
    try:
        version = metadata.version(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        raise BackendUnavailableError(f"ipex=True needs {_DISTRIBUTION}. {_FIX}") from None
    wanted = version.split(".")[:2]
    if wanted != torch.__version__.split(".")[:2]:
        raise BackendUnavailableError(
            f"IPEX {version} needs torch {'.'.join(wanted)}, not {torch.__version__}. {_FIX}"
        )
    try:
        return importlib.import_module("intel_extension_for_pytorch")
    except (Exception, SystemExit) as error:  # It calls sys.exit on a CPU without AVX2.
        raise BackendUnavailableError(
            f"IPEX {version} failed to import ({error!r}). Drop ipex=True."
        ) from error


def optimize_model(module: nn.Module) -> None:
    """Give the convolutions IPEX's memory layout. No layer or Parameter is replaced."""
    if any(isinstance(layer, nn.modules.lazy.LazyModuleMixin) for layer in module.modules()):
        raise ValueError("IPEX needs every weight's shape. Run the model once before preparing it.")
    # Given no optimizer, IPEX insists on eval mode. Level O0 keeps it from folding layers.
    holder = nn.ModuleList([module])
    holder.training = False
    load().optimize(holder, level="O0", inplace=True)


def fuse_step(optimizer: Optimizer) -> None:
    """Give the optimizer IPEX's fused step, or say why it keeps torch's."""
    if hasattr(optimizer, "params_attr"):
        return  # IPEX has been here, for another model.
    if reason := _reason_not_to_fuse(optimizer):
        warnings.warn(f"ipex=True keeps torch's own optimizer step, as {reason}.", stacklevel=2)
        return
    load().optimize(
        nn.Module(), optimizer=optimizer, level="O0", inplace=True, fuse_update_step=True
    )
    _restore_wrappers(optimizer)


def _reason_not_to_fuse(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in (SGD, Adam, Adagrad):
        return f"IPEX has none for {type(optimizer).__name__}"
    for group in optimizer.param_groups:
        if any(p.requires_grad and p.dtype is torch.bfloat16 for p in group["params"]):
            return "IPEX's cannot round bf16 weights stochastically"
        for setting in _IGNORED:
            if group.get(setting):
                return f"IPEX's would ignore {setting}=True"
    return None


def _restore_wrappers(optimizer: Any) -> None:
    """IPEX replaces `step` whole, and with it the step hooks and a scheduler's bookkeeping."""
    fused = Optimizer.profile_hook_step(optimizer.step.__func__)

    @functools.wraps(fused)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return fused(self, *args, **kwargs)

    vars(step).update(_wrapped_by_lr_sched=True)
    optimizer.step = step.__get__(optimizer)
