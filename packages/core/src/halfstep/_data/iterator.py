"""What `iter` returns for a prepared loader."""

from collections.abc import Generator
from typing import Any

from halfstep._data.failures import Failure
from halfstep._errors import HalfstepError


class BatchIterator:
    """Raises each Failure of `served`, and then goes on, as a plain loader's iterator does."""

    def __init__(self, served: Generator[Any, None, str | None]) -> None:
        self._served, self._broken = served, False

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        if self._broken:
            self._broken = False
            raise HalfstepError(
                "This pass cannot go on after that error, and would end early. Only a sample's own "
                "error can be passed over. Start a new pass, or load a checkpoint."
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
