"""Builds a model that takes no memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep._runtime.writes import AS_BUILT, noting_writes, start_as, stop_noting
from halfstep.backends._filling import is_ordinary, meta_twin


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules that this thread builds in the block get meta parameters, and real buffers."""
    thread = threading.get_ident()
    twins: Any = WeakTensorKeyDictionary()  # so that ties hold
    made: Any = WeakTensorKeyDictionary()
    owners: WeakSet[nn.Module] = WeakSet()

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_real = parameter.device.type != "meta"
        if not (is_ordinary(parameter) and threading.get_ident() == thread):
            return None
        owners.add(module)
        if not is_real:
            return None
        if parameter not in twins:
            twins[parameter] = meta_twin(parameter)
            start_as(twins[parameter], parameter)
            made[twins[parameter]] = None
        return twins[parameter]

    with nn.modules.module.register_module_parameter_registration_hook(replace), noting_writes():
        yield
    for twin in made:
        stop_noting(twin)
    for module in owners:  # `fully_shard` would replace them, and so lose their notes
        vars(module)[AS_BUILT] = {
            n: p for n, p in module._parameters.items() if p is not None and p in made
        }
