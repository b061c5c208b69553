"""The xla backend. Importing torch_xla changes torch, so that waits until a backend is made."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module, metadata, util
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from halfstep import BackendUnavailableError, Collectives
from halfstep.backends import Bf16Kernels, EagerBackend, Reducer, SoloReducer

T = TypeVar("T")

_NARROWING_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")


def _has_tpu() -> bool:
    chosen = os.environ.get("PJRT_DEVICE")
    return chosen == "TPU" if chosen else util.find_spec("libtpu") is not None


class XlaBackend(EagerBackend):
    """With `spmd`, one process drives the host's devices, and splits each batch over them."""

    name = "xla"
    device_type = "xla"
    lazy = True
    priority = 20 if _has_tpu() else -1
    shard_options: ClassVar[Mapping[str, Any]] = {"spmd": True}

    def __init__(self, precision: object = None, *, spmd: bool = False, **options: Any) -> None:
        if options.get("ddp"):
            raise ValueError("XLA reduces gradients in a graph, without DDP. Leave ddp= out.")
        self.spmd = spmd
        self._flushes = 0
        self._has_bf16 = False
        super().__init__(precision, **options)
        self._compiles = _part("compiles").CompileWatch()

    @classmethod
    def unavailable(cls) -> str | None:
        try:
            installed = metadata.version("torch-xla")
        except metadata.PackageNotFoundError:
            return "torch-xla is not installed. Install torch==2.9.* and torch-xla==2.9.*."
        if installed.split(".")[:2] != torch.__version__.split(".")[:2]:
            return (
                f"torch-xla {installed} does not match torch {torch.__version__}. "
                "Install torch==2.9.* and torch-xla==2.9.*."
            )
        return None

    @classmethod
    def describe(cls) -> dict[str, str]:
        if cls.unavailable():
            return {}
        facts = {"torch-xla": metadata.version("torch-xla")}
        facts["PJRT_DEVICE"] = os.environ.get("PJRT_DEVICE", "unset")
        return facts | {name: os.environ[name] for name in _narrowing_variables()}

    def select_device(self) -> torch.device:
        for name in _narrowing_variables():
            raise ValueError(
                f"{name} is set, so XLA would keep fp32 weights in 16 bits and round small updates "
                "away. Unset it: halfstep's precision= does its job."
            )
        runtime = _part("runtime")
        self._hardware: str = runtime.hardware()
        if self.precision == "fp16" and self._hardware != "CPU":
            raise BackendUnavailableError(f"{self._hardware} does not train in fp16. Use bf16.")
        device, self.spmd = runtime.start(self.spmd, full_matmuls=self.precision == "fp32")
        _part("autocast").complete()
        _part("recompute").admit_torchs_checkpoint()
        return device

    def connect(self, timeout: float | None) -> Collectives:
        return _part("collectives").XlaCollectives(timeout)

    def caveat(self) -> str | None:
        if self._hardware == "CPU":
            return "XLA runs on its CPU device, which is for rehearsal. cpu-bf16 is faster."
        return None

    def place(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> nn.Module:
        self._has_bf16 |= any(p.dtype is torch.bfloat16 for p in module.parameters())
        return super().place(module, keep_fp32)

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        scatters = _part("bf16").ScattersInFp32() if self._has_bf16 else nullcontext()
        with scatters, _part("recompute").barriers():
            yield

    def during_checkpoint(self) -> AbstractContextManager[Any]:
        return _part("spmd").ShardsJoinedOnHost() if self.spmd else nullcontext()

    def check_shard(self, shard: Any) -> None:
        if shard and shard is not True:
            raise ValueError(
                "XLA splits every weight over all of the host's devices, and its compiler decides "
                f"when to gather them, so it cannot honour shard's {', '.join(shard)}. Pass "
                "shard=True, or spmd=True for a whole replica on each device."
            )
        if shard and not self.spmd:
            raise ValueError("XLA shards through SPMD. Make this backend with spmd=True.")

    def distribute(
        self, module: nn.Module, shard: Any = False, keep_fp32: Collection[str] = ()
    ) -> Reducer:
        self.check_shard(shard)
        if shard:
            _part("spmd").shard_parameters(module)
        if self.collectives.world_size == 1:
            return SoloReducer()
        return _part("collectives").XlaReducer(module, self.collectives, self.device)

    def compile(self, module: nn.Module, **options: Any) -> Callable[..., Any]:
        if options:
            raise ValueError("XLA compiles each step by itself, and takes no compile options.")
        return module

    def checkpoint(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return _part("recompute").checkpoint(function, args, kwargs)

    def bf16_kernels(self) -> Bf16Kernels:
        return _part("bf16").XlaKernels(lazy=True)

    def transfer(self, tensor: Tensor) -> Tensor:
        self._compiles.note_shape(tensor.shape)
        moved = tensor.to(self.device)
        return _part("spmd").split_batch(moved) if self.spmd else moved

    def prefetch(self, batches: Iterator[T], move: Callable[[T], T]) -> Iterator[T]:
        """No thread moves ahead: its half-made tensors would slip into this thread's graphs."""
        for batch in batches:
            flushes = self._flushes
            yield move(batch)
            if self._flushes == flushes:  # an evaluation loop has no step to cut its graph
                self.flush()

    def flush(self, wait: bool = False) -> None:
        _part("runtime").flush(wait)
        self._flushes += 1
        self._compiles.note_flush()

    def read_later(self, tensor: Tensor) -> Callable[[], list[float]]:
        """XLA has no asynchronous copy, but a read after the next flush cuts no graph."""
        return tensor.tolist

    def compile_count(self) -> int:
        return _part("compiles").compile_count()

    def seed(self, seed: int) -> None:
        _part("runtime").set_rng_state(seed)

    def state_dict(self) -> dict[str, Any]:
        return {"xla_rng": _part("runtime").get_rng_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "xla_rng" in state:
            self.seed(state["xla_rng"])


def _narrowing_variables() -> list[str]:
    return [name for name in _NARROWING_VARIABLES if os.environ.get(name, "0") not in ("", "0")]


@functools.cache
def _part(name: str) -> ModuleType:
    """One of the modules of this package that import torch_xla."""
    try:
        return import_module(f"halfstep_xla._{name}")
    except (Exception, SystemExit) as error:
        raise BackendUnavailableError(f"torch-xla failed to import: {error!r}") from error
