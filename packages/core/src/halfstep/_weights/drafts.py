"""Files are written aside and then moved into place, whoever else writes to that folder."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCK = ".halfstep-writing-", "lock"


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """An empty folder of this call's own. Those that killed processes left are removed."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with locked(folder):
            for other in folder.glob(f"{_PREFIX}*"):
                with (
                    contextlib.suppress(OSError),
                    locked(other / _LOCK, os.O_RDWR | os.O_CREAT, wait=False),
                ):
                    shutil.rmtree(other)
            draft = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            stack.enter_context(locked(draft / _LOCK, os.O_RDWR | os.O_CREAT))
        (draft / "files").mkdir()
        yield draft / "files"


@contextlib.contextmanager
def locked(path: Path, mode: int = os.O_RDONLY, wait: bool = True) -> Iterator[None]:
    """Where there are no locks, a draft may be swept away, and its writer then fails."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, mode)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:  # as on some shared disks
            pass
        yield
    finally:
        os.close(descriptor)
