"""Updates of bf16 weights, inside the step's graph."""

import torch
from torch import Tensor
from torch_xla.core import xla_builder, xla_op_registry

from halfstep.backends import Bf16Kernels

_TYPES = {torch.int32: xla_builder.Type.S32, torch.float32: xla_builder.Type.F32}
_bitcast = xla_op_registry.register("halfstep_bitcast", lambda op, to: op.bitcast(to))


class XlaKernels(Bf16Kernels):
    def reinterpret(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """torch-xla would send `view(dtype)` through the host."""
        return _bitcast(tensor, to=_TYPES[dtype])
