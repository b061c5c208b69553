"""Leads from a loss back to the batches that it came from.

A prepared model marks its outputs' autograd nodes with what it was given. No tensor is changed or
kept alive for that.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._data.draws import Draws
from halfstep._data.passes import Batch
from halfstep._step.backward_hooks import nodes_behind
from halfstep._tree import map_leaves, tensors_in


class Origin(NamedTuple):
    """What one call of a prepared model was given."""

    batches: frozenset[Batch] = frozenset()
    unknown: bool = True
    """Whether some of it is from no loader, as a transformed batch is."""
    rows_left: bool = False
    """Whether it was a slice that ends before its batch does."""
    first_input: object = None
    """Equal for calls on the same tensor."""


Calls = dict[Any, Origin]
"""By the autograd node of each output."""


class Origins:
    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._names: Any = WeakIdKeyDictionary()

    def note_call(self, inputs: Any, outputs: Any, evaluating: bool) -> None:
        """A prepared model has run. `evaluating` says that it trains, but not in this call."""
        draws, origin = self._draws, self._origin_of(inputs)
        for tensor in tensors_in(outputs):
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[self] = origin
            elif len(origin.batches) == 1 and not (tensor.requires_grad or origin.unknown):
                draws.adopt(tensor, *origin.batches)  # a frozen model's features stand for it
        if origin.batches:
            draws.use(max(origin.batches, key=lambda each: each.drawn_at))
        latest = draws.in_use
        if evaluating and latest and (origin.batches or not draws.loop_is_over):
            for batch in origin.batches or [latest]:
                batch.evaluated = batch.of.evaluated = True
            if not (origin.batches or latest.of.source.trains):
                latest.of.unplaced = int(bool(latest.of.older_than(latest)))

    def behind(self, tensors: Iterable[Tensor]) -> Calls:
        nodes = nodes_behind(tensors, stop=lambda node: self in node.metadata)
        return {node: node.metadata[self] for node in nodes if self in node.metadata}

    def _origin_of(self, inputs: Any) -> Origin:
        batches: set[Batch] = set()
        tensors: list[Tensor] = []
        rows_left: list[bool] = []

        def look_up(leaf: Any) -> Any:
            base = leaf._base if isinstance(leaf, Tensor) else None
            if batch := self._draws.owner_of(leaf) or self._draws.owner_of(base):
                batches.add(batch)
                rows_left.append(base is not None and _ends_early(leaf, base))
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
            return leaf

        map_leaves(look_up, inputs)
        if batches:
            return Origin(frozenset(batches), False, all(rows_left))
        if earlier := [*self.behind(tensors).values()]:
            batches.update(*(each.batches for each in earlier))
            unknown = any(each.unknown for each in earlier)
            return earlier[0]._replace(batches=frozenset(batches), unknown=unknown)
        if not tensors:
            return Origin()
        whole = tensors[0] if tensors[0]._base is None else tensors[0]._base
        offset = 0 if whole is tensors[0] else tensors[0].storage_offset()
        return Origin(first_input=(self._names.setdefault(whole, object()), offset))


def _ends_early(view: Tensor, base: Tensor) -> bool:
    if not (base.ndim and view.numel()) or view.is_nested:
        return False
    reach = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    last_row = base.storage_offset() + (len(base) - 1) * base.stride(0)
    return view.storage_offset() + reach < last_row
