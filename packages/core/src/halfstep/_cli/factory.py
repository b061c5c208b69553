"""Loads the `module:factory` that `audit` and `bench` take."""

import contextlib
import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from halfstep._audit.sandbox import require_loss
from halfstep._errors import HalfstepError

Workload = tuple[nn.Module, Callable[[nn.Module], Tensor]]

_CONTRACT = "a function that returns (model, run), where run(model) returns a loss"
_NOT_THE_USERS = {"halfstep", "torch", *sys.stdlib_module_names}


@contextlib.contextmanager
def loaded(target: str) -> Iterator[Workload]:
    """The workload. An error of the user's code, here or in the block, becomes one line."""
    try:
        yield _load(target)
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        if packages[-1] == "halfstep" and isinstance(error, (HalfstepError, ValueError)):
            raise
        lines = zip(traceback.extract_tb(error.__traceback__), packages, strict=True)
        theirs = [line for line, package in lines if package not in _NOT_THE_USERS]
        where = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{target} failed{where} with {cause}") from error


def _load(target: str) -> Workload:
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
            return model, lambda model: require_loss(run(model))
        case other:
            raise ValueError(f"{target} returned {type(other).__name__}. It must be {_CONTRACT}.")
