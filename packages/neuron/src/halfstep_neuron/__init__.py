"""halfstep's backend for AWS Trainium, on either Neuron stack."""

from typing import Any

from halfstep_neuron import _stacks


def __getattr__(name: str) -> Any:
    """`NeuronBackend`, the entry point, is the class for whichever stack is installed."""
    if name != "NeuronBackend":
        raise AttributeError(f"module 'halfstep_neuron' has no attribute {name!r}")
    if _stacks.installed_stack() == "xla" and _stacks.has_module("halfstep_xla"):
        from halfstep_neuron._xla import XlaNeuronBackend

        return XlaNeuronBackend
    from halfstep_neuron._native import NativeNeuronBackend

    return NativeNeuronBackend
