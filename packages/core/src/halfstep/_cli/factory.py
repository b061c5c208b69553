"""Loads the `module:factory` that `audit` and `bench` take."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable

from torch import Tensor, nn

Workload = tuple[nn.Module, Callable[[nn.Module], Tensor]]

_CONTRACT = "a function that returns (model, run), where run(model) returns a loss"


def load(target: str) -> Workload:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise ValueError(f"Expected module:factory or file.py:factory, naming {_CONTRACT}.")
    sys.path.insert(0, os.getcwd())
    if source.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
        namespace = runpy.run_path(source)
    else:
        try:
            namespace = vars(importlib.import_module(source))
        except ModuleNotFoundError as error:
            raise ValueError(f"Cannot import {source!r}: {error}.") from error
    if not callable(namespace.get(name)):
        raise ValueError(f"{source} has no function {name!r}. It must be {_CONTRACT}.")
    match namespace[name]():
        case (nn.Module() as model, run) if callable(run):
            return model, run
        case other:
            raise ValueError(f"{target} returned {type(other).__name__}. It must be {_CONTRACT}.")
