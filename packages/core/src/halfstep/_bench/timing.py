"""Times contenders in turns, so that a drifting machine affects them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """The median of per-round ratios to the baseline, with its quartiles."""

    median: float
    low: float
    high: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def interleave(
    steps: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    calls: int = 1,
    warmup: int = 3,
    clock: Callable[[], float] = time.perf_counter,
    before: Callable[[str], object] = lambda name: None,
    wait: Callable[[], object] = lambda: None,
) -> dict[str, Ratio]:
    """Compare each step with the first. `before` is untimed, and `wait` lets the device finish."""
    names = list(steps)
    for name in names * warmup:
        before(name)
        steps[name]()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            before(name)
            wait()
            start = clock()
            for _ in range(calls):
                steps[name]()
            wait()
            seconds[name].append((clock() - start) / calls)
    results = {}
    for name in names:
        ratios = [own / base for own, base in zip(seconds[name], seconds[names[0]], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        results[name] = Ratio(median, low, high, statistics.median(seconds[name]))
    return results
