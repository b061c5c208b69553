"""The prepared loader: this rank's batches, on the device, from wherever the job left off."""

import collections
import copy
import functools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from halfstep._arguments import whole
from halfstep._data import state as states
from halfstep._data.attributes import Attributes, EpochSetter
from halfstep._data.draws import Draws
from halfstep._data.generators import Generators, States, as_bytes, as_tensor
from halfstep._data.indexed import IndexDealer
from halfstep._data.iterator import BatchIterator
from halfstep._data.migration import completed
from halfstep._data.parts import LoaderParts
from halfstep._data.passes import Batch, Dealt, Pass, Round, Source
from halfstep._data.position import Position, Start, why_inexact
from halfstep._data.randomness import PassRandomness
from halfstep._data.streams import StreamDealer
from halfstep._data.workers import Workers
from halfstep._errors import CheckpointError, HalfstepError
from halfstep._protocols import Backend
from halfstep._ranks.exchange import exchange
from halfstep._ranks.layout import Layout
from halfstep._tree import map_leaves


class PreparedLoader(DataLoader[Any]):
    """Deals the loader's batches out to the ranks. It has the loader's attributes."""

    def __init__(
        self,
        loader: DataLoader[Any],
        backend: Backend,
        draws: Draws | None = None,
        split: bool | None = None,
        layout: Layout | None = None,
    ) -> None:
        # DataLoader is the base only for `isinstance`: all of its state lives in `_loader`.
        self._loader: DataLoader[Any] = copy.copy(getattr(loader, "_prepared_from", loader))
        vars(self._loader)["_iterator"] = None
        self._backend, self._layout = backend, layout
        self._streams = (layout or Layout()).streams(backend.collectives)
        self._tell = functools.partial(exchange, self._streams, "the loader")
        if split is None and isinstance(loader, PreparedLoader):
            split = loader._parts.split
        self._parts: LoaderParts = LoaderParts(self._loader, self._streams.world_size, split)
        self._workers = Workers(self._parts)
        self._epochs, self._attributes = EpochSetter(self._parts), Attributes(self._parts)
        owners = [self._loader, *self._parts.orderers]
        self._generators = Generators(owners)
        self._own_generators = Generators([*owners, self._loader.dataset], include_global=False)
        self._draws, self._source = draws or Draws(), Source()
        self._draws.sources.append(self._source)
        self._position = Position(self._draws, Start())
        self._newest: Batch | None = None
        self._looks_between_epochs = False

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the next one. The first is 0."""
        return (self._position.in_progress() or self._position.next_start()).epoch

    @property
    def is_last(self) -> bool:
        """Whether the batch that was drawn last is the last of its pass. All ranks agree."""
        return self._newest is not None and self._newest.last

    @property
    def is_filler(self) -> bool:
        """Whether the batch that was drawn last is a repeat that only keeps this rank in step."""
        return self._newest is not None and self._newest.filler

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A loaded position is kept only if it lies in it."""
        epoch = whole("epoch", epoch, 0)
        self._leave(self._position.in_progress())
        start = self._position.next_start()
        start = start if epoch == start.epoch else Start(epoch, start.number)
        self._position = Position(self._draws, start)

    def __len__(self) -> int:
        return self._parts.length()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        source, measuring = self._source, not torch.is_grad_enabled()
        if source.released:
            raise HalfstepError("This loader was released. Pass it to rt.prepare to use it again.")
        if any(each.source is source and not each.round.last for each in self._draws.running):
            self._workers.retire()
        self._leave(self._position.in_progress())
        start = self._position.next_start(measuring)
        if from_load := self._is_as_loaded(start):
            self._restore_parts(start.loaded)
        saved = start.loaded["pass"] if start.loaded else None
        if saved and source.trains and measuring and saved["with_gradients"]:
            start = start._replace(loaded=None)  # It gets all of the data.
        served = self._serve(self._new_pass(start), from_load)
        next(served)
        return BatchIterator(served)

    # A pass

    def _new_pass(self, start: Start) -> Pass:
        parts, rank = self._parts, self._streams.rank

        def agree(own: States) -> States:
            alone = parts.splits or parts.world_size == 1
            return own if alone else self._tell(None if rank else own)[0]

        randomness = PassRandomness(self._generators, agree)
        dealer = (StreamDealer if parts.streams else IndexDealer)(
            parts, self._workers, randomness, self._tell, rank, *start[:2], split=parts.splits
        )
        current = Pass(self._source, *start[:2], torch.is_grad_enabled(), dealer)
        if start.loaded and start.midway:
            states.resume_pass(current, start.loaded["pass"], start.loaded["setup"])
        return current

    def _serve(self, current: Pass, from_load: bool) -> Generator[Any, None, str | None]:
        """It yields None first, so that the pass is open, and is ended however it is dropped."""
        dealer, is_finalizing = current.dealer, sys.is_finalizing  # Globals are gone by then.
        self._draws.begin(current, from_load)
        try:
            self._agree_on_length()
            dealer.given_epochs = self._epochs.give(current.epoch, dealer.given_epochs)
            dealer.attributes = self._attributes.changed()
            dealt = self._deal(current)
            self._note(current)
            yield None
            for latest, contents in self._moved(dealt):
                if latest.empty:
                    current.round = latest
                yield from latest.failures
                if not latest.empty:
                    yield self._hand_over(current, latest, contents)
            current.exhausted = current.round.last = True
            self._note(current)
        except Exception:
            dealer.workers.retire()  # One of them may have died.
            raise
        finally:
            if not (is_finalizing() or self._source.released):
                self._end(current)
        if current.resumed and not current.drawn:
            return (
                "The checkpoint is from this epoch's last batch. Look at the data before rt.load."
            )
        return None

    def _agree_on_length(self) -> None:
        if self._parts.world_size > 1:
            self._parts.agree_on_length(self._tell)

    def _deal(self, current: Pass) -> Dealt:
        if not current.round.last:
            return current.dealer.deal(current.round)
        if not current.is_early_look:
            return iter(())
        # The saved run began with a look, and this epoch has nothing left. A filler cannot train.
        current.dealer.fingerprint = None
        _, contents = next(current.dealer.deal(Round(0, [])))
        absent = [False] * self._parts.world_size
        return iter([(Round(current.round.position, absent, last=True), contents)])

    def _hand_over(self, current: Pass, latest: Round, contents: Any) -> Any:
        filler = not latest.present[self._streams.rank]
        self._newest = Batch(current, current.drawn, latest, current.round, filler)
        self._note(current)
        return self._draws.draw(self._newest, contents)

    def _note(self, current: Pass) -> None:
        if current.dealer.workers is self._workers:  # or it began before a load
            self._position.note(current)

    def _end(self, current: Pass) -> None:
        position, source = self._position, self._source
        self._draws.end(current)
        outer = position.in_progress()
        if outer is not current or current.over:
            self._leave(current)
        if position.is_epoch(current) or current.dealer.workers is not self._workers:
            return
        if outer and outer.running:
            self._attributes.restore(current.dealer.attributes)
            self._epochs.give(outer.epoch, outer.dealer.given_epochs)
            self._newest = outer.newest or self._newest
        elif not (outer or self._is_as_loaded(position.next_start())):
            self._looks_between_epochs |= source.trains
        if current.is_misspent and (current.evaluated or len(current.held) < 2):
            raise HalfstepError(
                f"This pass got only the rest of epoch {current.epoch}, where the checkpoint "
                "resumes, and did not train on it. To measure on all of the data, begin the pass "
                "under torch.no_grad(), or before rt.load. Do not skip batches to find your place."
            )

    def _leave(self, current: Pass | None) -> None:
        if current and not current.at_first_batch:
            current.dealer.settle()

    def _is_as_loaded(self, start: Start) -> bool:
        """Whether a look at the data is undone, as one that the saved run would not take here."""
        looks_are_new = self._source.trains and not self._looks_between_epochs
        return start.midway or bool(start.loaded and self._draws.just_loaded and looks_are_new)

    def _moved(self, dealt: Dealt) -> Dealt:
        prefetch, move = self._backend.prefetch, functools.partial(map_leaves, self._move_leaf)
        rounds: collections.deque[Round] = collections.deque()

        def batches() -> Iterator[Any]:
            for latest, batch in dealt:
                rounds.append(latest)
                yield batch

        if self._loader.num_workers:
            return ((rounds.popleft(), batch) for batch in prefetch(batches(), move))
        # This dataset runs in the loop's own process, so it must not be read early.
        return ((latest, moved) for latest, one in dealt for moved in prefetch(iter([one]), move))

    def _move_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._backend.transfer(leaf)
        if not callable(getattr(leaf, "to", None)):
            return leaf
        moved = leaf.to(self._backend.device)
        return leaf if moved is None else moved

    def _release(self) -> None:
        self._draws.forget(self._source)
        self._workers.retire()

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """This rank's place in the data. Taking it changes nothing and involves no other rank."""
        passes = (*self._draws.running, self._draws.ended.get(self._source))
        for each in passes:
            if each and each.source is self._source and (reason := why_inexact(each)):
                raise CheckpointError(reason)
        if current := self._position.in_progress():
            current.dealer.look_ahead()
            if (batch := current.newest) and self._position.resume_after(current) is batch.round:
                batch.saved_past |= not batch.trained
                self._source.skips |= batch.saved_past and self._draws.has_optimizer
            if self._parts.out_of_order and not current.round.last:
                raise CheckpointError(
                    "With in_order=False, a position in the middle of an epoch does not say which "
                    "batches are done. Save between epochs, or leave in_order at True."
                )
        return self._state()

    def _state(self) -> dict[str, Any]:
        current, start = self._position.in_progress(), self._position.next_start()
        if start.loaded and self._is_as_loaded(start) and not (current and current.drawn):
            return copy.deepcopy(dict(start.loaded))
        done = self._position.resume_after(current) if current else None
        midway = current if current and done and not done.last else None
        seed_state, own = self._workers.seed_state, self._own_generators
        return {
            "epoch": (current or start).epoch,
            "passes": (current or start).number,
            "early_looks": self._source.early_looks,
            "looks_between_epochs": self._looks_between_epochs,
            "setup": states.describe_setup(self._parts),
            "worker_seed": seed_state and as_tensor(seed_state),
            "generators": own.encode(own.capture()),
            **(midway.dealer.attributes if midway else self._attributes.changed()),
            "dataset": None if midway and done and done.bookmark else self._parts.dataset_state(),
            "pass": current and done and states.describe_pass(current, done),
        }

    def check_state(self, state: Mapping[str, Any]) -> list[str]:
        """Raise ValueError if `state` cannot be loaded. Else say what would not carry over."""
        return states.check(state, self._parts, self._generators, self._own_generators)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from the saved place."""
        self.check_state(state)
        state = completed(state)
        start = Start(state["epoch"], state["passes"], copy.deepcopy(dict(state)))
        self._position, self._workers = Position(self._draws, start), Workers(self._parts)
        self._source.early_looks = state["early_looks"]
        self._looks_between_epochs = bool(state["looks_between_epochs"])
        self._restore_parts(state)

    def _way_back(self) -> Callable[[], None]:
        """From a coming `load_state_dict`, to a pass that may be running."""
        fields, state = dict(vars(self)), self._state()

        def undo() -> None:
            self.load_state_dict(state)
            vars(self).update(fields)

        return undo

    def _close_windows(self, at_an_epochs_end: bool) -> None:
        self._source.closes_windows = at_an_epochs_end

    def _restore_parts(self, state: Any) -> None:
        self._attributes.restore(state)
        self._epochs.take_control()
        self._parts.broken_off = None
        if state["worker_seed"] is not None:
            self._workers.seed_state = as_bytes(state["worker_seed"])
        own = self._own_generators
        if len(state["generators"]) == len(own):
            own.restore(own.decode(state["generators"]))
        if state["dataset"] is not None and self._parts.stateful:
            self._parts.load_dataset_state(state["dataset"])

    # Standing in for the user's loader

    @property
    def _prepared_from(self) -> DataLoader[Any]:
        return self._loader

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

        def __getattr__(self, name: str) -> Any:
            if name == "_loader" or name.startswith("__"):
                raise AttributeError(name)
            return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        elif name == "epoch":
            self.set_epoch(value)
        else:
            setattr(self._loader, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy joins a job through `rt.prepare`."""
        arguments = self._loader, self._backend, None, self._parts.split, self._layout
        return PreparedLoader, arguments, self._state()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)
