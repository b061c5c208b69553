"""Takes back the random numbers that a look at the data draws between a load and the first loss.

The run that was saved had its look when it started, and not at this point.
"""

from halfstep._data.generators import Generators, States
from halfstep._loop.batches import Source


class Looks:
    def __init__(self) -> None:
        self._before: States | None = None
        self._opened: set[Source] = set()

    def pass_begins(self, source: Source, from_load: bool, resumes_training: bool) -> None:
        """What came earlier was a look if the training resumes here, or this loader starts over."""
        generators = Generators(())
        if self._before is None:
            self._before = generators.capture()
        elif resumes_training or (from_load and source in self._opened):
            generators.restore(self._before)
            self._opened.clear()
        self._opened.add(source)
