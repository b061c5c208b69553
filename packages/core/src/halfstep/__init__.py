"""One plain PyTorch training loop, right and fast in bf16, fp16 or fp8."""

import importlib
from typing import TYPE_CHECKING, Any

from halfstep._divergence.error import DivergenceError
from halfstep._errors import (
    BackendNotFoundError,
    BackendUnavailableError,
    CheckpointError,
    HalfstepError,
)
from halfstep._protocols import Backend, Collectives, Scaler
from halfstep.backends._registry import get_backend, list_backends

if TYPE_CHECKING:
    from halfstep._audit import AuditReport, audit
    from halfstep._data.loader import PreparedLoader
    from halfstep._loop.scheduler import PreparedScheduler
    from halfstep._loss.linear import linear_cross_entropy
    from halfstep._ranks.launch import launch
    from halfstep._runtime.empty import empty_weights
    from halfstep._runtime.optimizer import PreparedOptimizer
    from halfstep._runtime.runtime import Runtime
    from halfstep._step.verdict import StepResult

    __version__: str

__all__ = [
    "AuditReport",
    "Backend",
    "BackendNotFoundError",
    "BackendUnavailableError",
    "CheckpointError",
    "Collectives",
    "DivergenceError",
    "HalfstepError",
    "PreparedLoader",
    "PreparedOptimizer",
    "PreparedScheduler",
    "Runtime",
    "Scaler",
    "StepResult",
    "audit",
    "empty_weights",
    "get_backend",
    "launch",
    "linear_cross_entropy",
    "list_backends",
]

_ON_DEMAND = {
    "AuditReport": "_audit",
    "PreparedLoader": "_data.loader",
    "PreparedOptimizer": "_runtime.optimizer",
    "PreparedScheduler": "_loop.scheduler",
    "Runtime": "_runtime.runtime",
    "StepResult": "_step.verdict",
    "audit": "_audit",
    "empty_weights": "_runtime.empty",
    "launch": "_ranks.launch",
    "linear_cross_entropy": "_loss.linear",
}


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in _ON_DEMAND:
            module = importlib.import_module(f"halfstep.{_ON_DEMAND[name]}")
            return globals().setdefault(name, getattr(module, name))
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("halfstep")
        raise AttributeError(f"module 'halfstep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
