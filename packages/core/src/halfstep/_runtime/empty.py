"""Builds a model that takes no memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep.backends._filling import is_ordinary, meta_twin


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules that this thread builds in the block get meta parameters, and real buffers."""
    thread = threading.get_ident()
    twins: Any = WeakTensorKeyDictionary()  # so that ties hold

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or not is_ordinary(parameter) or threading.get_ident() != thread:
            return None
        return twins.setdefault(parameter, meta_twin(parameter))

    with nn.modules.module.register_module_parameter_registration_hook(replace):
        yield
