"""Pickles a call for a new process, even if that could not import the function."""

import contextlib
import functools
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file's name, and with it the source lines of tracebacks.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It knows modules only by their exact type, which some of torch's lack.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def pickle_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    call = functools.partial(fn, *args)
    names = {getattr(part, "__module__", None) for part in (call.func, *call.args)}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[n] for n in names if n and n in sys.modules and not _importable(n)]
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return dumps(call)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"fn, its arguments and the globals that it uses must pickle: {error}. "
                "Make such objects inside fn."
            ) from error


def _importable(name: str) -> bool:
    """Whether a new process would find the module. It would not find one loaded by path."""
    parts, path = name.split("."), None
    for count in range(1, len(parts) + 1):
        specs = (finder.find_spec(".".join(parts[:count]), path) for finder in sys.meta_path)
        spec = next(filter(None, specs), None)
        if spec is None:
            return False
        path = spec.submodule_search_locations or []
    return True
