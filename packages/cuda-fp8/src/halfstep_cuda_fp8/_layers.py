"""Converted layers.

Conversion changes a layer's class in place, as FSDP2 does, so its parameters, hooks, attributes and
every reference to it stay as they are. The engine's own module, the kernel, works on the layer's
parameters but is not its child. So nothing of the kernel's reaches a state dict, and nothing from
a state dict reaches the kernel, which in Transformer Engine would unpickle it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import HalfstepError
from halfstep_cuda_fp8._engines import Engine
from halfstep_cuda_fp8._shards import is_sharded


class Converted(nn.Module):
    """Uses its kernel under autocast, and is the plain layer elsewhere."""

    _engine: Engine
    _kernel: nn.Module

    def _attach(self: Any, engine: Engine) -> None:
        kernel = engine.build(self)
        # One dict for both, so that the kernel sees whatever replaces a parameter later.
        kernel._parameters = self._parameters
        vars(self).update(_engine=engine, _kernel=kernel)
        if is_sharded(self.weight):
            engine.note_sharding(kernel)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, engine={self._engine.name}, recipe={self._engine.recipe}"

    def __getstate__(self) -> dict[str, Any]:
        # A copied Transformer Engine module would share the original's slot for scale updates.
        return {**super().__getstate__(), "_kernel": get_scales(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach(self._engine)
        set_scales(self, state["_kernel"])


class Float8Linear(Converted, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not _autocasts(input):
            return super().forward(input)
        if input.is_nested:
            raise HalfstepError("fp8 layers take no nested tensors. Pad the batch, or pack it.")
        rows = input.to(torch.get_autocast_dtype(input.device.type)).reshape(-1, input.shape[-1])
        # Rows of zeros change no scale and no gradient. An empty batch has no maximum to scale by.
        count, alignment = rows.shape[0], self._engine.alignment
        padding = -count % alignment if count else alignment
        if padding:
            rows = nn.functional.pad(rows, (0, 0, 0, padding))
        output = self._engine.linear(self._kernel, rows)
        if padding:
            output = output[:count]
        # As in torch.matmul, autograd need not know of this view of a temporary. If it did, an
        # in-place change would be refused on torchao, and would drop FSDP2's backward hook.
        return torch.ops.aten._unsafe_view(output, (*input.shape[:-1], output.shape[-1]))


class FusedLayerNorm(Converted, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not _autocasts(input) or input.numel() == 0:
            return super().forward(input)
        return self._kernel(input)


_PLAIN: dict[type, type] = {Float8Linear: nn.Linear, FusedLayerNorm: nn.LayerNorm}


def plain_type(layer: nn.Module) -> type:
    """The layer's class, or the one that it had before conversion."""
    return _PLAIN.get(type(layer), type(layer))


def convert(layer: Any, engine: Engine) -> None:
    if vars(layer).get("_engine") is not engine:
        Converted._attach(layer, engine)
        layer.__class__ = Float8Linear if isinstance(layer, nn.Linear) else FusedLayerNorm


def restore(layer: nn.Module) -> None:
    if type(layer) in _PLAIN:
        layer.__class__ = _PLAIN[type(layer)]
        del layer._engine, layer._kernel


def get_scales(layer: Converted) -> dict[str, Tensor]:
    return layer._engine.get_scales(layer._kernel)


def set_scales(layer: Converted, scales: Mapping[str, Tensor]) -> bool:
    return layer._engine.set_scales(layer._kernel, scales)


def _autocasts(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)
