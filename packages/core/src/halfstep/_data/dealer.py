"""What the two ways of dealing a pass to the ranks have in common."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from halfstep._data.generators import mix
from halfstep._data.parts import LoaderParts
from halfstep._data.passes import Dealt, Round
from halfstep._data.randomness import PassRandomness
from halfstep._data.workers import Order, Workers
from halfstep._errors import HalfstepError


@dataclasses.dataclass(eq=False)
class Dealer(abc.ABC):
    parts: LoaderParts
    workers: Workers
    randomness: PassRandomness
    exchange: Callable[[Any], list[Any]]
    rank: int
    epoch: int
    number: int
    """How many epochs came before this one."""
    split: bool
    """Whether each rank's source yields only that rank's batches."""
    resumed: bool = False
    offset: int = 0
    """Samples to leave out before the first batch, once the size of a round has changed."""
    fingerprint: int | None = None
    """Of the first batch. It shows whether a replay sees the same order."""
    start_state: Any = None
    """A stateful dataset's, when the pass began."""
    attributes: dict[str, Any] = dataclasses.field(
        default_factory=lambda: {"counters": {}, "orders": {}}
    )
    """What the samplers had changed in themselves, when the pass began."""
    given_epochs: Sequence[Any] = ()
    """What the samplers and the dataset hold, which the user may have set."""

    @abc.abstractmethod
    def deal(self, after: Round) -> Dealt:
        """This rank's batches, from the round after that one."""

    def look_ahead(self) -> None:
        """Mark the latest round if it is the last, where that is not done as it is dealt."""
        return

    def settle(self) -> None:
        """The loop has left the pass, so the next one is to get new random numbers."""
        self.randomness.settle()

    def _worker_seed(self) -> int:
        loader = self.parts.loader
        return mix(self.workers.seed_state, self.number if loader.persistent_workers else 0)

    def _order(self, indices: Any, seed: int) -> Order:
        loader = self.parts.loader
        if not (loader.persistent_workers and hasattr(loader.dataset, "set_epoch")):
            return Order(indices, seed, None)
        return Order(indices, seed, int(getattr(loader.dataset, "epoch", self.epoch)))

    def _check_replay(self, fingerprint: int) -> None:
        if self.fingerprint not in (None, fingerprint):
            raise HalfstepError(
                f"Epoch {self.epoch} does not begin as it did in the saved run, so to go on would "
                "repeat some samples and lose others. The data changed, or its order does not come "
                "from set_epoch or a generator that halfstep saves. To give up the rest of this "
                "epoch, call loader.set_epoch(loader.epoch + 1) after rt.load."
            )
        self.fingerprint = fingerprint


def mark_last(dealt: Dealt) -> Dealt:
    current = next(dealt, None)
    while current is not None:
        following = next(dealt, None)
        current[0].last = following is None
        yield current
        current = following
