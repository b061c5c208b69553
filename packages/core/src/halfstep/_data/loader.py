"""The prepared loader: this rank's batches, on the device, from wherever the job left off."""

import collections
import copy
import functools
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from halfstep._data.generators import Generators, States, as_bytes, as_tensor
from halfstep._data.indexed import IndexedPass
from halfstep._data.iterator import BatchIterator
from halfstep._data.parts import Counters, EpochSetter, LoaderParts
from halfstep._data.passes import Dealt, Pass, Round
from halfstep._data.place import Listener, Place, Unheard
from halfstep._data.randomness import PassRandomness
from halfstep._data.state import Misfit, check_pass, describe_pass, describe_setup, resume_pass
from halfstep._data.streams import StreamPass
from halfstep._data.workers import Workers
from halfstep._errors import warn
from halfstep._protocols import Backend
from halfstep._ranks.exchange import exchange
from halfstep._ranks.layout import Layout
from halfstep._tree import map_leaves


def is_loader(candidate: object) -> bool:
    return isinstance(candidate, DataLoader)


class PreparedLoader(DataLoader[Any]):
    """Deals the loader's batches out to the ranks. It has the loader's attributes."""

    def __init__(
        self,
        loader: DataLoader[Any],
        backend: Backend,
        listener: Listener,
        split: bool | None = None,
        layout: Layout | None = None,
    ) -> None:
        # DataLoader is the base only for `isinstance`: all of its state lives in `_loader`.
        self._loader: DataLoader[Any] = copy.copy(getattr(loader, "_prepared_from", loader))
        vars(self._loader)["_iterator"] = None
        self._backend, self._layout = backend, layout
        self._streams = (layout or Layout()).streams(backend.collectives)
        self._listener = listener
        self._place = Place()
        self._looks_between_epochs = False
        self._opened = 0
        self._early_looks = 0
        """How many passes the program makes before it first trains on this loader."""
        self._epoch_was_read = False
        if split is None and isinstance(loader, PreparedLoader):
            split = loader._parts.split
        self._parts: LoaderParts = LoaderParts(self._loader, self._streams.world_size, split)
        self._workers = Workers(self._parts)
        self._epochs = EpochSetter(self._parts)
        self._counters = Counters(self._parts)
        owners = [self._loader, *self._parts.orderers]
        self._generators = Generators(owners)
        self._own_generators = Generators([*owners, self._loader.dataset], include_global=False)
        self._running: list[Pass] = []
        self._ended: Pass | None = None
        self._is_last = self._is_filler = False

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the next one. The first is 0."""
        self._epoch_was_read = True
        return self._place.now(self._listener).epoch

    @property
    def is_last(self) -> bool:
        """Whether the batch that was drawn last is the last of its pass. All ranks agree."""
        return self._is_last

    @property
    def is_filler(self) -> bool:
        """Whether the batch that was drawn last is a repeat that only keeps this rank in step."""
        return self._is_filler

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A loaded position is kept only if it lies in it."""
        if not isinstance(epoch, int) or epoch < 0:
            raise ValueError(f"epoch must be a whole number from 0 up, not {epoch!r}.")
        place = self._leave_latest_pass()
        self._place = place if epoch == place.epoch else Place(epoch, place.passes)

    def __len__(self) -> int:
        return self._parts.length()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        latest = self._place.within
        if latest and latest.running and not latest.round.last:
            self._workers.retire()
        place = self._place_of_new_pass()
        served = self._serve(self._new_pass(place), from_load=self._starts_over(place))
        next(served)
        self._early_looks = self._early_looks if self._listener.trains else self._opened
        self._opened += 1
        loaded = place.loaded
        return BatchIterator(served, bool(loaded and (loaded["pass"] or loaded["epoch"])))

    def _agree_on_length(self) -> None:
        if self._parts.split is False and self._parts.splits:
            tell = functools.partial(exchange, self._streams, "the loader")
            self._parts.agree_on_length(tell)

    def _new_pass(self, place: Place) -> Pass:
        parts, collectives = self._parts, self._streams
        tell = functools.partial(exchange, collectives, "the loader")

        def agree(states: States) -> States:
            if parts.splits or collectives.world_size == 1:
                return states
            return tell(None if collectives.rank else states)[0]

        current = (StreamPass if parts.streams else IndexedPass)(
            parts=parts,
            workers=self._workers,
            randomness=PassRandomness(self._generators, agree),
            exchange=tell,
            rank=collectives.rank,
            epoch=place.epoch,
            number=place.passes,
            split=parts.splits,
            round=Round(0, []),
            with_gradients=torch.is_grad_enabled(),
        )
        if place.loaded and (saved := place.loaded["pass"]):
            resume_pass(current, saved, place.loaded["setup"])
        return current

    def _serve(self, current: Pass, from_load: bool) -> Generator[Any, None, str | None]:
        """It yields None first, so that the pass is open, and is ended however it is dropped."""
        listener = self._listener
        current.token = listener.pass_began(current.resumed, from_load)
        self._running.append(current)
        try:
            self._agree_on_length()
            current.given_epochs = self._epochs.give(current.epoch, current.given_epochs)
            current.counters = self._counters.changed()
            dealt = iter(()) if current.round.last else current.deal()
            self._hold_place(current)
            yield None
            for latest, batch in self._moved(dealt):
                if latest.empty:
                    current.round = replace(latest, present=current.round.present)
                yield from latest.failures
                if latest.empty:
                    continue
                current.round, current.drawn_at = latest, time.perf_counter_ns()
                current.drawn += 1
                self._hold_place(current)
                filler, uneven = current.is_filler(current.rank), current.has_filler()
                self._is_last, self._is_filler = latest.last, filler
                yield listener.batch_drawn(
                    current.token, batch, last=latest.last, filler=filler, uneven=uneven
                )
            self._hold_place(current)
            current.exhausted = True
        except Exception:
            current.workers.retire()  # One of them may have died.
            raise
        finally:
            self._end(current)
        if current.resumed and not current.drawn:
            return (
                "The checkpoint is from this epoch's last batch. Look at the data before rt.load."
            )
        return None

    # The place

    def _hold_place(self, current: Pass) -> None:
        # A load replaces the workers, and no pass from before it may move the loaded place.
        if self._place.within is not current and current.workers is self._workers:
            self._place = self._place.entering(current, self._listener)

    def _end(self, current: Pass) -> None:
        self._running.remove(current)
        current.running = False
        self._ended = current if current.drawn else self._ended
        self._listener.pass_ended(current.token, exhausted=current.exhausted)
        if (place := self._place).within is not current:
            return
        untrained = self._listener.trains and self._listener.use_of(current.token).stepped is False
        side_pass = place.is_side_pass(self._listener)
        if current.resumed and current.exhausted and untrained and (side_pass or current.drawn > 1):
            warn(
                f"The rest of epoch {current.epoch}, where the checkpoint resumes, went by without "
                f"training, and {'will come again' if side_pass else 'is over'}. To measure on all "
                "of the data, begin that pass under torch.no_grad(), or before rt.load."
            )
        outer = place.before.within if place.before else None
        if place.before and side_pass and outer and outer.running:
            current.leave()
            self._place = place.before
            self._counters.restore(current.counters)
            self._epochs.give(outer.epoch, outer.given_epochs)
            if outer.drawn:
                self._is_last, self._is_filler = outer.round.last, outer.is_filler(outer.rank)
            return
        if place.at_rest(self._listener).within is not current:
            current.leave()
        self._come_to_rest()

    def _come_to_rest(self) -> Place:
        latest, listener = self._place, self._listener
        place = latest.at_rest(listener)
        if latest.is_side_pass(listener):
            if place.loaded and self._starts_over(place):
                self._restore_parts(place.loaded)
            elif not place.within:
                self._looks_between_epochs |= listener.trains
                place = replace(place, loaded=None)
        if not (latest.within and latest.within.running):
            self._place = place
        return place

    def _leave_latest_pass(self) -> Place:
        """Returns the place from which a new pass would start."""
        if latest := self._place.within:
            latest.leave()
        return self._come_to_rest().for_next_pass()

    def _place_of_new_pass(self) -> Place:
        latest, measures = self._place.within, not torch.is_grad_enabled()
        if latest and latest.running and latest.with_gradients and measures:
            latest.leave()
            return self._place.past_its_pass()
        place = self._leave_latest_pass()
        if not (place.loaded and (saved := place.loaded["pass"]) and self._listener.trains):
            return place
        if measures and saved.get("with_gradients"):
            return Place(place.epoch, place.passes)
        # An epoch with nothing left would fail a look, which this program is known to begin with.
        if saved["last"] and self._opened < self._early_looks and not self._epoch_was_read:
            return Place(place.epoch + 1, place.passes + 1)
        return place

    def _starts_over(self, place: Place) -> bool:
        """Whether a look at the data is undone, as one that the saved run would not take here."""
        if place.loaded is None or place.loaded["pass"]:
            return place.loaded is not None
        listener = self._listener
        return listener.just_loaded and listener.trains and not self._looks_between_epochs

    # Batches

    def _moved(self, dealt: Dealt) -> Dealt:
        prefetch, move = self._backend.prefetch, functools.partial(map_leaves, self._move_leaf)
        rounds: collections.deque[Round] = collections.deque()

        def batches() -> Iterator[Any]:
            for latest, batch in dealt:
                rounds.append(latest)
                yield batch

        if self._parts.streams or self._loader.num_workers:
            return ((rounds.popleft(), batch) for batch in prefetch(batches(), move))
        # This dataset draws from the loop's own generators, so it must not be read early.
        return ((latest, moved) for latest, one in dealt for moved in prefetch(iter([one]), move))

    def _move_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._backend.transfer(leaf)
        if not callable(getattr(leaf, "to", None)):
            return leaf
        moved = leaf.to(self._backend.device)
        return leaf if moved is None else moved

    def _stop_workers(self) -> None:
        place = self._place.now(self._listener)
        self._place = Place(place.epoch, place.passes, loaded=place.loaded)
        self._workers, self._ended = Workers(self._parts), None

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """This rank's place in the data. Taking it changes nothing and involves no other rank."""
        place = self._place.now(self._listener)
        current = place.within
        midway = current if current and not current.round.last else None
        bookmarked = midway and midway.round.bookmark
        seed_state = self._workers.seed_state
        own = self._own_generators
        state = {
            "epoch": place.epoch,
            "passes": place.passes,
            "early_looks": self._early_looks,
            "looks_between_epochs": self._looks_between_epochs,
            "setup": describe_setup(self._parts),
            "worker_seed": seed_state and as_tensor(seed_state),
            "generators": own.encode(own.capture()),
            "counters": dict(midway.counters) if midway else self._counters.changed(),
            "dataset": None if bookmarked else self._parts.dataset_state(),
            "pass": current and describe_pass(current),
        }
        if place.loaded and place.loaded["pass"]:
            state |= {key: place.loaded[key] for key in ("pass", "setup")}
        return state

    def check_state(self, state: Mapping[str, Any]) -> list[str]:
        """Raise ValueError if `state` cannot be loaded. Else say what would not carry over."""
        try:
            counts = [state["epoch"], state["passes"], state.get("early_looks", 0)]
            counts += map(abs, state.get("counters", {}).values())
            if not all(type(count) is int and count >= 0 for count in counts):
                raise TypeError(f"{counts} are not all counts")
            if state["worker_seed"] is not None:
                torch.Generator().set_state(state["worker_seed"])
            notes = []
            if len(state["generators"]) == len(self._own_generators):
                self._own_generators.decode(state["generators"])
            else:
                notes.append(
                    "The loader's random generators changed, so what they draw will differ."
                )
            if state["dataset"] is not None and not self._parts.stateful:
                notes.append("The dataset's own state is not loaded: that needs num_workers=0.")
            if state["pass"]:
                notes += check_pass(state["pass"], state["setup"], self._parts, self._generators)
        except Misfit:
            raise
        except Exception as error:
            raise ValueError(f"This is not the state of a prepared loader: {error!r}") from error
        return notes

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from the saved place."""
        self.check_state(state)
        self._place = Place(state["epoch"], state["passes"], loaded=copy.deepcopy(dict(state)))
        self._early_looks, self._epoch_was_read = state.get("early_looks", 0), False
        self._looks_between_epochs = bool(state.get("looks_between_epochs"))
        self._workers = Workers(self._parts)
        self._restore_parts(state)

    def _restore_parts(self, state: Mapping[str, Any]) -> None:
        self._counters.restore(state.get("counters", {}))
        self._epochs.take_control()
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
        arguments = self._loader, self._backend, Unheard(), self._parts.split, self._layout
        return PreparedLoader, arguments, self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)
