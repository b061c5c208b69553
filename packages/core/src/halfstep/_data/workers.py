"""Steers a private copy of the user's DataLoader, which keeps its dataset and its workers."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from halfstep._data.failures import Failure
from halfstep._data.generators import Generators, as_bytes, as_tensor
from halfstep._data.parts import LoaderParts


class Workers:
    """What lasts from pass to pass: the workers' seed and, if they persist, the workers."""

    def __init__(self, parts: LoaderParts) -> None:
        self.seed_state: bytes | None = None
        """The state of the generator from which the workers' base seed is drawn."""
        self._parts = parts
        self._persistent: DataLoader[Any] | None = None
        self._feed = _Feed()

    def draw_seed(self) -> None:
        """Draw what `iter(loader)` draws, so that all later random numbers are the usual ones."""
        loader = self._parts.loader
        if self.seed_state is None or not loader.persistent_workers:
            self.seed_state = as_bytes((loader.generator or torch.default_generator).get_state())
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def retire(self) -> None:
        """The next pass gets new workers. These stop when no pass uses them any more."""
        self._persistent, self._feed = None, _Feed()

    def start(self, indices: Iterator[Any] | None, seed: int | None) -> Iterator[Any]:
        """Load `indices`, or else the loader's own. `seed` replaces the workers' usual one."""
        loader = self._persistent
        feed = self._feed if self._parts.loader.persistent_workers else _Feed()
        feed.indices = indices or iter(())
        if loader is None:
            assert self.seed_state is not None
            generator = torch.Generator()
            if seed is None:
                generator.set_state(as_tensor(self.seed_state))
            else:
                generator.manual_seed(seed)
            loader = copy.copy(self._parts.loader)
            vars(loader).update(generator=generator, _iterator=None)
            if indices is not None:
                vars(loader)[self._parts.index_field] = feed
            self._persistent = loader if loader.persistent_workers else None
        return iter(loader)


def load_apart(parts: LoaderParts, batches: list[Any]) -> list[Any]:
    """Load these batches of indices outside any pass, with the same random numbers on all ranks.

    A dataset that is meant for workers is not touched in this process: it may open files lazily.
    """
    loader = copy.copy(parts.loader)
    workers = min(loader.num_workers, 1)
    vars(loader).update(
        {parts.index_field: [Order(each, 0, None) if workers else each for each in batches]},
        num_workers=workers,
        persistent_workers=False,
        generator=torch.Generator(),
        _iterator=None,
    )
    generators = Generators([loader.dataset, loader.collate_fn])
    before, loaded = generators.capture(), []
    try:
        generators.seed(0)
        for batch in loader:
            loaded.append(batch)
            generators.seed(0)
    except Exception as error:
        loaded += [Failure(error)] * (len(batches) - len(loaded))
    finally:
        generators.restore(before)
    return loaded


class Order:
    """Indices that, on arriving in a worker, first give it a seed and perhaps the epoch.

    Indices are the only thing that a running worker is ever sent, and it unpickles them just before
    it loads them. So no wrapper has to stand between the worker and the user's dataset.
    """

    def __init__(self, indices: Any, seed: int, epoch: int | None) -> None:
        self._arguments = (indices, seed, epoch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def seed_globals(seed: int) -> None:
    import numpy

    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # The last word keeps NumPy from giving the same numbers as Python.
    numpy.random.seed([*divmod(seed, 2**32), 1])


def _arrive(indices: Any, seed: int, epoch: int | None) -> Any:
    seed_globals(seed)
    dataset = getattr(get_worker_info(), "dataset", None)
    if epoch is not None and dataset is not None and hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return indices


class _Feed:
    """A sampler whose content is set anew for each pass."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices
