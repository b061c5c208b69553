"""The record that a job's loaders and its loop share: what was drawn, and what became of it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._data.generators import Generators, States
from halfstep._data.passes import Batch, Pass, Source
from halfstep._tree import map_leaves, renewed


class Draws:
    """Times are counts of all loaders' batches."""

    def __init__(
        self, on_run_out: Callable[[Pass], None] = lambda _: None, several_ranks: bool = False
    ) -> None:
        self._on_run_out, self.several_ranks = on_run_out, several_ranks
        self.sources: list[Source] = []
        """In the order of preparation."""
        self.running: list[Pass] = []
        self.ended: dict[Source, Pass] = {}
        """Each loader's latest pass that is over."""
        self.time = self._opened = 0
        self.in_use: Batch | None = None
        """The batch that was drawn, or given to a model, last."""
        self.loop_is_over = False
        """Whether that batch's pass has ended since."""
        self.has_optimizer = False
        self.stepped_at: int | None = None
        self.just_loaded = False
        """From a load until the next loss."""
        self._epoch_ended_at = -1
        self._before_looks: States | None = None
        self._looked_at: set[Source] = set()
        self._owners: Any = WeakIdKeyDictionary()

    def begin(self, current: Pass, from_load: bool) -> None:
        """`from_load` says that no pass has moved the loader since its state was loaded."""
        if self.just_loaded:
            self._take_back_looks(current, from_load)
        current.began_at, current.opened_before = self.time, current.source.opened
        current.source.opened += 1
        current.serial = self._opened = self._opened + 1
        self.running.append(current)

    def draw(self, batch: Batch, contents: Any) -> Any:
        """Note a batch, and return it with tensors that no other batch has."""
        self.time = batch.drawn_at = self.time + 1
        self.use(batch)
        batch.of.take(batch)
        for each in self.running:
            if each is batch.of or each.outlived_by is batch.of.source:
                each.outlived_by = None
        contents = renewed(_alias, contents)
        map_leaves(lambda leaf: self.adopt(leaf, batch), contents)
        return contents

    def use(self, batch: Batch) -> None:
        self.in_use, self.loop_is_over = batch, False

    def end(self, current: Pass) -> None:
        self.running.remove(current)
        current.running = False
        current.stepped = self.stepped_during(current)
        if current.drawn:
            self.ended[current.source] = current
        self.loop_is_over |= self.in_use is not None and self.in_use.of is current
        if not current.exhausted:
            if self._epoch_ended_at == self.time:  # It was dropped along with that epoch.
                current.outlived_by = current.source
            return
        current.source.skips |= current.trained and current.untrained() and not current.source.ahead
        if current.stepped or current.resumed:
            self._epoch_ended_at = self.time
        partners = [each for each in self.running if each.is_zipped_with(current)]
        for each in partners:
            each.outlived_by = current.source
        for each in current, *partners:
            self._on_run_out(each)

    def stepped_during(self, current: Pass) -> bool:
        return self.stepped_at is not None and self.stepped_at > current.began_at

    def forget(self, source: Source) -> None:
        self.sources.remove(source)
        self.ended.pop(source, None)
        self.running = [each for each in self.running if each.source is not source]
        self.in_use, source.released = None, True

    def adopt(self, leaf: Any, batch: Batch) -> Any:
        """The batch lives as long as the loop holds one of its leaves."""
        if _can_be_a_batch(leaf):
            self._owners[leaf] = batch
        return leaf

    def owner_of(self, leaf: Any) -> Batch | None:
        batch = self._owners.get(leaf) if _can_be_a_batch(leaf) else None
        return None if batch is None or batch.of.source.released else batch

    def after_load(self, has_stepped: bool) -> None:
        self.stepped_at = self.time if has_stepped else None
        self.just_loaded, self._before_looks, self._looked_at = True, None, set()
        self.ended, self.in_use = {}, None

    def _take_back_looks(self, current: Pass, from_load: bool) -> None:
        """The saved run took its look at the data when it started, and not at this point."""
        generators, source = Generators(()), current.source
        under_way = any(each.source.trains for each in self.running)
        resumes_training = current.resumed and source.trains and not under_way
        if self._before_looks is None:
            self._before_looks = generators.capture()
        elif resumes_training or (from_load and source in self._looked_at):
            generators.restore(self._before_looks)
            self._looked_at.clear()
        self._looked_at.add(source)


def _alias(leaf: Any) -> Any:
    """A dataset may yield one tensor twice, or views of one."""
    plain = type(leaf) is Tensor and not leaf.requires_grad and not vars(leaf)
    return leaf.detach() if plain else leaf


def _can_be_a_batch(leaf: Any) -> bool:
    """A tensor, or an object that moves like one, as a batch of graphs does."""
    return isinstance(leaf, Tensor) or bool(type(leaf).__weakrefoffset__ and hasattr(leaf, "to"))
