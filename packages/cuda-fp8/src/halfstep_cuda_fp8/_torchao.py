"""torchao.float8 as an engine. It takes each scale from the tensor at hand, so it has no state."""

import dataclasses

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from halfstep_cuda_fp8._engines import TORCHAO, Engine


class TorchaoEngine(Engine):
    name = TORCHAO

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
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            # There, torchao's row-wise tensors meet a reshape that they do not support.
            with torch.inference_mode(False), torch.no_grad():
                return self.linear(kernel, rows)
        # Autocast has done its part, and would only round an emulated matmul's operands again.
        with torch.autocast(rows.device.type, enabled=False):
            return kernel(rows)
