"""Gives parameters that train 32 bits, since 16 round small updates away."""

from collections.abc import Iterable

from torch import Tensor, nn

from halfstep._errors import warn
from halfstep._runtime.keep_fp32 import HALF_DTYPES
from halfstep.backends._repair import adopt


def upcast_trainable(parameters: Iterable[Tensor], module: nn.Module | None = None) -> None:
    """In place, but for a sharded parameter, which is replaced in the module."""
    narrow = {p for p in parameters if p.requires_grad and p.dtype in HALF_DTYPES}
    if not narrow:
        return
    dtype = next(iter(narrow)).dtype
    for layer in module.modules() if module is not None else ():
        # A norm's statistics must match its weights.
        if not narrow.isdisjoint(layer.parameters(recurse=False)):
            for buffer in layer.buffers(recurse=False):
                if buffer.dtype in HALF_DTYPES:
                    buffer.data = buffer.data.float()
    replaced: dict[Tensor, Tensor] = {}
    for parameter in narrow:
        gradient, wide = parameter.grad, parameter
        if hasattr(parameter, "device_mesh"):
            wide = replaced[parameter] = nn.Parameter(parameter.detach().float())
        else:
            parameter.grad = None
            parameter.data = parameter.data.float()
        wide.grad = None if gradient is None else gradient.float()
    if module is not None:
        adopt(module, replaced)
    warn(
        f"Upcast {len(narrow)} trainable parameters from {dtype} to fp32, since 16 bits round "
        "small updates away. Frozen parameters keep their dtype."
    )
