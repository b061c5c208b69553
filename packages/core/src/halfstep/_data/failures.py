"""Carries a sample's error to its place in the loop, past the generators that it would end."""

import traceback
from collections.abc import Iterator
from typing import Any


class Failure:
    """Stands in for a batch that did not load."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def take(self) -> Exception:
        """An error that stayed here would keep its frames, and so the whole pass, alive."""
        return self._errors.pop()


def attempts(batches: Iterator[Any], in_workers: bool) -> Iterator[Any]:
    """Each batch or its Failure. After a worker's death the order is lost, so that is raised."""
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            if in_workers and not _was_sent_by_a_worker(error):
                raise
            batch = Failure(error)
        yield batch


def _was_sent_by_a_worker(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "reraise" for frame, _ in frames)
