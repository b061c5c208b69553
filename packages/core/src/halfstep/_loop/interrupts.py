"""Holds Ctrl-C back until a step is whole."""

import signal
import threading
from types import FrameType
from typing import Any


class HeldInterrupt:
    """The first SIGINT inside the block reaches its handler at the end, and a second at once."""

    _handler: Any = None
    arrived = False

    def __enter__(self) -> "HeldInterrupt":
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        if self.arrived and kind is None:
            self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self.arrived:
            self._handler(number, frame)
        self.arrived = True
