"""A save that finishes on a thread, and whose failure cannot go unnoticed."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence

from halfstep._text import printable


class BackgroundSave:
    def __init__(self, work: Sequence[Callable[[], None]], failure: str) -> None:
        self.failure = failure
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=[work], name="halfstep-save")
        self._thread.start()
        atexit.register(self._at_exit)

    def join(self) -> None:
        self._thread.join()
        atexit.unregister(self._at_exit)
        if self._error is not None:
            raise self._error

    def _run(self, work: Sequence[Callable[[], None]]) -> None:
        try:
            for step in work:
                step()
        except Exception as error:
            self._error = error
            logging.getLogger("halfstep").error(printable(f"{self.failure}: {error}"))

    def _at_exit(self) -> None:
        self._thread.join()
        if self._error is not None:
            print(printable(f"CheckpointError: {self.failure}: {self._error}"), file=sys.stderr)
            atexit.unregister(self._at_exit)
            _exit_with_failure()


def _exit_with_failure() -> None:
    """An exit handler can set the status only by `os._exit`, which cleans nothing up."""
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):  # It may be closed, or the disk full.
                if each.writable():
                    each.flush()
    os._exit(1)
