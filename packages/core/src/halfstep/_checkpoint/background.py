"""A save that finishes on a thread, and whose failure cannot go unnoticed."""

import atexit
import logging
import multiprocessing.util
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
            vars(sys)["_halfstep_failed_exit"] = _FailedExit()
            if multiprocessing.parent_process():  # which may end without clearing its modules
                multiprocessing.util.Finalize(None, os._exit, (1,), exitpriority=-1000)


class _FailedExit:
    """Makes the exit status 1, which an exit handler cannot do by raising.

    `sys` is the last module to be cleared, so by then other handlers have run and files are closed.
    """

    def __del__(self, leave: Callable[[int], object] = os._exit) -> None:
        leave(1)
