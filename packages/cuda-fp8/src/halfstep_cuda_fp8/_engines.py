"""What an fp8 library provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

TORCHAO = "torchao"
TRANSFORMER_ENGINE = "transformer-engine"


class Engine(ABC):
    """One library with one recipe. Its kernels hold the scales, so copies of a model share it."""

    name: str
    recipe: str
    alignment = 16
    """What a matmul's token count and both widths must be multiples of."""
    has_layernorm = False
    has_scales = False
    """Whether scales carry over from one step to the next."""
    has_thresholds = False
    """Whether `pays` was measured on this library, and so may choose layers."""
    lacks_compiler = False
    """Whether a layer has trained uncompiled, though this library needs the compiler for speed."""

    def pays(self, inputs: int, outputs: int) -> bool:
        """Whether a Linear is large enough to beat bf16, by torchao's measurements on an H100."""
        if self.recipe == "rowwise":
            return outputs > 2048 and inputs > (1024 if outputs > 4096 else 2048)
        return outputs > 1024 or inputs > 4096

    @abstractmethod
    def unmet_need(self, device: torch.device) -> str | None:
        """A sentence on what the recipe needs, if the GPU lacks it."""

    @abstractmethod
    def build(self, layer: nn.Linear | nn.LayerNorm) -> nn.Module:
        """The library's counterpart of the layer, with its parameters on the meta device."""

    @abstractmethod
    def linear(self, kernel: nn.Module, rows: Tensor) -> Tensor:
        """Apply a Linear's kernel to an aligned 16-bit matrix."""

    def note_sharding(self, kernel: nn.Module) -> None:  # noqa: B027
        """Tell the kernel that FSDP2 gathers its parameters."""

    def gather_in_fp8(self, weight: Tensor) -> None:  # noqa: B027
        """Have FSDP2 send this sharded weight in fp8, if the recipe can."""

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def during_backward(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def compile_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """`torch.compile`'s arguments, with whatever the recipe needs."""
        return options

    def checkpoint(self, function: Callable[..., Any], *args: Any) -> Any:
        """Recompute with the forward's scales. Only for an engine that `has_scales`."""
        raise NotImplementedError

    def get_scales(self, kernel: nn.Module) -> dict[str, Tensor]:
        return {}

    def set_scales(self, kernel: nn.Module, scales: Mapping[str, Tensor]) -> bool:
        """Load what `get_scales` gave. If it does not fit, change nothing and return False."""
        return not scales

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        return self
