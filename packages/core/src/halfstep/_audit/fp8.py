"""fp8 Linear layers from plain casts: one scale per tensor, e4m3 forward and e5m2 gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FORWARD, BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2


def is_eligible(module: nn.Module) -> bool:
    """Whether fp8 kernels could run this layer."""
    return type(module) is nn.Linear and all(n and n % 16 == 0 for n in module.weight.shape)


class Fp8Weight(nn.Parameter):
    """A weight with which `linear` runs in fp8 under autocast."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear and not kwargs and isinstance(args[1], cls):
                inputs, weight = args[:2]
                bias = args[2] if len(args) > 2 else None
                device_type = inputs.device.type
                if torch.is_autocast_enabled(device_type) and inputs.numel():
                    with torch.autocast(device_type, enabled=False):
                        outputs = _Matmul.apply(inputs.bfloat16(), weight)
                    return outputs if bias is None else outputs + bias.bfloat16()
            return func(*args, **(kwargs or {}))


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        narrow = (*_quantize(inputs, FORWARD), *_quantize(weight, FORWARD))
        ctx.save_for_backward(*narrow)
        return (_restore(*narrow[:2]) @ _restore(*narrow[2:]).T).bfloat16()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        narrow = ctx.saved_tensors
        gradient = _restore(*_quantize(gradient, BACKWARD))
        of_inputs = of_weight = None
        if ctx.needs_input_grad[0]:
            of_inputs = (gradient @ _restore(*narrow[2:])).bfloat16()
        if ctx.needs_input_grad[1]:
            inputs = _restore(*narrow[:2])
            rows = inputs.numel() // inputs.shape[-1]
            of_weight = (gradient.reshape(rows, -1).T @ inputs.reshape(rows, -1)).bfloat16()
        return of_inputs, of_weight


def _quantize(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    scale = limit / tensor.abs().max().float().clamp(min=1e-12)
    # Whether a cast saturates or gives NaN depends on torch's version, so clamp first.
    return (tensor.float() * scale).clamp_(-limit, limit).to(dtype), scale


def _restore(narrow: Tensor, scale: Tensor) -> Tensor:
    return narrow.float().div_(scale)
