"""Gives a pass over the data random numbers that all ranks share and a new process can replay."""

import contextlib
from collections.abc import Callable, Iterator

from halfstep._data.generators import Generators, States


class PassRandomness:
    """The random numbers of one pass. Its sampler or stream runs only inside `active`.

    A plain loader draws at `iter()` and again for its first batch. Those two stages start from the
    generators as `agree` finds them, and advance them just as the plain loader would. Later draws
    continue in private, so that nothing the loop draws in between can change the order.
    """

    def __init__(self, generators: Generators, agree: Callable[[States], States]) -> None:
        self.generators = generators
        self.starts: list[States] = []
        """Where each stage began. Set them to replay a pass, which advances nothing."""
        self.forked: States = []
        self.private: States = []
        self._agree = agree
        self._stage = 0
        self._fork_is_known = self._began_here = False

    def resume(self, forked: States, private: States) -> None:
        """Take up what a saved pass had drawn, so that `settle` does what it would have there."""
        self.forked, self.private, self._fork_is_known = forked, private, True

    def seek(self, private: States) -> None:
        """Go on from the middle of a pass, with no replay."""
        self.private, self._stage = private, 2

    def rewind(self) -> None:
        """Start over, with the numbers that were agreed on."""
        self._stage = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = self.generators.capture()
        stage, self._stage = self._stage, self._stage + 1
        fresh = len(self.starts) <= stage < 2
        if fresh:
            self.starts.append(self._agree(outer))
            self._began_here = True
        start = self.starts[stage] if stage < 2 else self.private
        self.generators.restore(start, outer)
        try:
            yield
        finally:
            drawn = self.generators.capture()
            self.generators.restore(outer, drawn)
            replays = self._fork_is_known and not fresh
            if stage or not replays:
                self.private = drawn
            if stage < 2 and not replays:
                self.forked = drawn
            if fresh or (stage == 1 and self._began_here):
                self.generators.advance(start, drawn)

    def settle(self, private: States | None = None) -> None:
        """Move the generators past the private draws, so that the next pass gets new ones."""
        if self.forked != (private := private or self.private):
            self.generators.advance(self.forked, private)
            self.forked = private
