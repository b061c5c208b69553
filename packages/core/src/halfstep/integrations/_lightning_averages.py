"""Keeps the copy in Lightning's averaging callbacks in fp32, whatever the model's own dtype."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from halfstep._runtime.keep_fp32 import widen


def keep_averages_wide(trainer: Any, callback_class: type) -> None:
    for average in _averages(trainer):
        for tensor in (*average.parameters(), *average.buffers()):
            tensor.data = widen(tensor.data)
        if isinstance(average, AveragedModel):
            rules = average.avg_fn or get_swa_avg_fn(), average.multi_avg_fn
            average.avg_fn, average.multi_avg_fn = functools.partial(_in_fp32, *rules), None
    if _averages(trainer) and not any(isinstance(each, _Shelter) for each in trainer.callbacks):
        trainer.callbacks.insert(0, _shelter_for(callback_class))


def load_averages(trainer: Any, checkpoint: Mapping[str, Any]) -> None:
    """The callback loaded its average while that may have had 16 bits."""
    for average in _averages(trainer):
        if isinstance(average, AveragedModel) and "averaging_state" in checkpoint:
            average.module.load_state_dict(checkpoint["state_dict"], strict=False)


class _Shelter:
    """To validate, the callback swaps its average into the model and back, which rounds it."""

    def on_validation_start(self, trainer: Any, module: nn.Module) -> None:
        narrow = any(p.itemsize < 4 for p in module.parameters())
        tensors = (t for each in _averages(trainer) if narrow for t in each.parameters())
        self._copies = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def on_validation_end(self, trainer: Any, module: nn.Module) -> None:
        while self._copies:
            tensor, copy = self._copies.pop()
            tensor.data.copy_(copy)


def _shelter_for(callback_class: type) -> Any:
    members = {"__reduce__": lambda self: (_shelter_for, (callback_class,))}
    return type("HalfstepAverages", (_Shelter, callback_class), members)()


def _averages(trainer: Any) -> list[nn.Module]:
    found = (getattr(callback, "_average_model", None) for callback in trainer.callbacks)
    return [each for each in found if isinstance(each, nn.Module)]


def _in_fp32(
    of_one: Callable[..., Tensor], of_many: Any, mean: Tensor, now: Tensor, count: Tensor
) -> Tensor:
    if of_many is None:
        return of_one(mean, now.to(mean.dtype), count)
    of_many([mean], [now.to(mean.dtype)], count)
    return mean
