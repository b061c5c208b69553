"""What a checkpoint is taken of: everything that one Runtime has prepared."""

import functools
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from halfstep._checkpoint import settings
from halfstep._checkpoint.frozen import Base
from halfstep._data.loader import PreparedLoader
from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.scheduler import PreparedScheduler
from halfstep._protocols import Backend, optional


@dataclass
class Job:
    """The lists are in the order of preparation, and `models` holds the user's own modules."""

    backend: Backend
    loop: LoopAdapter
    models: list[nn.Module] = field(default_factory=list)
    schedulers: list[PreparedScheduler] = field(default_factory=list)
    loaders: list[PreparedLoader] = field(default_factory=list)
    registered: dict[str, Any] = field(default_factory=dict)
    unrestored: dict[str, object] = field(default_factory=dict)
    """What the latest load had no object for, until the run goes on."""
    as_prepared: MutableMapping[settings.Owner, settings.Settings] = field(
        default_factory=WeakKeyDictionary
    )

    @functools.cached_property
    def base(self) -> Base:
        return Base(self.backend.lazy)

    def note_settings(self, new: Iterable[settings.Owner]) -> None:
        """Call it after preparing, so that a save can tell what the run has changed since."""
        for owner in new:
            if owner not in self.as_prepared:
                self.as_prepared[owner] = settings.read(owner)
                # A model that comes later may be a copy of what the run has learned.
                if isinstance(owner, nn.Module) and not any(
                    w.updates for w in self.loop.engine.windows
                ):
                    with optional(self.backend, "during_checkpoint")():
                        self.base.note(owner.parameters())

    @property
    def optimizers(self) -> list[Any]:
        """The user's own."""
        return [window.optimizer for window in self.loop.engine.windows]
