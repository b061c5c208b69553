"""What a failed rank leaves for its launcher, which shows the failure that came first."""

import pickle
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from halfstep._ranks.faults import is_peer_fault


class Report(NamedTuple):
    secondary: bool
    """Whether another rank's failure caused this one."""
    time: float
    rank: int
    traceback: str
    pickled_error: bytes


def write_report(folder: Path, rank: int, error: BaseException, pickled_error: bytes = b"") -> None:
    text = "".join(traceback.format_exception(error))
    report = Report(is_peer_fault(error), time.time(), rank, text, pickled_error)
    # The launcher may stop this process at any moment.
    draft = folder / f"{rank}.draft"
    draft.write_bytes(pickle.dumps(report))
    draft.replace(folder / f"{rank}.report")


def read_reports(folder: Path) -> list[Report]:
    """The reports, the likeliest cause first."""
    return sorted(pickle.loads(path.read_bytes()) for path in folder.glob("*.report"))
