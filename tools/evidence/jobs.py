"""What runs in each process. A job yields messages, and its errors become one too."""

import faulthandler
import functools
import io
import json
import logging
import os
import platform
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata, util
from typing import Any

from tools.evidence.plan import SIZES

Messages = Iterator[dict[str, Any]]
_LIBRARIES = ("torch", "triton", "torchao", "transformer_engine", "torch-xla", "torch-neuronx")
_LIBRARIES += ("accelerate", "lightning-fabric", "pytorch-lightning", "lightning", "pytest")
_LIBRARIES += ("transformers", "trl")
_RUNTIMES_OWN = {"weights", "compile", "fuse_loss", "channels_last", "graphs"}
_PEERS = {"Accelerate": "accelerate", "Fabric": "lightning_fabric"}
_PEERS |= dict.fromkeys(("SFTTrainer", "halfstep's SFTTrainer"), "trl")


def machine(backend: str) -> Messages:
    versions = {"Python": platform.python_version(), "platform": platform.platform()}
    ours = sorted(
        {d.name for d in metadata.distributions() if (d.name or "").startswith("halfstep")}
    )
    for name in (*ours, *_LIBRARIES):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    yield {"versions": versions}

    import torch

    import halfstep

    made = halfstep.get_backend(backend)
    properties = getattr(_device_module(made), "get_device_properties", None)
    yield {
        "versions": {
            "halfstep is from": os.path.dirname(halfstep.__file__),
            "device": str(made.device),
            "host threads": str(torch.get_num_threads()),
            **made.describe(),
        },
        "name": made.name,
        "on_cpu": made.device.type == "cpu",
        "lazy": made.lazy,
        "memory": getattr(properties(made.device), "total_memory", 0) if properties else 0,
    }


def conformance(backend: str, options: dict[str, Any]) -> Messages:
    from halfstep import BackendNotFoundError, BackendUnavailableError
    from halfstep._cli.options import make_backend
    from halfstep.testing import run_checks
    from halfstep.testing._checks import CHECKS

    make = functools.partial(make_backend, backend, list(options.items()))
    try:
        make()
    except (BackendNotFoundError, BackendUnavailableError) as reason:
        yield {"absent": str(reason)}
        return
    for check in CHECKS:
        yield {"running": check}
        for result in run_checks(make, [check]):
            name = f"{check}, {result.precision}"
            yield {"name": name, "status": result.status, "detail": result.detail}
    yield {"done": True}


def tests(path: str) -> Messages:
    if not util.find_spec("pytest"):
        yield {"absent": "pytest is not installed."}
        return
    import pytest

    class Teller:
        def pytest_runtest_logstart(self, nodeid: str) -> None:
            _tell({"running": nodeid.partition("::")[2]})

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                detail = report.longrepr[2] if report.skipped else report.longreprtext
                name = report.nodeid.partition("::")[2]
                _tell({"name": name, "status": report.outcome, "detail": str(detail)})

    # The root's conftest.py needs Hypothesis, and other packages' plugins may need anything.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    flags = ["--noconftest", "-p", "no:cacheprovider", "-q", "--tb=short", "-m", "gpu"]
    code = pytest.main([*flags, path], plugins=[Teller()])
    yield {"done": True} if code in (0, 1) else {"error": f"pytest exited with {int(code)}"}


def contender(
    backend: str, loop: str, options: dict[str, Any], size: str, model: str, batch: list[int]
) -> Messages:
    """It waits for a line on stdin before its first step, and before each turn."""
    for library in _PEERS.get(loop), model and "transformers":
        if library and not util.find_spec(library):
            yield {"absent": f"{library} is not installed."}
            return
    import torch
    import torch._dynamo

    import halfstep
    from tools.benchmarks.contenders import LOOPS, peak_bytes, take_turn
    from tools.benchmarks.race_models import build
    from tools.evidence.llama import Llama

    shape = SIZES[size]
    ours = {key: options[key] for key in options.keys() - _RUNTIMES_OWN}
    try:
        made = halfstep.get_backend(backend, **ours)
    except (halfstep.BackendNotFoundError, halfstep.BackendUnavailableError, ValueError) as reason:
        yield {"absent": str(reason)}
        return
    if not hasattr(made, "graph_recorder"):
        options.pop("graphs", None)
    if made.lazy and "compile" in options:
        yield {"absent": "this device compiles every step."}
        return
    yield {}

    logger = logging.getLogger("halfstep")
    logger.addHandler(logging.StreamHandler(notices := io.StringIO()))
    logger.setLevel(logging.INFO)  # such as how many layers are in fp8
    input()
    started = time.perf_counter()
    torch.manual_seed(0)
    with torch.device("cpu" if made.lazy else made.device):  # The host would take many seconds.
        if model:
            network, inputs = build(model, tuple(batch), small=size == "small")
        else:
            tokens = torch.randint(shape.vocabulary, (2, *batch), device="cpu")
            network, inputs = Llama(shape), {"input_ids": tokens[0], "labels": tokens[1]}
    inputs = {name: tensor.to(made.device) for name, tensor in inputs.items()}
    parameters = sum(parameter.numel() for parameter in network.parameters())
    step = LOOPS[loop](network, inputs, backend, **options)
    take_turn(step, made, 1)
    module = _device_module(made)
    # Between its turns, the others need the memory that its activations have taken.
    make_room = getattr(module, "empty_cache", lambda: None)
    make_room()
    seconds, note = time.perf_counter() - started, notices.getvalue().strip()
    yield {"parameters": parameters, "seconds": seconds, "note": note}

    while True:
        input()
        take_turn(step, made, 2)  # which gets that memory back
        waits = _count_waits(step, made, compiled="compile" in options)
        made.flush(wait=True)
        getattr(module, "reset_peak_memory_stats", lambda: None)()
        started = time.perf_counter()
        loss = take_turn(step, made, shape.steps)
        seconds = (time.perf_counter() - started) / shape.steps
        make_room()
        peak = peak_bytes(made.device)
        yield {"seconds": seconds, "peak": peak, "waits": waits, "loss": loss.item()}


def _count_waits(step: Callable[[], object], backend: Any, compiled: bool) -> list[str] | None:
    """Where the host waits in a step, or None if there is no queue or no way to tell."""
    from halfstep.testing._waits import Waits

    if set_mode := getattr(_device_module(backend), "set_sync_debug_mode", None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            set_mode("warn")
            step()
            set_mode("default")
        waits = [each for each in caught if "called a synchroniz" in str(each.message)]
        return [f"{os.path.basename(each.filename)}:{each.lineno}" for each in waits]
    if backend.device.type == "cpu" or compiled:  # `Waits` would make it compile again.
        return None
    with Waits(on_host=False) as counted:
        step()
    return ["a read"] * counted.reads


def _device_module(backend: Any) -> Any:
    import torch

    return getattr(torch, backend.device.type, None)


def _tell(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=_channel, flush=True)


if __name__ == "__main__":
    _channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable(os.dup(2))
    if os.name == "posix":
        faulthandler.register(signal.SIGTERM, os.dup(2), all_threads=False, chain=True)
    try:
        for each in globals()[sys.argv[1]](**json.loads(sys.argv[2])):
            _tell(each)
    except Exception as error:
        traceback.print_exc()
        _tell({"error": f"{type(error).__name__}: {error}".splitlines()[0]})
