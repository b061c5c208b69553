"""Steps that all ranks take, or fail, together."""

from collections.abc import Callable
from typing import Any, TypeVar

from halfstep._checkpoint.files import DamagedError
from halfstep._errors import CheckpointError
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import exchange
from halfstep._ranks.operations import gather_objects
from halfstep._text import printable

T = TypeVar("T")


class AllRanks:
    def __init__(self, collectives: Collectives | None) -> None:
        """Without `collectives`, this rank acts alone, as the main one."""
        self.collectives = collectives
        self.rank = 0 if collectives is None else collectives.rank
        self.world_size = 1 if collectives is None else collectives.world_size

    def meet(self, call: str) -> None:
        """Raise if some rank is in another call."""
        if self.collectives is not None:
            exchange(self.collectives, call, None)

    def everywhere(self, failure: str, action: Callable[..., T], *args: Any) -> T:
        """Run `action` on every rank. If it fails on one, raise on all."""
        return self.agree(failure, attempt(action, *args))

    def on_main(self, failure: str, action: Callable[..., T], *args: Any) -> T:
        """Run `action` on rank 0, and give its result or its error to all."""
        result = self.everywhere(failure, lambda: action(*args) if self.rank == 0 else None)
        return self.gather(result)[0]

    def agree(self, failure: str, outcome: tuple[Any, Exception | None]) -> Any:
        result, error = outcome
        reports = self.gather(error and (isinstance(error, DamagedError), _explain(error)))
        failed = {rank: report for rank, report in enumerate(reports) if report}
        if not failed:
            return result
        reasons: dict[str, int] = {}
        for rank, (_, reason) in failed.items():
            reasons.setdefault(reason, rank)
        common = len(failed) == len(reports) and len(reasons) == 1
        text = " ".join(why + f" (rank {rank})" * (not common) for why, rank in reasons.items())
        kind = DamagedError if all(damage for damage, _ in failed.values()) else CheckpointError
        raise kind(printable(f"{failure}: {text}")) from error

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.collectives is None else gather_objects(self.collectives, value)


def attempt(action: Callable[..., Any], *args: Any) -> tuple[Any, Exception | None]:
    try:
        return action(*args), None
    except Exception as error:
        return None, error


def _explain(error: Exception) -> str:
    spoken = isinstance(error, (CheckpointError, OSError, ValueError))
    return str(error) if spoken else f"{type(error).__name__}: {error}"
