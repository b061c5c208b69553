"""Where a loader stands. A side pass, which only looks or measures, does not move it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from halfstep._data.passes import Pass


class Use(NamedTuple):
    """What the loop has done with a pass so far."""

    stepped: bool | None = None
    """Whether it trained with it, or None if it has never stepped."""
    evaluated: bool = False
    """Whether a model that trains was evaluated on it."""
    outlived: bool = False
    """Whether its epoch is over because another loader ran out, as under `zip`."""


class Listener(Protocol):
    @property
    def trains(self) -> bool:
        """Whether the loop trains on this loader's batches as they are drawn."""

    @property
    def just_loaded(self) -> bool:
        """Whether the job has loaded a checkpoint, and had no loss since."""

    def pass_began(self, resumed: bool, from_load: bool) -> Any:
        """Returns the pass's token. `from_load` says that no pass has moved the loaded place."""

    def batch_drawn(self, token: Any, batch: Any, *, last: bool, filler: bool, uneven: bool) -> Any:
        """Returns what to yield. `uneven` says that some rank has a filler."""

    def pass_ended(self, token: Any, *, exhausted: bool) -> None: ...

    def use_of(self, token: Any) -> Use: ...


class Unheard:
    """For a copy, which joins a job through `rt.prepare`."""

    trains = just_loaded = False

    def pass_began(self, resumed: bool, from_load: bool) -> None:
        pass

    def batch_drawn(self, token: Any, batch: Any, **_: bool) -> Any:
        return batch

    def pass_ended(self, token: Any, *, exhausted: bool) -> None:
        pass

    def use_of(self, token: Any) -> Use:
        return Use()


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    passes: int = 0
    within: Pass | None = None
    """The pass that is running, or that was broken off and could go on after a load."""
    loaded: Mapping[str, Any] | None = None
    """The state that the next pass starts from."""
    before: "Place | None" = None
    """Where to go back to if `within` turns out to be a side pass."""

    def entering(self, current: Pass, listener: Listener) -> "Place":
        before = self.at_rest(listener)
        if self.within and self.within.running and before.within is not self.within:
            before = replace(self, before=before)  # The loop may yet train on it.
        return Place(current.epoch, current.number, current, before=before)

    def past_its_pass(self) -> "Place":
        return Place(self.within.epoch + 1, self.within.number + 1) if self.within else self

    def for_next_pass(self) -> "Place":
        """A pass that was broken off is an epoch, unless it got no further than its first batch."""
        if self.within and self.within.at_first_batch:
            return Place(self.epoch, self.passes)
        return self.past_its_pass()

    def now(self, listener: Listener) -> "Place":
        """A running pass holds the place, unless another has it or its epoch is over."""
        current, rest = self.within, self.at_rest(listener)
        if not (current and current.running) or listener.use_of(current.token).outlived:
            return rest
        inside_another = rest.within and rest.within.running
        before_resuming = rest.loaded and rest.loaded["pass"] and not current.resumed
        return rest if inside_another or before_resuming else self

    def at_rest(self, listener: Listener) -> "Place":
        """The place if its pass goes no further."""
        if (current := self.within) is None:
            return self
        if self.before and self.is_side_pass(listener):
            return self.before.at_rest(listener)
        use = listener.use_of(current.token)
        # An evaluation that was cut short is not resumed.
        dropped = not current.running and (current.round.last or not _stepped(current, use))
        if current.exhausted or use.outlived or dropped:
            return self.past_its_pass()
        return replace(self, before=None)

    def is_side_pass(self, listener: Listener) -> bool:
        if (current := self.within) is None or self.before is None:
            return False
        use = listener.use_of(current.token)
        ran_out = current.exhausted or use.outlived
        if _stepped(current, use):
            return False
        if current.resumed and ran_out:  # The loop may have passed over the few that were left.
            return listener.trains and use.evaluated
        outer = self.before.within
        if listener.trains or (outer and outer.running) or (current.drawn <= 1 and not ran_out):
            return True
        return use.evaluated and use.stepped is None


def _stepped(current: Pass, use: Use) -> bool:
    """Where no prepared optimizer tells, a pass with gradients is taken to train."""
    if use.stepped is not None:
        return use.stepped
    return current.with_gradients and not use.evaluated and (current.drawn > 1 or current.exhausted)
