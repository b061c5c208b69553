"""Counts the calls at which the host waits for a device."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "equal", "nonzero", "__bool__", "__float__", "__int__"}
_COPIES = {"to", "cpu", "copy_", "tensor", "as_tensor", "new_tensor"}


class Waits(TorchFunctionMode):
    """It sees torch's Python calls, which is all of the step's own work."""

    def __init__(self, on_host: bool) -> None:
        """Where the host is the device, it counts the reads that would be waits elsewhere."""
        super().__init__()
        self._on_host = on_host
        self.reads = self.uploads = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        name = getattr(function, "__name__", "")
        if name in _READS:
            self.reads += self._on_host or _on_device(args[0])
        elif name in _COPIES and not kwargs.get("non_blocking") and args:
            source = args[-1] if name in ("copy_", "new_tensor") else args[0]
            self.reads += _on_device(source) and not _on_device(result)
            self.uploads += _on_device(result) and not _on_device(source)
        return result


def _on_device(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
