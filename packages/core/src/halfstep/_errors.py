"""The errors that halfstep raises. A wrong argument is a plain ValueError or TypeError."""

import sys
import warnings
from typing import Any


class HalfstepError(RuntimeError):
    """The base of halfstep's errors, and the error for a loop that cannot train correctly."""


class BackendNotFoundError(HalfstepError):
    """No installed backend, or more than one, has the requested name."""


class BackendUnavailableError(HalfstepError):
    """The backend is installed but cannot run here."""


class CheckpointError(HalfstepError):
    """A checkpoint cannot be written, is damaged, or does not fit the job."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in halfstep or torch the cause was found."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("halfstep.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
