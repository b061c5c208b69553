"""How models and optimizers were at `rt.prepare`, so that a save can tell what the run changed."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from halfstep._checkpoint import settings
from halfstep._checkpoint.frozen import FrozenBase
from halfstep._job import Job
from halfstep._protocols import optional


class AsPrepared:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.base = FrozenBase(job.backend.lazy)
        self.settings: WeakKeyDictionary[settings.Owner, settings.Settings] = WeakKeyDictionary()

    def note(self, new: Iterable[settings.Owner]) -> None:
        # A model that comes after an update may be a copy of what the run has learned.
        windows = self._job.loop.engine.windows
        for owner in new:
            if owner not in self.settings:
                self.settings[owner] = settings.read(owner)
                if isinstance(owner, nn.Module) and not any(each.updates for each in windows):
                    with optional(self._job.backend, "during_checkpoint")():
                        self.base.note(owner.parameters())
