"""What bf16 weights need on XLA: updates inside the graph, and long sums in fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch_xla.core import xla_builder, xla_op_registry

from halfstep.backends import Bf16Kernels

_TYPES = {torch.int32: xla_builder.Type.S32, torch.float32: xla_builder.Type.F32}
_SCATTERS = {"embedding_dense_backward", "index_put", "_index_put_impl_", "index_add"}
_bitcast = xla_op_registry.register("halfstep_bitcast", lambda op, to: op.bitcast(to))


class XlaKernels(Bf16Kernels):
    def reinterpret(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """torch-xla would send `view(dtype)` through the host."""
        return _bitcast(tensor, to=_TYPES[dtype])


class ScattersInFp32(TorchDispatchMode):
    """XLA adds up a table's gradient in the table's dtype, and bf16 stalls after 256 terms."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name not in _SCATTERS or args[0].dtype is not torch.bfloat16:
            return op(*args, **kwargs)
        wide = [a.float() if getattr(a, "dtype", None) is torch.bfloat16 else a for a in args]
        result = op(*wide, **kwargs).to(torch.bfloat16)
        return args[0].copy_(result) if name.endswith("_") else result
