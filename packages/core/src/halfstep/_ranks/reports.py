"""What a failed rank leaves for its launcher, which shows the failure that came first."""

import pickle
import signal
import time
import traceback
from collections.abc import Iterable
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


def write_report(
    folder: Path, rank: int, error: BaseException, pickled_error: bytes = b""
) -> Report:
    text = "".join(traceback.format_exception(error))
    report = Report(_follows_a_peer(error), time.time(), rank, text, pickled_error)
    # The launcher may stop this process at any moment.
    draft = folder / f"{rank}.draft"
    draft.write_bytes(pickle.dumps(report))
    draft.replace(folder / f"{rank}.report")
    return report


def read_reports(folder: Path) -> list[Report]:
    """The reports, the likeliest cause first."""
    return sorted(pickle.loads(path.read_bytes()) for path in folder.glob("*.report"))


def silent_culprit(reports: list[Report], ended: Iterable[int]) -> int | None:
    """The rank to blame, if it is one that left no report.

    `ended` lists the ranks that failed before the launcher stopped any, the earliest first.
    """
    if reports and not reports[0].secondary:
        return None
    reported = {report.rank for report in reports}
    return next((rank for rank in ended if rank not in reported), None)


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _follows_a_peer(error: BaseException) -> bool:
    """Also if someone has wrapped the fault in an error of their own."""
    seen: dict[int, BaseException] = {}
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen[id(cause)], cause = cause, cause.__cause__ or cause.__context__
    return any(map(is_peer_fault, seen.values()))
