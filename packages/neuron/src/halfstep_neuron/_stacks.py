"""Tells AWS's two stacks apart, which share the name torch-neuronx, and imports neither."""

import glob
from importlib import metadata, util
from pathlib import Path
from typing import Literal

import torch

_INSTALL = (
    "Install halfstep-neuron[native] (Trn2, Trn3) or halfstep-neuron[xla] (Trn1) with AWS's Neuron "
    "package index as pip's --extra-index-url."
)


def has_module(name: str) -> bool:
    return util.find_spec(name) is not None


def version() -> str | None:
    try:
        return metadata.version("torch-neuronx")
    except metadata.PackageNotFoundError:
        return None


def installed_stack() -> Literal["native", "xla"] | None:
    if hasattr(torch, "neuron"):
        return "native"
    if has_module("libneuronxla") and has_module("torch_xla"):
        return "xla"
    return None


def why_no_stack() -> str:
    found = version()
    if found is None:
        return f"torch-neuronx is not installed. {_INSTALL}"
    release = tuple(int(part) for part in found.split(".")[:2] if part.isdigit())
    if release == (1, 0):
        return f"torch-neuronx {found} is an empty placeholder. Uninstall it. {_INSTALL}"
    if release >= (2, 10):
        return (
            f"torch-neuronx {found} did not register torch.neuron with torch {torch.__version__}. "
            "`python -m torch_neuronx.collect_env` shows why."
        )
    return (
        f"torch-neuronx {found} is the XLA stack, and lacks libneuronxla or torch-xla. {_INSTALL}"
    )


def chips() -> int:
    return len(glob.glob("/dev/neuron[0-9]*"))


def instance_type() -> str:
    try:
        return Path("/sys/devices/virtual/dmi/id/product_name").read_text().strip()
    except OSError:
        return "unknown"


def describe() -> dict[str, str]:
    return {
        "stack": installed_stack() or "none",
        "torch-neuronx": version() or "not installed",
        "chips": str(chips()),
        "instance": instance_type(),
    }
