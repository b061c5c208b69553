"""Runs the parts in order, each within its time, and rewrites the report as it goes."""

import math
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tools.evidence.plan import CHECK_SECONDS, COMPARISONS, SIZES, Comparison, Contender
from tools.evidence.processes import ROOT, Job, Stopped
from tools.evidence.report import markdown
from tools.evidence.results import Checked, Evidence, Measured, Outcome

BUDGET = 510
"""Seconds. Each part's own limit grows with a larger one."""
_START_SECONDS = 90
_LEAST_SECONDS = 20
"""With less than this left, a part is not begun."""
_NO_TIME = "the time was used up. Run this part alone, with --only."
_ROOM_FOR_ALL = 75 * 2**30
_FP8, _UNDER_FP8 = "cuda-fp8", "cuda"


class _Entrant(NamedTuple):
    job: Job
    measured: Measured


class Session:
    def __init__(self, backend: str, output: Path, budget: float, rounds: int) -> None:
        self.evidence, self._output, self._rounds = Evidence(backend), output, rounds
        self._started, self._budget = time.monotonic(), budget
        self._jobs: list[Job] = []
        self._machine: dict[str, Any] = {}

    def run(self, parts: Collection[str], size: str | None) -> None:
        try:
            self._write()
            if self._look_at_the_machine(size):
                self._check(parts)
                for key in (key for key in COMPARISONS if key in parts):
                    self._compare(key)
            self.evidence.finished = True
        finally:
            for job in self._jobs:
                job.close()
            self._write()

    def _look_at_the_machine(self, size: str | None) -> bool:
        evidence, deadline = self.evidence, self._deadline(_START_SECONDS)
        job = self._start("machine", backend=evidence.backend)
        while "name" not in self._machine:
            if (message := self._receive(job, evidence.start, deadline)) is None:
                return False
            evidence.versions |= message["versions"]
            self._machine = message
        job.close()
        on_cpu, evidence.backend = self._machine["on_cpu"], self._machine["name"]
        evidence.size = size or ("small" if on_cpu else "full")
        # A TPU or a NeuronCore belongs to one process, and a small card has room for one model.
        room = 1 if evidence.size == "small" else _ROOM_FOR_ALL
        evidence.takes_turns = on_cpu or self._machine["memory"] >= room
        return True

    def _backend(self, precision: str) -> tuple[str, dict[str, Any]]:
        """The backend and its options. fp8 is a backend of its own, which a CPU can emulate."""
        name = self.evidence.backend
        if precision != "fp8":
            return _UNDER_FP8 if name == _FP8 else name, {}
        options: dict[str, Any] = {"min_features": 16} if self.evidence.size == "small" else {}
        if self._machine["on_cpu"]:
            return _FP8, options | {"emulate": True, "device": "cpu"}
        return (_FP8, options) if name in (_FP8, _UNDER_FP8) else (name, {})

    def _check(self, parts: Collection[str]) -> None:
        backends = dict(map(self._backend, ("bf16", "fp8")))
        wanted: list[tuple[str, str, dict[str, Any]]] = []
        for name, options in backends.items() if "conformance" in parts else ():
            wanted += [
                (f"conformance of {name}", "conformance", {"backend": name, "options": options})
            ]
        for name in backends if "tests" in parts else ():
            paths = sorted(ROOT.glob(f"packages/{name}/tests/test_*_gpu.py"))
            wanted += [(f"tests in {path.name}", "tests", {"path": str(path)}) for path in paths]
        # They time nothing, so they run side by side where the device allows.
        for group in self._groups(wanted):
            if self._out_of_time():
                self.evidence.checks |= {title: Checked(absent=_NO_TIME) for title, *_ in group}
                continue
            deadline = self._deadline(CHECK_SECONDS)
            jobs = {title: self._start(kind, **arguments) for title, kind, arguments in group}
            for title, job in jobs.items():
                self._collect(title, job, deadline)

    def _collect(self, title: str, job: Job, deadline: float) -> None:
        print(f"{self._elapsed():4.0f} s  {title}", flush=True)
        checked, running = self.evidence.checks.setdefault(title, Checked()), ""
        while (message := self._receive(job, checked, deadline)) and "done" not in message:
            running = message.get("running", running)
            checked.results += [message] if "status" in message else []
        checked.failure += f", in {running}" if checked.failure and running else ""
        job.close()

    def _compare(self, key: str) -> None:
        comparison = COMPARISONS[key]
        print(f"{self._elapsed():4.0f} s  {comparison.title}", flush=True)
        found = self.evidence.comparisons[key] = {c.name: Measured() for c in comparison.contenders}
        together = comparison.takes_turns_at(self.evidence.size)
        for group in self._groups(comparison.contenders, together):
            deadline, reason = self._deadline(comparison.seconds), ""
            if comparison.compiled and self._machine["lazy"]:
                reason = "this device compiles every step, so the eager figures are compiled ones."
            elif self._out_of_time():
                reason = _NO_TIME
            for contender in group:
                found[contender.name].absent = reason
            if not reason:
                entrants = [_Entrant(self._enter(c, comparison), found[c.name]) for c in group]
                self._race(entrants, comparison.compiled, deadline)

    def _enter(self, contender: Contender, comparison: Comparison) -> Job:
        size = self.evidence.size
        backend, options = self._backend(contender.precision)
        options |= {"precision": contender.precision, **contender.options}
        if comparison.compiled or "compile" in options:
            options["compile"] = {**options.get("compile", {}), "backend": SIZES[size].compiler}
        arguments = {"loop": contender.loop, "size": size, "model": comparison.model}
        arguments["batch"] = comparison.batch_at(size)
        return self._start("contender", backend=backend, options=options, **arguments)

    def _race(self, entrants: list[_Entrant], compiled: bool, deadline: float) -> None:
        running = self._first_steps(entrants, compiled, deadline - min(20, _left(deadline) / 4))
        longest = 0.0
        for number in range(self._rounds):
            if not running or (number and 1.2 * longest > _left(deadline)):
                break
            began, first = time.monotonic(), number % len(running)
            order = running[first:] + running[:first]
            for each in order:
                if not self._take_turn(each, deadline if each is order[-1] else _most_of(deadline)):
                    running.remove(each)
            longest = max(longest, time.monotonic() - began)
        for each in entrants:
            each.job.close()

    def _first_steps(
        self, entrants: list[_Entrant], compiled: bool, deadline: float
    ) -> list[_Entrant]:
        """Compilers work side by side. Eager steps would take too much memory for that."""
        started = [each for each in entrants if self._receive(*each, deadline) is not None]
        for each in started if compiled else ():
            each.job.proceed()
        for each in started:
            if not compiled:
                each.job.proceed()
            limit = deadline if compiled or each is started[-1] else _most_of(deadline)
            each.measured.first_step = self._receive(*each, limit) or {}
        return [each for each in started if each.measured.first_step]

    def _take_turn(self, entrant: _Entrant, deadline: float) -> bool:
        entrant.job.proceed()
        if (turn := self._receive(*entrant, deadline)) is None:
            return False
        entrant.measured.turns.append(turn)
        if not math.isfinite(turn["loss"]):
            entrant.measured.failure = f"its loss is {turn['loss']}"
        return True

    def _receive(self, job: Job, outcome: Outcome, deadline: float) -> dict[str, Any] | None:
        """The job's next message, or None if it has ended, with the reason in `outcome`."""
        self._write()
        try:
            message = job.receive(deadline)
        except Stopped as reason:
            job.close()
            outcome.failure, outcome.log = str(reason), job.log
            return None
        outcome.absent = message.get("absent", "")
        return None if outcome.absent else message

    def _groups(self, members: list[Any], together: bool = True) -> list[list[Any]]:
        together = together and self.evidence.takes_turns
        return [members] if together else [[member] for member in members]

    def _start(self, function: str, **arguments: Any) -> Job:
        self._jobs.append(Job(function, **arguments))
        return self._jobs[-1]

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _out_of_time(self) -> bool:
        return self._elapsed() + _LEAST_SECONDS > self._budget

    def _deadline(self, seconds: float) -> float:
        own = time.monotonic() + seconds * max(1, self._budget / BUDGET)
        return min(own, self._started + self._budget)

    def _write(self) -> None:
        self.evidence.seconds = self._elapsed()
        draft = self._output.with_name(f"{self._output.name}.draft")
        draft.write_text(markdown(self.evidence), encoding="utf-8")
        draft.replace(self._output)


def _left(deadline: float) -> float:
    return deadline - time.monotonic()


def _most_of(deadline: float) -> float:
    """One that hangs must leave some time to those after it."""
    return deadline - 0.3 * _left(deadline)
