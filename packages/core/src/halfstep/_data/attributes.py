"""What samplers and streams hold that decides their order, other than random generators."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from halfstep._data.parts import STOCK_SAMPLERS, LoaderParts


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


class Attributes:
    """The counts that the parts change in themselves, and the lists that they shuffle in place."""

    def __init__(self, parts: LoaderParts) -> None:
        self._samplers = parts.samplers
        self._parts = parts.samplers if parts.stateful else parts.orderers
        self._counters = self._read_counters()
        self._lists = {key: [(each, list(each)) for each in own] for key, own in self._read_lists()}
        self._arrays = {key: torch.as_tensor(each).clone() for key, each in self._read_arrays()}

    def changed(self) -> dict[str, Any]:
        """A list is saved as the places that its items first had, so no sample is written."""
        now = self._read_counters()
        counters = {
            key: now[key] for key, was in self._counters.items() if now.get(key, was) != was
        }
        orders: dict[str, Tensor] = {}
        for key, array in self._read_arrays():
            if key in self._arrays and not torch.as_tensor(array).equal(self._arrays[key]):
                orders[key] = torch.as_tensor(array).clone()
        for key, lists in self._lists.items():
            live = self._live_lists(key)
            first = [id(item) for _, items in lists for item in items]
            if (ids := [id(item) for each in live for item in each]) != first:
                places = dict(zip(first, range(len(first)), strict=True))
                if len(ids) == len(first) and places.keys() == set(ids):
                    orders[key] = torch.tensor([places[each] for each in ids])
        return {"counters": counters, "orders": orders}

    def restore(self, state: Mapping[str, Any]) -> None:
        counters, orders, now = state["counters"], state["orders"], self.changed()
        for key in self._counters.keys() & {*counters, *now["counters"]}:
            self._put(key, counters.get(key, self._counters[key]))
        for key, array in self._read_arrays():
            if key in self._arrays and (key in orders or key in now["orders"]):
                values = orders.get(key, self._arrays[key]).clone()
                self._put(key, values if isinstance(array, Tensor) else values.numpy())
        for key in self._lists.keys() & {*orders, *now["orders"]}:
            first = [item for _, items in self._lists[key] for item in items]
            places = iter(orders[key].tolist() if key in orders else range(len(first)))
            for live, (_, items) in zip(self._live_lists(key), self._lists[key], strict=True):
                live[:] = [first[next(places)] for _ in items]

    def _live_lists(self, key: str) -> list[list[Any]]:
        index, _, name = key.partition(".")
        rebound = vars(self._parts[int(index)]).get(name)
        return [rebound] if type(rebound) is list else [each for each, _ in self._lists[key]]

    def _put(self, key: str, value: Any) -> None:
        index, _, name = key.partition(".")
        vars(self._parts[int(index)])[name] = value

    def _read(self) -> Iterator[tuple[str, Any, Any]]:
        for index, part in enumerate(self._parts):
            for name, value in getattr(part, "__dict__", {}).items():
                yield f"{index}.{name}", part, value

    def _read_counters(self) -> dict[str, int]:
        return {key: value for key, _, value in self._read() if type(value) is int}

    def _read_lists(self) -> Iterator[tuple[str, list[list[Any]]]]:
        for key, part, value in self._read():
            if type(value) is list and type(part) not in STOCK_SAMPLERS:
                yield key, [value]
            if isinstance(value, (list, dict)) and self._is_own_sampler(part):  # such as buckets
                inside = value.values() if isinstance(value, dict) else value
                yield f"{key}.*", [each for each in inside if type(each) is list]

    def _read_arrays(self) -> Iterator[tuple[str, Any]]:
        """Only a sampler's, since a stream's may be a whole corpus."""
        for key, part, value in self._read():
            in_numpy = type(value) is numpy.ndarray and value.dtype.kind == "i"
            of_indices = in_numpy or (type(value) is Tensor and value.dtype is torch.int64)
            if of_indices and value.ndim == 1 and self._is_own_sampler(part):
                yield key, value.copy() if in_numpy else value

    def _is_own_sampler(self, part: Any) -> bool:
        return type(part) not in STOCK_SAMPLERS and any(part is each for each in self._samplers)
