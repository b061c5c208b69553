"""Shows which kernels really ran, from the profiler: it sees below every dispatch key."""

from contextlib import contextmanager

import torch

_HEAVY = ("mm", "mv", "conv", "attention", "rnn_layer")
_NARROW = {"c10::BFloat16", "c10::Half"}


@contextmanager
def heavy_kernels():
    """Yields a dict that ends up with the innermost heavy calls, under "fp32" and "16-bit"."""
    calls = {"fp32": [], "16-bit": []}
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield calls
    events = [
        event
        for event in profile.kineto_results.events()
        if event.name().startswith(("aten::", "halfstep::"))
        and any(part in event.name() for part in _HEAVY)
    ]
    events.sort(key=lambda event: (event.start_ns(), -event.end_ns()))
    for event, following in zip(events, [*events[1:], None], strict=False):
        if following is None or following.start_ns() >= event.end_ns():
            calls["16-bit" if _NARROW & set(event.dtypes()) else "fp32"].append(event.name())


@contextmanager
def only_fp32_kernels():
    with heavy_kernels() as calls:
        yield
    assert not calls["16-bit"], calls["16-bit"]
    assert calls["fp32"]


def saved_bytes(function):
    """How many bytes `function()` saves for backward."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() for storage in storages.values())


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
