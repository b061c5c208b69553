"""What this CPU offers, and how much of it torch will really use."""

import functools
import os
import platform
from pathlib import Path

import torch

# The flags that mean arithmetic in the format itself, on x86 and on Arm.
_NATIVE_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16", "svebf16", "sve_bf16"},
    "fp16": {"avx512_fp16", "amx_fp16"},
}
# The values of oneDNN's cap that rule those instructions out. The AVX2_VNNI_2 level and plain
# AVX-512 can load 16-bit values, but they compute in fp32.
_BELOW_BF16 = {
    "SSE41",
    "AVX",
    "AVX2",
    "AVX2_VNNI",
    "AVX2_VNNI_2",
    "AVX512_CORE",
    "AVX512_CORE_VNNI",
}
_CAPS_WITHOUT = {"bf16": _BELOW_BF16, "fp16": _BELOW_BF16 | {"AVX512_CORE_BF16"}}


def is_native(precision: str) -> bool:
    """Whether torch's matmuls and convolutions get instructions for "bf16" or "fp16"."""
    return (
        bool(flags() & _NATIVE_FLAGS[precision])
        and _onednn_cap() not in _CAPS_WITHOUT[precision]
        and _onednn_serves(precision)
    )


def model() -> str:
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def instruction_level() -> str:
    level: str = torch.backends.cpu.get_cpu_capability()
    cap = _onednn_cap()
    return f"{level} (oneDNN capped at {cap})" if cap else level


def _onednn_cap() -> str:
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    return cap.upper()


def _onednn_serves(precision: str) -> bool:
    # Needed, but not enough: oneDNN also says yes where it only emulates.
    if not (torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()):
        return False
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")())


@functools.cache
def flags() -> frozenset[str]:
    if hasattr(torch.cpu, "get_capabilities"):
        return frozenset(flag for flag, on in torch.cpu.get_capabilities().items() if on is True)
    listed = _cpuinfo().get("flags") or _cpuinfo().get("Features")
    if listed:
        return frozenset(listed.split())
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return frozenset({"avx512_bf16"} if probe and probe() else ())


@functools.cache
def _cpuinfo() -> dict[str, str]:
    """The first processor's entry, which only Linux has."""
    try:
        entry = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in entry.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
