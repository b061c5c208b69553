"""What torch and others have put around an optimizer's `step`, and so what may replace it."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

_BEFORE_ANY = getattr(sys.modules[Optimizer.__module__], "_global_optimizer_pre_hooks", {0: print})
_WRAPPER = Optimizer.profile_hook_step(print).__code__
_watchers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch_all_steps(watcher: Any) -> None:
    """While it lives, its `before_step` gets each optimizer that steps through torch's wrapper.

    The one hook stays, since the collector could remove it while torch goes through the hooks.
    """
    if _tell_watchers not in _BEFORE_ANY.values():
        register_optimizer_step_pre_hook(_tell_watchers)
    _watchers.add(watcher)


def _tell_watchers(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for watcher in list(_watchers):
            watcher.before_step(optimizer)


def has_torchs_step(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def has_hooks(optimizer: Optimizer) -> bool:
    before = getattr(optimizer, "_optimizer_step_pre_hooks", True)
    return bool(before or getattr(optimizer, "_optimizer_step_post_hooks", True))


def has_pre_hooks(optimizer: Optimizer) -> bool:
    own = getattr(optimizer, "_optimizer_step_pre_hooks", True)
    return bool(own or {*_BEFORE_ANY.values()} - {_tell_watchers})


def unwrapped(optimizer: Optimizer) -> Callable[..., Any] | None:
    """The function inside torch's wrapper, unless something else has wrapped or replaced it."""
    wrapper: Any = type(optimizer).step
    own = vars(optimizer).get("step")
    # A scheduler puts a wrapper of its own on the object, which only notes the call.
    by_scheduler = getattr(own, "__globals__", None) is vars(lr_scheduler)
    if own is not None and not (by_scheduler and getattr(own, "__wrapped__", None) is wrapper):
        return None
    return wrapper.__wrapped__ if getattr(wrapper, "__code__", None) is _WRAPPER else None


def run_as_step(function: Callable[..., Any], optimizer: Any, *args: Any) -> None:
    """Hooks, schedulers and the profiler take the call for the optimizer's own `step`."""
    if "step" in vars(optimizer):
        optimizer._opt_called = True
    Optimizer.profile_hook_step(function)(optimizer, *args)
