"""Guesses a loop's next call from its earlier ones. Equal histories give equal guesses."""

_MOST_ENTRIES = 100_000


class Forecast:
    """A call is followed by what followed it last time, until a run is as long as it once was.

    That learns a window of any size, and whatever else happens on every nth step.
    """

    def __init__(self) -> None:
        self._previous = ""
        self._runs: dict[str, tuple[str, int]] = {}
        """For each call, its latest successor and how many times in a row that came."""
        self._after_runs: dict[tuple[str, str, int], str] = {}

    def next_call(self) -> str:
        successor, length = self._runs.get(self._previous, ("", 0))
        return self._after_runs.get((self._previous, successor, length), successor)

    def learn(self, call: str) -> None:
        if len(self._runs) + len(self._after_runs) > _MOST_ENTRIES:
            self._runs, self._after_runs = {}, {}
        successor, length = self._runs.get(self._previous, ("", 0))
        if call != self.next_call():
            self._after_runs[self._previous, successor, length] = call
        self._runs[self._previous] = call, length + 1 if call == successor else 1
        self._previous = call
