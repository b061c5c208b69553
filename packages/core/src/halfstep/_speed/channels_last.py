"""Puts convolutions' weights and inputs into the layout that their fastest kernels take."""

from typing import Any

import torch
from torch import Tensor, nn

from halfstep._shards import is_sharded

CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
_LAYOUTS = {2: torch.channels_last, 3: torch.channels_last_3d}


def use_channels_last(root: nn.Module, weights: bool) -> list[Any]:
    """FSDP2 cuts only contiguous `weights`, and the inputs alone select the kernel too."""
    handles = []
    for layer in root.modules():
        if not isinstance(layer, CONVOLUTIONS) or _convert in layer._forward_pre_hooks.values():
            continue
        handles.append(layer.register_forward_pre_hook(_convert, prepend=True))
        weight = layer._parameters.get("weight")
        if weights and type(weight) is nn.Parameter and not is_sharded(weight):
            layout = _LAYOUTS[len(layer.kernel_size)]
            weight.data = weight.data.to(memory_format=layout)
            if weight.grad is not None:
                weight.grad = weight.grad.to(memory_format=layout)
    return handles


def _convert(layer: Any, args: Any) -> Any:
    dimensions = len(layer.kernel_size)
    if args and isinstance(args[0], Tensor) and args[0].ndim == dimensions + 2:  # it is a batch
        return args[0].contiguous(memory_format=_LAYOUTS[dimensions]), *args[1:]
    return None
