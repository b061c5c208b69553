"""The one repair for everything that replaces Parameter objects: a move, a conversion, sharding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._shards import is_sharded, local_part, own_slices
from halfstep._step.step_hooks import has_torchs_step


class Repair:
    """Notes a module's parameters by name. Make it before the change, and use it after."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = dict(module.named_parameters(remove_duplicate=False))
        self._buffers = dict(module.named_buffers(remove_duplicate=False))

    def restore_ties(self, module: nn.Module) -> dict[Tensor, Tensor]:
        """Tie again what was tied, and return each old parameter's successor."""
        parameters = dict(module.named_parameters(remove_duplicate=False))
        if lost := [name for name in self._parameters if name not in parameters]:
            raise HalfstepError(f"The backend must keep parameter names, but it lost {lost}.")
        _tie(module, self._buffers, dict(module.named_buffers(remove_duplicate=False)))
        return _tie(module, self._parameters, parameters)


def rebind(optimizer: Optimizer, successors: Mapping[Tensor, Tensor]) -> None:
    """Point the optimizer at the new parameters, and bring their state along."""
    is_torchs = has_torchs_step(optimizer)
    for group in optimizer.param_groups:
        # In place, since LBFGS keeps its own reference to this list.
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = successors.get(old, old)
            if old in optimizer.state:
                steps_on_device = bool(group.get("fused") or group.get("capturable"))
                state = optimizer.state[new] = optimizer.state.pop(old)
                for key, value in state.items():
                    if isinstance(value, Tensor) and (key != "step" or steps_on_device):
                        state[key] = follow(value, new)
                        # Other optimizers may have chosen a dtype, but torch's take the weight's.
                        if key != "step" and value.shape == new.shape and is_torchs:
                            state[key] = state[key].to(new.dtype)


def adopt(module: nn.Module, successors: Mapping[Any, Tensor]) -> None:
    """Follow the parameters that this module shares with one that has already moved."""
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        if old in successors:
            _assign(module, name, successors[old])


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def _tie(
    module: nn.Module, before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> dict[Tensor, Tensor]:
    successors: dict[Tensor, Tensor] = {}
    for name, old in before.items():
        if name in after and successors.setdefault(old, after[name]) is not after[name]:
            _assign(module, name, successors[old])
    return successors


def follow(state: Tensor, parameter: Tensor) -> Tensor:
    """Put a tensor where the parameter is, and shard it alike if it has the same shape."""
    if state.shape != parameter.shape:
        return state.to(parameter.device)
    if state.dtype == torch.float16:
        state = state.to(parameter.dtype)
    if is_sharded(parameter) and not is_sharded(state):
        # torch's distribute_tensor can cut uneven shards otherwise than FSDP does.
        whole = state.detach().to(
            parameter.device, copy=True, memory_format=torch.contiguous_format
        )
        torch.distributed.broadcast(whole, 0)
        shard = torch.empty_like(parameter, dtype=state.dtype)
        local_part(shard).copy_(whole[own_slices(shard)].reshape(local_part(shard).shape))
        return shard
    if is_sharded(state) and not is_sharded(parameter):
        return state.full_tensor()  # type: ignore[attr-defined]
    return state.to(parameter.device)
