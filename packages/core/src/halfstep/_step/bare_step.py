"""Calls an optimizer's `step` without torch's wrapper, when that would have nothing to do.

The wrapper runs hooks and labels the step for the profiler. With neither it still takes a
twentieth of a small model's step. On a torch that arranges this otherwise, it runs as ever.
"""

import sys
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

_TORCH = vars(sys.modules[Optimizer.__module__])
_GLOBAL_HOOKS = [_TORCH.get(f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]
_WRAPPER = Optimizer.profile_hook_step(print).__code__
_is_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


def has_hooks(optimizer: Optimizer) -> bool:
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    return any(getattr(optimizer, name, True) for name in names)


def step(optimizer: Any, *args: Any) -> None:
    wrapper, own = type(optimizer).step, vars(optimizer).get("step")
    # A scheduler puts a wrapper of its own on the object, which only notes the call.
    by_scheduler = getattr(own, "__globals__", None) is vars(lr_scheduler)
    if (
        getattr(wrapper, "__code__", None) is not _WRAPPER
        or not (own is None or (by_scheduler and getattr(own, "__wrapped__", None) is wrapper))
        or has_hooks(optimizer)
        or any(_GLOBAL_HOOKS)
        or _is_profiling()
    ):
        optimizer.step(*args)
        return
    if by_scheduler:
        optimizer._opt_called = True
    wrapper.__wrapped__(optimizer, *args)
