"""The cpu-bf16 backend."""

import functools
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halfstep import BackendUnavailableError
from halfstep.backends import Bf16Kernels, EagerBackend, Reducer
from halfstep_cpu_bf16 import _hardware, _ipex, _memory
from halfstep_cpu_bf16._dynamo import hide_from_dynamo

# The fast path rests on private parts of torch, which a later release may change.
try:
    from halfstep_cpu_bf16._context import autocast as _autocast
    from halfstep_cpu_bf16._sums import in_fp32 as _sums_in_fp32
except Exception as error:
    _import_error: Exception | None = error
else:
    _import_error = None


class CpuBackend(EagerBackend):
    """bf16, fp16 or fp32 on the CPU.

    `fast_path` runs the heavy 16-bit kernels through fp32. By default it is on where the CPU has
    no instructions for the precision. `ipex` applies Intel Extension for PyTorch.
    `keep_freed_memory` tunes the process's allocator, from placing a model until `close`.
    """

    name = "cpu-bf16"
    device_type = "cpu"

    def __init__(
        self,
        precision: object = None,
        *,
        fast_path: bool | None = None,
        ipex: bool = False,
        keep_freed_memory: bool | None = None,
        **options: Any,
    ) -> None:
        for name, value in ("fast_path", fast_path), ("keep_freed_memory", keep_freed_memory):
            if value is not None and not isinstance(value, bool):
                raise TypeError(f"{name} must be True, False or None, not {value!r}.")
        if not isinstance(ipex, bool):
            raise TypeError(f"ipex must be True or False, not {ipex!r}.")
        if ipex:
            _ipex.load()
        super().__init__(precision, **options)
        self.ipex = ipex
        self.keep_freed_memory = keep_freed_memory
        self._keeping: _memory.Keeping | None = None
        self.fast_path = self.precision != "fp32" and (
            not _hardware.is_native(self.precision) if fast_path is None else fast_path
        )
        if self.fast_path and (fault := _fast_path_fault()):
            problem = f"The fast path does not work on torch {torch.__version__} ({fault!r})."
            if fast_path:
                raise BackendUnavailableError(
                    f"{problem} Upgrade halfstep, or drop fast_path=True."
                )
            warnings.warn(f"{problem} Stock autocast runs instead.", stacklevel=3)
            self.fast_path = False

    @classmethod
    def describe(cls) -> dict[str, str]:
        from halfstep_cpu_bf16 import _matmul
        from halfstep_cpu_bf16._build import build

        native = {precision: _hardware.is_native(precision) for precision in ("bf16", "fp16")}
        emulated = " and ".join(precision for precision, yes in native.items() if not yes)
        return {
            "cpu": _hardware.model(),
            "instructions": _hardware.instruction_level(),
            **{f"native {precision}": "yes" if yes else "no" for precision, yes in native.items()},
            "fast path": f"on for {emulated}" if emulated else "off",
            "its bf16 products": "C kernel" if _matmul.is_in_use() else "torch's, in fp32",
            "bf16 weights": build().summary,
            "keeps freed memory": f"no: {reason}" if (reason := _memory.why_not()) else "yes",
            "threads": str(torch.get_num_threads()),
            "torch": str(torch.__version__),
        }

    def caveat(self) -> str | None:
        if self.precision == "fp32":
            return None
        if _hardware.is_native(self.precision):
            unused = f"fast_path=True leaves this CPU's {self.precision} instructions unused."
            return unused if self.fast_path else None
        speed = (
            "it saves memory, at about the speed of fp32"
            if self.fast_path
            else "without the fast path, it can be many times slower than fp32"
        )
        return f"{self.precision} is emulated on this CPU: {speed}."

    @hide_from_dynamo
    def autocast(self) -> AbstractContextManager[Any]:
        return super().autocast() if _import_error else _autocast(super().autocast, self.fast_path)

    def during_backward(self) -> AbstractContextManager[Any]:
        return nullcontext() if _import_error or self.precision == "fp32" else _sums_in_fp32()

    def bf16_kernels(self) -> Bf16Kernels:
        from halfstep_cpu_bf16._build import build
        from halfstep_cpu_bf16._updates import CKernels

        library = build().library
        # The two kinds differ in a square root's last bit, so replicas must not mix them.
        everywhere = self.collectives.all_reduce(torch.tensor(float(library is not None)), "min")
        return CKernels(library) if library and everywhere else Bf16Kernels()

    def place(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> nn.Module:
        module = super().place(module, keep_fp32)
        if self.keep_freed_memory is not False:
            self._keep_memory()
        if self.ipex:
            _ipex.optimize_model(module)
        return module

    def convert(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> None:
        if self.keep_freed_memory:  # not by default, since sharding is there to save memory
            self._keep_memory()

    def _keep_memory(self) -> None:
        if self._keeping is None and not _memory.why_not():
            self._keeping = _memory.Keeping(large=bool(self.keep_freed_memory))

    def close(self) -> None:
        if self._keeping is not None:
            self._keeping.close()
        self._keeping = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_keeping": None}

    def distribute(
        self, module: nn.Module, shard: Any = False, keep_fp32: Collection[str] = ()
    ) -> Reducer:
        if self.ipex and shard:
            raise ValueError("IPEX cannot work on sharded parameters. Drop ipex=True or shard.")
        return super().distribute(module, shard, keep_fp32)

    def tune(self, module: nn.Module, optimizer: Optimizer) -> None:
        if self.ipex:
            _ipex.fuse_step(optimizer)

    def compile(self, module: nn.Module, **options: Any) -> Callable[..., Any]:
        if self.fast_path:
            try:
                from halfstep_cpu_bf16._inductor import with_widening

                options = with_widening(options)
            except (ImportError, AttributeError) as error:
                warnings.warn(
                    f"The fast path's casts cannot be compiled on torch {torch.__version__} "
                    f"({error!r}). They run between the compiled kernels instead.",
                    stacklevel=2,
                )
        return super().compile(module, **options)


@functools.cache
def _fast_path_fault() -> Exception | None:
    if _import_error:
        return _import_error
    try:
        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(64, 64, dtype=torch.bfloat16, device="cpu", requires_grad=True)
            with _autocast(functools.partial(torch.autocast, "cpu"), True):
                square @ square
    except Exception as error:
        return error
    return None
