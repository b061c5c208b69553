"""What has been found so far."""

import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Outcome:
    absent: str = ""
    """Why it did not run, where that is no failure."""
    failure: str = ""
    log: str = ""


@dataclass
class Checked(Outcome):
    """A conformance suite, or a file of tests."""

    results: list[dict[str, str]] = field(default_factory=list)


@dataclass
class Measured(Outcome):
    """One contender in one comparison."""

    first_step: dict[str, Any] = field(default_factory=dict)
    turns: list[dict[str, Any]] = field(default_factory=list)

    def ratios(self, baseline: "Measured", quantity: str) -> list[float]:
        """For each round that both have finished."""
        key = {"time": "seconds", "peak memory": "peak"}[quantity]
        pairs = zip(self.turns, baseline.turns, strict=False)
        return [own[key] / base[key] for own, base in pairs if own[key] and base[key]]

    def seconds(self) -> float:
        return statistics.median(turn["seconds"] for turn in self.turns)


@dataclass
class Evidence:
    backend: str
    size: str = "full"
    takes_turns: bool = True
    versions: dict[str, str] = field(default_factory=dict)
    start: Outcome = field(default_factory=Outcome)
    checks: dict[str, Checked] = field(default_factory=dict)
    comparisons: dict[str, dict[str, Measured]] = field(default_factory=dict)
    seconds: float = 0.0
    finished: bool = False

    def failures(self) -> list[tuple[str, str, str]]:
        """Each as its place, one line, and a longer text."""
        outcomes: dict[str, Outcome] = {"the backend": self.start, **self.checks}
        for key, contenders in self.comparisons.items():
            outcomes |= {f"{key}: {name}": each for name, each in contenders.items()}
        found = [
            (place, each.failure, each.log) for place, each in outcomes.items() if each.failure
        ]
        for title, checked in self.checks.items():
            failed = (result for result in checked.results if result["status"] == "failed")
            found += [(title, result["name"], result["detail"]) for result in failed]
        return found
