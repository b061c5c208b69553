"""Finds the methods by which a model initialises its weights."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

Rule = tuple[str, Callable[[], Any]]
"""A call, and the name of the module within which it writes."""


def rules_of_layers(root: nn.Module) -> list[Rule]:
    return [
        (name, getattr(module, method))
        for name, module in _children_first(root, "")
        for method in ("reset_parameters", "_reset_parameters")
        if _arguments(module, method) == 0
    ]


def rules_of_models(root: nn.Module) -> list[Rule]:
    """Constructors call these after the layers' own: those of whole models, and then adapters'."""
    rules: list[Rule] = []
    for method in "_init_weights", "init_weights":
        rules += _of_models(root, "", method, None)
    configs = getattr(root, "peft_config", {})
    for name, module in root.named_modules():
        for adapter in configs if hasattr(module, "reset_lora_parameters") else ():
            how = configs[adapter].init_lora_weights
            rules.append((name, functools.partial(module.reset_lora_parameters, adapter, how)))
    return rules


def _of_models(module: nn.Module, name: str, method: str, apply: Any) -> Iterator[Rule]:
    """One that takes a module is applied to all below it, down to the next model that has one."""
    arguments = _arguments(module, method)
    apply = getattr(module, method) if arguments == 1 else apply
    for key, child in module.named_children():
        yield from _of_models(child, _join(name, key), method, apply)
    if apply is not None:
        yield name, functools.partial(apply, module)
    # In transformers, init_weights only applies _init_weights again, and ties weights anew.
    if arguments == 0 and not is_from_transformers(module):
        yield name, getattr(module, method)


def is_from_transformers(module: nn.Module) -> bool:
    """Such a model's `_init_weights` has the last word on each of its weights."""
    return hasattr(type(module), "post_init") and hasattr(type(module), "_init_weights")


def _arguments(module: nn.Module, method: str) -> int | None:
    """How many the method needs. Looked up on the class, as wrappers pass on other modules'."""
    if not callable(getattr(type(module), method, None)):
        return None
    parameters = inspect.signature(getattr(module, method)).parameters.values()
    return sum(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
    )


def _children_first(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        yield from _children_first(child, _join(name, key))
    yield name, module


def _join(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
