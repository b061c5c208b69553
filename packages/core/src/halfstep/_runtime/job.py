"""Everything that one Runtime has prepared."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from halfstep._data.loader import PreparedLoader
from halfstep._protocols import Backend
from halfstep._runtime.optimizer import PreparedOptimizer
from halfstep._runtime.scheduler import PreparedScheduler
from halfstep._step.stepper import Stepper


@dataclass
class Job:
    """The lists are in the order of preparation, and `models` holds the user's own modules."""

    backend: Backend
    stepper: Stepper
    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[PreparedOptimizer] = field(default_factory=list)
    schedulers: list[PreparedScheduler] = field(default_factory=list)
    loaders: list[PreparedLoader] = field(default_factory=list)
    registered: dict[str, Any] = field(default_factory=dict)
