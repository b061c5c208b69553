"""Runs many scenarios in one launch, since starting ranks takes longer than most of them do."""

import functools
import importlib
import tempfile
import traceback
import warnings
from contextlib import contextmanager

import pytest

import halfstep

_SKIPPED = "Skipped: "


class Scenarios(dict):
    def add(self, *cases):
        """A decorator. Each case is a list of arguments."""

        def register(function):
            for case in cases or [()]:
                labels = (getattr(each, "__name__", str(each)) for each in (function, *case))
                self["-".join(labels)] = functools.partial(function, *case)
            return function

        return register


@contextmanager
def shared_folder():
    """A temporary folder that all ranks use."""
    ranks = halfstep.Runtime("cpu-bf16", precision="fp32")
    with tempfile.TemporaryDirectory() as own:
        yield ranks.broadcast(own)
        ranks.barrier()


def fail_on_warnings():
    warnings.filterwarnings("error", category=UserWarning)
    warnings.filterwarnings("ignore", module="torch")


def run_all(module, names, set_up):
    """The traceback of each scenario that failed on this rank."""
    scenarios, failures = importlib.import_module(module).SCENARIOS, {}
    keeps_the_group_open = halfstep.Runtime("cpu-bf16", timeout=60)
    for name in names:
        try:
            set_up()
            scenarios[name]()
        except pytest.skip.Exception as reason:
            failures[name] = f"{_SKIPPED}{reason}"
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    keeps_the_group_open.close()
    return failures


def launched(request, module, ranks, set_up=lambda: None):
    """By scenario, the first failure among those that this pytest run has selected."""
    items = (item for item in request.session.items if item.module is request.module)
    chosen = {item.callspec.params.get("name") for item in items if hasattr(item, "callspec")}
    names = [name for name in module.SCENARIOS if name in chosen]
    outcomes = halfstep.launch(run_all, ranks, (module.__name__, names, set_up))
    return {name: text for failures in reversed(outcomes) for name, text in failures.items()}


def require_success(failures, name):
    if failures.get(name, "").startswith(_SKIPPED):
        pytest.skip(failures[name].removeprefix(_SKIPPED))
    if name in failures:
        pytest.fail(failures[name], pytrace=False)
