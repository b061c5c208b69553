"""What prepared loaders have yielded, and which of their batches a loss came from.

A prepared model marks its outputs with the batches whose tensors it was given, so autograd's graph
leads from a loss back to them. No tensor is changed or kept alive for that.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._step.backward import nodes_behind
from halfstep._tree import map_leaves, tensors_in


@dataclass(eq=False)
class Source:
    """One prepared loader."""

    closes_windows: bool = True
    trains: bool = False
    """Whether a loss has come from one of its passes while that was running."""
    drawn_ahead: bool = False
    """Whether a loss has come from a batch that was no longer its newest."""


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. Times are counts of all loaders' batches."""

    source: Source
    began_at: int
    resumed: bool = False
    first_drawn_at: int = 0
    drawn_at: int = 0
    drawn: int = 0
    running: bool = True
    complete: bool = False
    """Whether its last batch has been drawn."""
    fillers: set[int] = field(default_factory=set)
    uneven: set[int] = field(default_factory=set)
    """The batches in whose rounds any rank has a filler."""
    trained: bool = False
    """Whether a loss came from it while it was running."""
    stepped: bool = False
    """Once it has ended, whether the loop stepped in the course of it."""
    outlived: bool = False
    """Whether its epoch is over because another loader ran out, as under `zip`."""
    epoch_ended_at: int | None = None
    """When a pass that the loop trained with last ran out beside it."""
    evaluated: int | None = None
    """The latest batch that a model was evaluated on."""

    @property
    def newest(self) -> "Batch":
        return Batch(self, self.drawn - 1, self.drawn_at)


class Batch(NamedTuple):
    of: Pass
    number: int
    drawn_at: int

    @property
    def last(self) -> bool:
        return self.of.complete and self.number == self.of.drawn - 1

    @property
    def filler(self) -> bool:
        return self.number in self.of.fillers

    @property
    def uneven(self) -> bool:
        return self.number in self.of.uneven

    @property
    def evaluated(self) -> bool:
        return self.of.evaluated == self.number


class Origin(NamedTuple):
    batches: frozenset[Batch] = frozenset()
    unknown: bool = True
    """Whether some model was given tensors that no loader yielded, such as transformed ones."""


class Batches:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        """In the order of preparation."""
        self.running: list[Pass] = []
        self.time = 0
        self.exhausted_at = -1
        """When a loader last ran out."""
        self.ended: dict[Source, Pass] = {}
        """Each loader's latest pass that was drawn to its end."""
        self._owners: Any = WeakIdKeyDictionary()
        self._mark: object | None = None

    def begin(self, source: Source, resumed: bool) -> Pass:
        self.running.append(Pass(source, self.time, resumed))
        return self.running[-1]

    def draw(self, current: Pass, contents: Any, last: bool, filler: bool, uneven: bool) -> Any:
        """Note a batch, and return it with tensors that no other batch has."""
        self.time += 1
        current.drawn, current.drawn_at, current.complete = current.drawn + 1, self.time, last
        current.first_drawn_at, current.outlived = current.first_drawn_at or self.time, False
        batch = current.newest
        if filler:
            current.fillers.add(batch.number)
        if uneven:
            current.uneven.add(batch.number)

        def register(leaf: Any) -> Any:
            if _can_be_a_batch(leaf):
                self._owners[leaf] = batch
            return leaf

        return map_leaves(register, _with_own_tensors(contents))

    def end(self, current: Pass, exhausted: bool) -> None:
        if exhausted:
            self.exhausted_at = self.time
            for other in self.running:
                if other.source is not current.source:
                    other.outlived |= self._are_zipped(current, other)
                    if current.stepped or current.resumed:
                        other.epoch_ended_at = self.time
        else:
            current.outlived |= current.epoch_ended_at == self.time
        current.running = False
        self.running.remove(current)
        if current.complete:
            self.ended[current.source] = current

    def _are_zipped(self, exhausted: Pass, other: Pass) -> bool:
        """`zip` opens all its loaders before it draws, and draws in the order that it opened."""
        opened_later = self.running.index(other) > self.running.index(exhausted)
        drawn_later = not other.drawn or 0 < exhausted.first_drawn_at < other.first_drawn_at
        return other.began_at == exhausted.began_at and opened_later == drawn_later

    def forget(self, source: Source) -> None:
        self.sources.remove(source)
        for current in [each for each in self.running if each.source is source]:
            self.end(current, exhausted=False)
        self.ended.pop(source, None)

    def note_call(self, inputs: Any, outputs: Any, evaluating: bool) -> None:
        """A prepared model has run. `evaluating` says that it trains, but not in this call."""
        self._mark = self._mark or object()
        given: set[Batch] = set()
        map_leaves(lambda leaf: self._look_up(leaf, given), inputs)
        origin = Origin(frozenset(given), False) if given else self.behind(tensors_in(inputs))
        for tensor in tensors_in(outputs):
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[self._mark] = origin
            elif len(given) == 1 and not tensor.requires_grad:
                (self._owners[tensor],) = given  # a frozen model's features stand for the batch
        if evaluating:
            latest = [each.newest for each in self.running if each.drawn_at == self.time]
            for batch in given or latest:
                batch.of.evaluated = batch.number

    def note_loss(self, batches: Iterable[Batch]) -> None:
        for current, number, _ in batches:
            if current.running:
                current.trained = current.source.trains = True
            if number < current.drawn - 1 or not current.running:
                current.source.drawn_ahead = True

    def behind(self, tensors: Iterable[Tensor]) -> Origin:
        if (mark := self._mark) is None:
            return Origin()
        nodes = nodes_behind(tensors, stop=lambda node: mark in node.metadata)
        origins = [node.metadata[mark] for node in nodes if mark in node.metadata]
        batches = frozenset(batch for origin in origins for batch in origin.batches)
        return Origin(batches, not origins or any(origin.unknown for origin in origins))

    def _look_up(self, leaf: Any, found: set[Batch]) -> Any:
        if _can_be_a_batch(leaf):
            base = leaf._base if isinstance(leaf, Tensor) else None
            batch = self._owners.get(leaf) or (None if base is None else self._owners.get(base))
            if batch is not None and batch.of.source in self.sources:
                found.add(batch)
        return leaf


def _with_own_tensors(tree: Any) -> Any:
    """A dataset may yield one tensor twice, or views of one. The user's own classes stay as is."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_own_tensors, tree))
    if type(tree) is dict:
        return {key: _with_own_tensors(value) for key, value in tree.items()}
    plain = type(tree) is Tensor and not tree.requires_grad and not vars(tree)
    return tree.detach() if plain else tree


def _can_be_a_batch(leaf: Any) -> bool:
    """A tensor, or an object that moves like one, as a batch of graphs does."""
    return isinstance(leaf, Tensor) or bool(type(leaf).__weakrefoffset__ and hasattr(leaf, "to"))
