"""One pass over a loader, dealt out in rounds of one batch per rank."""

import abc
import dataclasses
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from halfstep._data.generators import States, mix
from halfstep._data.parts import LoaderParts
from halfstep._data.randomness import PassRandomness
from halfstep._data.workers import Order, Workers
from halfstep._tree import map_leaves


@dataclasses.dataclass
class Round:
    position: int
    """How many batches of the pass all ranks together have had, this round included."""
    present: Sequence[bool]
    """Which ranks have a batch of their own. The others get a repeat."""
    last: bool = False
    bookmark: tuple[Any, States] | None = None
    """A stateful dataset's state and the private random numbers, just after this round."""
    samples: int | None = None
    """In this rank's batch, where its indices tell."""


Dealt = Iterator[tuple[Round, Any]]


@dataclasses.dataclass(eq=False)
class Pass(abc.ABC):
    parts: LoaderParts
    workers: Workers
    randomness: PassRandomness
    exchange: Callable[[Any], list[Any]]
    rank: int
    epoch: int
    number: int
    """How many passes came before this one."""
    split: bool
    """Whether each rank's source yields only that rank's batches."""
    round: Round
    """The latest that the loop has received."""
    fingerprint: int | None = None
    """Of the first batch. It shows whether a replay, or another rank, sees the same order."""
    drawn_at: int = 0
    counters: dict[str, int] = dataclasses.field(default_factory=dict)
    """As they were when the pass began."""
    given_epochs: Sequence[Any] = ()
    """What the samplers and the dataset hold, which the user may have set."""

    @abc.abstractmethod
    def deal(self) -> Dealt:
        """This rank's batches from `self.round` on."""

    def real_rows(self) -> tuple[int, list[int]] | None:
        if self.parts.splitter is None:
            return None
        return self.parts.real_rows(self.round.position // self.parts.world_size - 1)

    def is_filler(self, rank: int) -> bool:
        """Whether that rank's latest batch holds nothing but repeats."""
        rows = self.real_rows()
        return not self.round.present[rank] or bool(rows and not rows[1][rank])

    def has_filler(self) -> bool:
        rows = self.real_rows()
        return not all(self.round.present) or bool(rows and not min(rows[1]))

    def has_repeats(self) -> bool:
        rows = self.real_rows()
        return not all(self.round.present) or bool(rows and min(rows[1]) < rows[0])

    @property
    def _width(self) -> int:
        """How many batches of this rank's source make a round."""
        return 1 if self.split else self.parts.world_size

    @property
    def _to_skip(self) -> int:
        return self.round.position * self._width // self.parts.world_size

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
            warnings.warn(
                f"Epoch {self.epoch} does not replay in the order that was saved, so some samples "
                "will repeat and others be missed. The data changed, or the sampler or dataset "
                "keeps state of its own: derive its order from set_epoch or a random generator.",
                stacklevel=2,
            )
        self.fingerprint = fingerprint


def mark_last(dealt: Dealt) -> Dealt:
    current = next(dealt, None)
    while current is not None:
        following = next(dealt, None)
        current[0].last = following is None
        yield current
        current = following


def fingerprint_of(tree: Any) -> int:
    checksum = 0

    def add(leaf: Any) -> Any:
        nonlocal checksum
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            content: Any = leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        elif isinstance(leaf, (str, bytes, int, float)):
            content = ascii(leaf).encode()
        else:  # Its repr may hold an address.
            plain = hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O"
            content = leaf.tobytes() if plain else b""
        checksum = zlib.crc32(content, checksum)
        return leaf

    map_leaves(add, tree)
    return checksum
