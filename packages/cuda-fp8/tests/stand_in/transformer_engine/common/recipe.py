from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum


class Format(Enum):
    E4M3 = 1
    E5M2 = 2
    HYBRID = 3


class Recipe:
    def __post_init__(self):
        assert self.fp8_format in (Format.E4M3, Format.HYBRID), "Unsupported FP8 format."


@dataclass
class DelayedScaling(Recipe):
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable = "max"
    reduce_amax: bool = True


@dataclass
class Float8CurrentScaling(Recipe):
    fp8_format: Format = Format.HYBRID


@dataclass
class Float8BlockScaling(Recipe):
    fp8_format: Format = Format.E4M3


@dataclass
class MXFP8BlockScaling(Recipe):
    margin: int = 0
    fp8_format: Format = Format.E4M3


@dataclass
class NVFP4BlockScaling(Recipe):
    fp8_format: Format = Format.E4M3
