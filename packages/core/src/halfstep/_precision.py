"""Precisions, and the ways in which people spell them."""

from typing import Literal

import torch

Precision = Literal["fp32", "bf16", "fp16", "fp8"]

# fp8 applies to converted layers only. Everything around them runs in bf16.
AUTOCAST_DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
}

_SPELLINGS: dict[Precision, tuple[str, ...]] = {
    "fp32": ("float32", "float", "f32", "32", "32-true", "no", "none", "off", "full"),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16", "16"),
    "fp8": ("float8", "float8-e4m3fn"),
}


def parse_precision(value: object) -> Precision:
    text = str(value).strip().lower().replace("_", "-")
    text = text.removeprefix("torch.").removeprefix("mixed-").removesuffix("-mixed")
    for precision, spellings in _SPELLINGS.items():
        if text == precision or text in spellings:
            return precision
    hint = " For bf16 weights, pass weights='bf16'." if text.endswith("-true") else ""
    raise ValueError(f"Unknown precision {value!r}. Choose from {', '.join(_SPELLINGS)}.{hint}")
