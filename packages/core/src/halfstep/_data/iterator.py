"""What `iter` returns for a prepared loader."""

import gc
import itertools
from collections.abc import Generator
from typing import Any

from halfstep._data.failures import Failure
from halfstep._errors import warn


class BatchIterator:
    """Raises each Failure of `served`, and then goes on, as a plain loader's iterator does."""

    def __init__(self, served: Generator[Any, None, str | None], after_load: bool) -> None:
        self._served, self._after_load, self._broken = served, after_load, False

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        if self._after_load:
            self._after_load = False
            self._warn_of_cycle()
        if self._broken:
            warn(
                "This pass ends early, as the loader's sampler or one of its workers failed. Only "
                "a sample's own error can be passed over. Start a new pass, or load a checkpoint."
            )
        try:
            batch = next(self._served)
        except StopIteration:
            raise
        except Exception:
            self._broken = True
            raise
        if type(batch) is Failure:
            raise batch.take()
        return batch

    def close(self) -> None:
        self._served.close()

    def _warn_of_cycle(self) -> None:
        """It draws just as a `for` loop does, so only the collector can tell."""
        if any(type(holder) is itertools.cycle for holder in gc.get_referrers(self)):
            warn(
                "itertools.cycle keeps a loader's first pass and repeats that. A checkpoint does "
                "not hold those batches, so this run may repeat others than the saved run did, or "
                "none. Use a generator instead: `while True: yield from loader`."
            )
