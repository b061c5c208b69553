"""What a DataLoader is made of, as far as sharding and resuming need to know."""

import copy
from collections.abc import Callable
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader

from halfstep._data.generators import Generators

STOCK_SAMPLERS = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
)


class LoaderParts:
    def __init__(self, loader: DataLoader[Any], world_size: int, split: bool | None) -> None:
        self.loader = loader
        self.world_size = world_size
        self.split = split
        """The user's word on whether halfstep is to split the data between the ranks."""
        self.index_field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.samplers = _nested_samplers(getattr(loader, self.index_field))
        self.iterable = isinstance(loader.dataset, data.IterableDataset)
        self.custom_iteration = any(
            getattr(type(loader), method) is not getattr(DataLoader, method)
            for method in ("__iter__", "_get_iterator")
        )
        self.streams = self.iterable or self.custom_iteration
        """Whether batches can be had only by iterating, rather than by their indices."""
        self.stock = all(type(sampler) in STOCK_SAMPLERS for sampler in self.samplers)
        """Whether drawing indices early is known to change nothing."""
        self.stateful = (
            self.iterable
            and not loader.num_workers
            and all(hasattr(loader.dataset, name) for name in ("state_dict", "load_state_dict"))
        )
        self.orderers = [*self.samplers, *([loader.dataset] if self.streams else [])]
        self.splitter = self._find_splitter()
        """The user's sampler or dataset that already gives each rank its own part, if any."""
        self.splits = self.splitter is not None or (split is False and world_size > 1)
        self.lengths: list[int | None] = []
        """Of each rank's plain loader, when they were last compared."""
        self.first_state = self.early_dataset_state()
        self.state_was_loaded = False
        self.resumed_at: int | None = None
        """The fingerprint of the batch in mid-stream that a loaded state led to."""
        self.batch_size: int | None = getattr(self.samplers[0], "batch_size", None)
        self.batches_plainly = not self.streams and type(self.samplers[0]) is data.BatchSampler
        """Whether the order of the samples does not depend on the size of a batch."""
        sampler = self.samplers[int(self.batches_plainly)]
        self.deals_singly = (
            sampler is self.splitter and not self.streams and is_distributed(sampler)
        )
        """Whether a DistributedSampler deals samples to the ranks in turn, and pads the end."""
        self.broken_off: Any = None
        """The dealer of a stream's latest pass, while that has not run out."""
        self.out_of_order = bool(loader.num_workers) and not loader.in_order
        if world_size > 1 and self.out_of_order:
            raise ValueError(
                "in_order=False cannot be sharded, as the ranks must agree on which batch is "
                "which. Leave in_order at True."
            )

    def length(self) -> int:
        """How many rounds a pass has."""
        known = [length for length in self.lengths if length is not None]
        agreed = (max(known) if self.splits else known[0]) if len(set(known)) > 1 else None
        batches = len(self.loader) if agreed is None else agreed
        return batches if self.splits else -(-batches // self.world_size)

    def agree_on_length(self, exchange: Callable[[Any], list[Any]]) -> None:
        # To count its batches a sampler may draw random numbers, and keep what it drew.
        generators = Generators(self.samplers)
        before = generators.capture()
        length = length_of(self.loader if self.streams else _copy_of(self.samplers[0]))
        generators.restore(before)
        self.lengths = exchange(length)

    def early_dataset_state(self) -> Any:
        try:
            return self.dataset_state()
        except Exception:  # Some have none until they are read.
            return None

    def dataset_state(self) -> Any:
        dataset: Any = self.loader.dataset
        return copy.deepcopy(dataset.state_dict()) if self.stateful else None

    def load_dataset_state(self, state: Any) -> None:
        dataset: Any = self.loader.dataset
        dataset.load_state_dict(copy.deepcopy(state))
        self.state_was_loaded = True

    def _find_splitter(self) -> Any:
        for part in self.orderers if self.world_size > 1 else ():
            replicas = getattr(part, "num_replicas", 1)
            if replicas == self.world_size:
                return part
            if isinstance(replicas, int) and replicas > 1 and self.split is not False:
                raise ValueError(
                    f"The loader's {type(part).__name__} splits the data {replicas} ways, but the "
                    f"job has {self.world_size} ranks. Remove it: a prepared loader shards itself."
                )
        return None


def is_distributed(sampler: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _copy_of(sampler: Any) -> Any:
    return copy.copy(sampler) if hasattr(sampler, "__dict__") else sampler


def _nested_samplers(outer: object) -> list[Any]:
    found = [outer]
    for sampler in found:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(sampler, name, None)
            if inner is not None and not any(inner is known for known in found):
                found.append(inner)
    return found
