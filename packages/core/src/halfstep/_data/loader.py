"""The prepared loader: this rank's batches, on the device, from wherever the job left off."""

import collections
import copy
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from halfstep._data.generators import Generators, States, as_bytes, as_tensor
from halfstep._data.indexed import IndexedPass
from halfstep._data.parts import Counters, EpochSetter, LoaderParts
from halfstep._data.passes import Dealt, Pass, Round
from halfstep._data.randomness import PassRandomness
from halfstep._data.state import Misfit, check_pass, describe_pass, describe_setup, resume_pass
from halfstep._data.streams import StreamPass
from halfstep._data.workers import Workers
from halfstep._protocols import Backend
from halfstep._ranks.exchange import exchange
from halfstep._tree import map_leaves


class Listener(Protocol):
    def pass_began(self, resumed: bool) -> Any:
        """Returns the pass's token."""

    def batch_drawn(self, token: Any, batch: Any, *, last: bool, filler: bool, uneven: bool) -> Any:
        """Returns what to yield. `uneven` says that some rank has a filler."""

    def pass_ended(self, token: Any, *, exhausted: bool) -> bool | None:
        """Returns whether the loop stepped during the pass, or None if it has never stepped."""


class _Unheard:
    """For a copy, which joins a job through `rt.prepare`."""

    def pass_began(self, resumed: bool) -> None:
        pass

    def batch_drawn(self, token: Any, batch: Any, **_: bool) -> Any:
        return batch

    def pass_ended(self, token: Any, *, exhausted: bool) -> None:
        pass


def is_loader(candidate: object) -> bool:
    return isinstance(candidate, DataLoader)


class PreparedLoader(DataLoader[Any]):
    """Deals the loader's batches out to the ranks. It has the loader's attributes."""

    def __init__(self, loader: DataLoader[Any], backend: Backend, listener: Listener) -> None:
        # DataLoader is the base only for `isinstance`: all of its state lives in `_loader`.
        self._loader: DataLoader[Any] = copy.copy(getattr(loader, "_prepared_from", loader))
        vars(self._loader)["_iterator"] = None
        self._backend = backend
        self._listener = listener
        self._epoch = 0
        self._passes = 0
        self._resume: Mapping[str, Any] | None = None
        self._parts = LoaderParts(self._loader, backend.collectives.world_size)
        self._workers = Workers(self._parts)
        self._epochs = EpochSetter(self._parts)
        self._counters = Counters(self._parts)
        owners = [self._loader, *self._parts.orderers]
        self._generators = Generators(owners)
        self._own_generators = Generators([*owners, self._loader.dataset], include_global=False)
        self._unfinished: Pass | None = None
        """The pass that is running, or that was broken off and could go on after a load."""
        self._running: list[Pass] = []
        self._ended: Pass | None = None

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the next one. The first is 0."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A loaded position is kept only if it lies in it."""
        if not isinstance(epoch, int) or epoch < 0:
            raise ValueError(f"epoch must be a whole number from 0 up, not {epoch!r}.")
        self._leave_unfinished()
        if epoch != self._epoch:
            self._epoch, self._resume = epoch, None

    def __len__(self) -> int:
        ranks = 1 if self._parts.splits else self._parts.world_size
        return -(-len(self._loader) // ranks)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._leave_unfinished()
        current = self._new_pass()
        if self._resume:
            resume_pass(current, self._resume["pass"], self._resume["setup"])
        current.given_epochs = self._epochs.give(self._epoch, current.given_epochs)
        current.counters = self._counters.changed()
        dealt = iter(()) if current.round.last else current.deal()
        resumed, self._resume, self._unfinished = bool(self._resume), None, current
        return self._serve(current, dealt, resumed)

    def _new_pass(self) -> Pass:
        parts, collectives = self._parts, self._backend.collectives
        tell = functools.partial(exchange, collectives, "the loader")

        def agree(states: States) -> States:
            if parts.splits or collectives.world_size == 1:
                return states
            return tell(None if collectives.rank else states)[0]

        return (StreamPass if parts.streams else IndexedPass)(
            parts=parts,
            workers=self._workers,
            randomness=PassRandomness(self._generators, agree),
            exchange=tell,
            rank=collectives.rank,
            epoch=self._epoch,
            number=self._passes,
            split=parts.splits,
            round=Round(0, ()),
        )

    def _serve(self, current: Pass, dealt: Dealt, resumed: bool) -> Iterator[Any]:
        token, exhausted, with_gradients = self._listener.pass_began(resumed), False, True
        self._running.append(current)
        try:
            for latest, batch in self._moved(dealt):
                current.round, current.drawn_at = latest, time.perf_counter_ns()
                with_gradients = torch.is_grad_enabled()
                # A pass inside this one may have moved them on.
                self._unfinished, self._epoch = current, current.epoch
                filler, uneven = current.is_filler(current.rank), current.has_filler()
                yield self._listener.batch_drawn(
                    token, batch, last=latest.last, filler=filler, uneven=uneven
                )
            exhausted = True
        finally:
            self._running.remove(current)
            self._ended = current
            trained = self._listener.pass_ended(token, exhausted=exhausted)
            if trained is None:
                trained = with_gradients and not self._is_peek(current)
            if exhausted:
                self._finish(current)
            elif not trained and self._unfinished is current:
                self._leave_unfinished()  # An evaluation that was cut short is not resumed.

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

    def _finish(self, current: Pass) -> None:
        current.randomness.settle()
        self._unfinished = None
        self._epoch, self._passes = current.epoch + 1, current.number + 1

    def _leave_unfinished(self) -> None:
        left, self._unfinished = self._unfinished, None
        if left and not self._is_peek(left):
            self._finish(left)

    def _is_peek(self, broken_off: Pass) -> bool:
        """A look at the first batch is not an epoch."""
        return broken_off.round.position <= self._parts.world_size

    def _stop_workers(self) -> None:
        self._workers, self._unfinished, self._ended = Workers(self._parts), None, None

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """This rank's place in the data. Taking it changes nothing and involves no other rank."""
        current = self._unfinished
        midway = current if current and not current.round.last else None
        bookmarked = midway and midway.round.bookmark
        seed_state = self._workers.seed_state
        own = self._own_generators
        state = {
            "epoch": self._epoch,
            "passes": self._passes,
            "setup": describe_setup(self._parts),
            "worker_seed": seed_state and as_tensor(seed_state),
            "generators": own.encode(own.capture()),
            "counters": dict(midway.counters) if midway else self._counters.changed(),
            "dataset": None if bookmarked else self._parts.dataset_state(),
            "pass": current and describe_pass(current),
        }
        return {**state, **(self._resume or {})}

    def check_state(self, state: Mapping[str, Any]) -> list[str]:
        """Raise ValueError if `state` cannot be loaded. Else say what would not carry over."""
        try:
            counts = state["epoch"], state["passes"], *map(abs, state.get("counters", {}).values())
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
        self._unfinished, self._workers = None, Workers(self._parts)
        self._epoch, self._passes = state["epoch"], state["passes"]
        self._counters.restore(state.get("counters", {}))
        self._epochs.take_control()
        self._resume = state["pass"] and copy.deepcopy({k: state[k] for k in ("pass", "setup")})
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
        return PreparedLoader, (self._loader, self._backend, _Unheard()), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)
