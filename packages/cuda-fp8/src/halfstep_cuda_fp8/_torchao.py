"""torchao.float8 as an engine. It takes each scale from the tensor at hand, so it has no state."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from halfstep_cuda_fp8 import _gather
from halfstep_cuda_fp8._engines import TORCHAO, Engine


class TorchaoEngine(Engine):
    name = TORCHAO
    has_thresholds = True

    def __init__(self, recipe: str, emulate: bool) -> None:
        self.recipe = recipe
        self._emulate = emulate

    def unmet_need(self, device: torch.device) -> str | None:
        if self._emulate or torch.cuda.get_device_capability(device) >= (8, 9):
            return None
        return "It needs compute capability 8.9 or higher."

    def build(self, layer: nn.Linear | nn.LayerNorm) -> nn.Module:
        config = Float8LinearConfig.from_recipe_name(self.recipe)
        config = dataclasses.replace(config, emulate=self._emulate)
        outputs, inputs = layer.weight.shape
        return convert_to_float8_training(nn.Linear(inputs, outputs, device="meta"), config=config)

    def linear(self, kernel: nn.Module, rows: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self.lacks_compiler |= torch.is_grad_enabled()
            if torch.is_inference_mode_enabled():
                # There, torchao's row-wise tensors meet a reshape that they do not support.
                with torch.inference_mode(False), torch.no_grad():
                    return self.linear(kernel, rows)
        # Autocast has done its part, and would only round an emulated matmul's operands again.
        with torch.autocast(rows.device.type, enabled=False):
            return kernel(rows)

    def gather_in_fp8(self, weight: Tensor) -> None:
        # Row-wise scales run along the other dimension in backward, so it needs the wide weight.
        if self.recipe == "tensorwise":
            _gather.gather_in_fp8(weight)

    def compile_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """If Inductor drops casts to bf16, row-wise training with RMSNorm ends in NaN."""
        mode, settings = options.get("mode"), options.get("options") or {}
        if self.recipe != "rowwise" or options.get("backend", "inductor") != "inductor":
            return options
        if mode and not settings:  # torch.compile takes one or the other.
            from torch._inductor import list_mode_options

            mode, settings = None, list_mode_options(mode, options.get("dynamic"))
        return {**options, "mode": mode, "options": {"emulate_precision_casts": True, **settings}}
