from .distributed import checkpoint
from .module import LayerNorm, Linear
from .quantization import (
    autocast,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)

__all__ = [
    "LayerNorm",
    "Linear",
    "autocast",
    "checkpoint",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
]
