"""What a DataLoader is made of, as far as sharding and resuming need to know."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader

from halfstep._data.generators import Generators
from halfstep._errors import warn
from halfstep._ranks.exchange import by_rank

_STOCK_SAMPLERS = (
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
        self.stock = all(type(sampler) in _STOCK_SAMPLERS for sampler in self.samplers)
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
        self._length_was_asked = False
        self.first_state = self.early_dataset_state()
        self.state_was_loaded = False
        self.resumed_at: int | None = None
        """The fingerprint of the batch in mid-stream that a loaded state led to."""
        self.batch_size: int | None = getattr(self.samplers[0], "batch_size", None)
        if world_size > 1 and loader.num_workers and not loader.in_order:
            raise ValueError(
                "in_order=False cannot be sharded, as the ranks must agree on which batch is "
                "which. Leave in_order at True."
            )

    def length(self) -> int:
        """How many rounds a pass has."""
        self._length_was_asked = True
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
        reports = exchange((length, self._length_was_asked and not self.lengths))
        self.lengths = [length for length, _ in reports]
        if len(set(self.lengths)) > 1 and any(asked for _, asked in reports) and not self.splits:
            warn(
                f"The sampler's length is {by_rank(self.lengths)}, so len(loader) has differed "
                "between the ranks. From now on it follows rank 0, whose order they share. If it "
                "sizes a schedule, use rt.broadcast(len(loader))."
            )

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

    def real_rows(self, round_index: int) -> tuple[int, list[int]] | None:
        """Under a DistributedSampler, a round's batch size and each rank's rows before padding."""
        batchers, sampler = self.samplers[:-1], self.samplers[-1]
        known = [data.BatchSampler.__iter__] * len(batchers) + [data.DistributedSampler.__iter__]
        found = [getattr(type(part), "__iter__", None) for part in self.samplers]
        if sampler is not self.splitter or found != known:
            return None
        size = self.batch_size or 1
        first, total = round_index * size, len(sampler.dataset)
        size = min(size, len(sampler) - first)
        owned = (len(range(rank, total, self.world_size)) for rank in range(self.world_size))
        return size, [max(0, min(size, count - first)) for count in owned]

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


class EpochSetter:
    """Calls `set_epoch` on the loader's parts, except where the user just has."""

    def __init__(self, parts: LoaderParts) -> None:
        candidates = (*parts.samplers, parts.loader.dataset, parts.loader)
        self._parts: list[Any] = [part for part in candidates if hasattr(part, "set_epoch")]
        self._given: list[int | None] = [0] * len(self._parts)

    def give(self, epoch: int, resumed: Sequence[int | None]) -> list[int | None]:
        """Returns the epochs that the parts then hold. `resumed` is such a list, or empty."""
        wanted = resumed if len(resumed) == len(self._parts) else [None] * len(self._parts)
        for part, held, given, want in zip(
            self._parts, self._held(), self._given, wanted, strict=True
        ):
            if held is None or held == given or held < 0:
                part.set_epoch(epoch if want is None else want)
        self.take_control()
        return self._given

    def take_control(self) -> None:
        self._given = self._held()

    def _held(self) -> list[int | None]:
        epochs = (getattr(part, "epoch", None) for part in self._parts)
        return [epoch if isinstance(epoch, int) else None for epoch in epochs]


class Counters:
    """The integers that samplers and streams change in themselves, such as a count of epochs."""

    def __init__(self, parts: LoaderParts) -> None:
        self._parts = parts.samplers if parts.stateful else parts.orderers
        self._initial = self._read()

    def changed(self) -> dict[str, int]:
        now = self._read()
        return {key: now[key] for key, was in self._initial.items() if now.get(key, was) != was}

    def restore(self, changed: Mapping[str, int]) -> None:
        for key in self._initial.keys() & {*changed, *self.changed()}:
            index, _, name = key.partition(".")
            vars(self._parts[int(index)])[name] = changed.get(key, self._initial[key])

    def _read(self) -> dict[str, int]:
        return {
            f"{index}.{name}": value
            for index, part in enumerate(self._parts)
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) is int
        }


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
