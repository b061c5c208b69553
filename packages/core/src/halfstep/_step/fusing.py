"""Chooses torch's fused kernel for an optimizer whose user left the choice open.

The choice is made anew for each update, and lasts only as long, so the optimizer's settings and
its state dict stay the user's.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer

from halfstep._bf16.kernels import memory_order
from halfstep._bf16.rounding import is_plain
from halfstep._shards import is_sharded
from halfstep._step import step_hooks

Group = dict[str, Any]


def with_fused_kernels(
    optimizer: Optimizer, groups: Sequence[Group], device: torch.device
) -> list[Group] | None:
    """Copies of the groups that ask for the fused kernel, if it would update them all correctly."""
    kind = next((each for each in (Adam, SGD, Adagrad) if isinstance(optimizer, each)), None)
    open_groups = [group for group in groups if not group.get("fused")]
    if kind is None or not all(map(_left_open, open_groups)) or not _has_kernel(kind, device):
        return None
    if not all(_fits(optimizer, group, device) for group in open_groups):
        return None
    return [{**group, "fused": True} for group in groups]


def follow_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk raw memory, and state may date from before a move to channels last."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if getattr(parameter, "ndim", 0) > 3 else ():
            alike = type(value) is Tensor and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride() and _is_dense(parameter):
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def by_mesh(groups: Sequence[Group]) -> list[Group]:
    """One call of a kernel takes whole tensors, or shards that are spread over the same ranks."""
    parts: dict[Any, Group] = {}
    for index, group in enumerate(groups):
        for parameter in group["params"]:
            if (key := (index, getattr(parameter, "device_mesh", None))) not in parts:
                parts[key] = {**group, "params": []}
            parts[key]["params"].append(parameter)
    return list(parts.values())


@contextlib.contextmanager
def standing_in(optimizer: Optimizer, groups: list[Group]) -> Iterator[None]:
    own, optimizer.param_groups = optimizer.param_groups, groups
    try:
        yield
    finally:
        optimizer.param_groups = own
    # The fused kernels forget to. Without it, autograd would miss that a saved weight has changed.
    updated = [p for group in groups for p in group["params"] if p.grad is not None]
    torch.autograd.graph.increment_version(updated)


def _left_open(group: Group) -> bool:
    if group.get("fused", False) is not None or group.get("foreach") is not None:
        return False
    if group.get("differentiable") or group.get("capturable"):
        return False
    return not any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ())))


def _fits(optimizer: Optimizer, group: Group, device: torch.device) -> bool:
    """The kernels walk raw memory, and on the CPU they do not check that the layouts agree."""
    have_state, takes_shards = set(), isinstance(optimizer, Adam)
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if parameter.dtype is not torch.float32 or parameter.device.type != device.type:
            return False
        if gradient.layout is not torch.strided or not _is_dense(parameter):
            return False
        if not is_plain(parameter) or (not takes_shards and is_sharded(parameter)):
            return False
        state, strides = optimizer.state.get(parameter, {}), parameter.stride()
        for name, value in (("gradient", gradient), *state.items()):
            if not isinstance(value, Tensor):
                return False
            if name == "step":
                if value.dtype is not torch.float32 or value.device.type != device.type:
                    state[name] = value.to(device, torch.float32)
            elif value.dtype is not torch.float32 or (
                value.stride() != strides
                and not (value.is_contiguous() and parameter.is_contiguous())
            ):
                return False
        have_state.add(bool(state))
    # Fused SGD starts all its momentum buffers or none.
    return len(have_state) < 2 or not isinstance(optimizer, SGD)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.detach().permute(memory_order(tensor)).is_contiguous()


@functools.cache
def _has_kernel(kind: Any, device: torch.device) -> bool:
    """torch lists devices that may have the kernel. Only trying it tells."""
    weight = torch.zeros(1, dtype=torch.float32, device=device)
    weight.grad = torch.zeros_like(weight)
    try:
        trial = kind([weight], fused=True)
        step = step_hooks.unwrapped(trial)
        if step is not None:
            step(trial)
    except RuntimeError:
        return False
    # What GradScaler asks too. Without it, torch no longer reads `grad_scale`.
    return step is not None and getattr(trial, "_step_supports_amp_scaling", False)
