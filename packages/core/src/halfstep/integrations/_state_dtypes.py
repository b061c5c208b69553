"""torch casts an optimizer's state to its parameter's dtype as it loads. This undoes that."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep._tree import map_tensors, tensors_in

Kept = dict[int, dict[Any, list[Any]]]
"""By a parameter's position and a key of its state: each tensor, or only its dtype."""


def keep(optimizer: Optimizer) -> Kept:
    kept: Kept = {}
    for at, parameter in enumerate(_parameters(optimizer)):
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors = tensors_in(value) if key != "step" else []
            if any(tensor.dtype != parameter.dtype for tensor in tensors):
                own = [t.dtype if _survives(t, parameter) else t for t in tensors]
                kept.setdefault(at, {})[key] = own
    return kept


def put_back(optimizer: Optimizer, kept: Kept) -> None:
    for at, parameter in enumerate(_parameters(optimizer)):
        state = optimizer.state.get(parameter, {})
        for key in state.keys() & kept.get(at, {}).keys():
            state[key] = _restored(state[key], kept[at][key])


def _restored(value: Any, saved: list[Any]) -> Any:
    def restore(cast: Tensor) -> Tensor:
        own = next(remaining)
        return own.to(cast.device, copy=True) if isinstance(own, Tensor) else cast.to(own)

    remaining = iter(saved)
    return map_tensors(restore, value)


def _survives(tensor: Tensor, parameter: Tensor) -> bool:
    narrower = tensor.itemsize < parameter.itemsize or tensor.dtype == parameter.dtype
    return narrower or type(tensor) is not Tensor  # whose class loads it by itself


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
