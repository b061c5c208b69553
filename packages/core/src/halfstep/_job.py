"""Everything that one Runtime has prepared."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from halfstep._data.loader import PreparedLoader
from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.scheduler import PreparedScheduler
from halfstep._protocols import Backend


@dataclass
class Job:
    """The lists are in the order of preparation, and `models` holds the user's own modules."""

    backend: Backend
    loop: LoopAdapter
    models: list[nn.Module] = field(default_factory=list)
    schedulers: list[PreparedScheduler] = field(default_factory=list)
    loaders: list[PreparedLoader] = field(default_factory=list)
    registered: dict[str, Any] = field(default_factory=dict)

    @property
    def optimizers(self) -> list[Any]:
        """The user's own."""
        return [window.optimizer for window in self.loop.engine.windows]
