"""transformers fills a cache of keys and values in training too, unless it is told not to.

A block that adds to one would be compiled anew for each layer, and cannot be run twice or replayed.
"""

import inspect
import sys
from typing import Any

from torch import nn


def skip_in_training(root: nn.Module) -> list[Any]:
    """Make `use_cache=False` the default in training mode. Returns the hooks' handles."""
    library = sys.modules.get("transformers.modeling_utils")
    models = [m for m in root.modules() if library and isinstance(m, library.PreTrainedModel)]
    return [
        model.register_forward_pre_hook(_SkipCache(arguments), with_kwargs=True)
        for model in models
        if "use_cache" in (arguments := list(inspect.signature(model.forward).parameters))
        and not any(isinstance(hook, _SkipCache) for hook in model._forward_pre_hooks.values())
    ]


def is_given(args: Any, kwargs: Any) -> bool:
    library = sys.modules.get("transformers.cache_utils")
    return library is not None and any(
        isinstance(value, library.Cache) for value in (*args, *kwargs.values())
    )


class _SkipCache:
    def __init__(self, arguments: list[str]) -> None:
        self._position = arguments.index("use_cache")

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        told = len(args) > self._position or kwargs.get("use_cache") is not None
        if told or not model.training or is_given(args, kwargs):
            return None
        return args, {**kwargs, "use_cache": False}
