"""The errors that halfstep raises. A wrong argument is a plain ValueError or TypeError."""


class HalfstepError(RuntimeError):
    """The base of halfstep's errors, and the error for a loop that cannot train correctly."""


class BackendNotFoundError(HalfstepError):
    """No installed backend, or more than one, has the requested name."""


class BackendUnavailableError(HalfstepError):
    """The backend is installed but cannot run here."""


class CheckpointError(HalfstepError):
    """A checkpoint cannot be written, is damaged, or does not fit the job."""
