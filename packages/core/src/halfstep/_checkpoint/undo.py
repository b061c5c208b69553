"""The way back from a load that fails half way."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from halfstep._text import printable


class Undo:
    """Unlike an ExitStack, it acts only on an error, and lets no later error hide that one."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def by(self, step: Callable[..., object], *args: Any) -> None:
        self._steps.append(functools.partial(step, *args))

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        steps, self._steps = self._steps, []
        for step in reversed(steps) if kind else ():
            try:
                step()
            except Exception as error:
                message = f"After a failed load, an object refused its own earlier state: {error!r}"
                logging.getLogger("halfstep").error(printable(message))
