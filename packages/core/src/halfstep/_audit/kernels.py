"""Makes passes at different precisions comparable, and quick on any CPU."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep._runtime.keep_fp32 import HALF_DTYPES, widen
from halfstep._tree import map_tensors, tensors_in

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_HEAVY_ON_CPU = {
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv"),
    *("convolution", "convolution_backward", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
    *(_ATTENTION, f"{_ATTENTION}_backward"),
}
_RANDOM = {
    *("native_dropout", "bernoulli", "bernoulli_", "normal", "normal_", "uniform_"),
    *("exponential_", "rand", "randn", "rand_like", "randn_like"),
}


class Kernels(TorchDispatchMode):
    """Computes some 16-bit operations in fp32 and rounds the result.

    For matmuls that is what 16-bit hardware does, and many CPUs are a hundred times faster at it.
    Random operations then draw the numbers that they draw in fp32. It also undoes, in `restore`,
    whatever a forward wrote to `weights`.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.saw_fp8 = False
        self._unwritten = {_address(weight): weight.data for weight in weights}
        self._backups: list[tuple[Tensor, Tensor]] = []

    def restore(self) -> None:
        for weight, backup in self._backups:
            weight.copy_(backup)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, writes = _describe(op)
        for written in tensors_in([args[:1], kwargs.get("out")]) if writes else ():
            if (weight := self._unwritten.pop(_address(written), None)) is not None:
                self._backups.append((weight, weight.clone()))
        self.saw_fp8 |= "float8" in str(kwargs.get("dtype"))
        if (name not in _RANDOM and name not in _HEAVY_ON_CPU) or "out" in kwargs:
            return op(*args, **kwargs)
        tensors = tensors_in(args)
        dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else None)
        if dtype not in HALF_DTYPES or (name in _HEAVY_ON_CPU and not tensors[0].is_cpu):
            return op(*args, **kwargs)
        if "dtype" in kwargs:
            kwargs = {**kwargs, "dtype": torch.float32}
        result = op(*map_tensors(widen, args), **map_tensors(widen, kwargs))
        if writes:
            return args[0].copy_(result)
        if name == _ATTENTION:
            # Its second result, the log of the softmax's sums, is always in fp32.
            return result[0].to(dtype), result[1]
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, result)


@functools.cache
def _describe(op: Any) -> tuple[str, bool]:
    return op.overloadpacket.__name__, op._schema.is_mutable


def _address(tensor: Tensor) -> int | None:
    plain = tensor.layout == torch.strided and type(tensor.data) is Tensor
    return tensor.untyped_storage()._cdata if plain else None
