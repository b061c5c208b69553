"""Runs the checks, by itself or under pytest."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from halfstep._errors import BackendUnavailableError
from halfstep._protocols import Backend, optional
from halfstep._ranks.operations import gather_objects
from halfstep.testing._checks import CHECKS
from halfstep.testing._workload import NotApplicable

MakeBackend = Callable[..., Backend]


@dataclass(frozen=True)
class CheckResult:
    check: str
    precision: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


def run_checks(
    make_backend: MakeBackend, checks: Iterable[str] = tuple(CHECKS)
) -> list[CheckResult]:
    """Run the checks at each precision that the backend serves. Every rank calls it.

    `make_backend` takes an optional `precision` keyword, and returns a new backend each time.
    """
    first = make_backend()
    results = []
    for check in checks:
        for precision in optional(first, "precisions") or (first.precision,):
            with _quiet():
                own = _run_one(check, precision, make_backend)
            by_rank = gather_objects(first.collectives, own)
            failed = [
                (rank, detail)
                for rank, (status, detail) in enumerate(by_rank)
                if status == "failed"
            ]
            if failed and len(by_rank) > 1:
                own = ("failed", "rank {}: {}".format(*failed[0]))
            results.append(CheckResult(check, precision, *own))
    return results


class BackendTests:
    """A pytest base class with one test per check. A subclass adds the `make_backend` fixture."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "check" in metafunc.fixturenames:
            metafunc.parametrize("check", list(CHECKS))

    def test_conformance(self, make_backend: MakeBackend, check: str) -> None:
        results = run_checks(make_backend, [check])
        if failures := [f"{r.precision}: {r.detail}" for r in results if r.status == "failed"]:
            raise AssertionError("\n".join(failures))
        if all(result.status == "skipped" for result in results):
            import pytest

            pytest.skip(results[0].detail)


def _run_one(check: str, precision: str, make_backend: MakeBackend) -> tuple[Any, str]:
    try:
        make_backend(precision=precision)
    except BackendUnavailableError as error:  # this hardware lacks the precision
        return "skipped", str(error)
    try:
        return "passed", CHECKS[check](lambda: make_backend(precision=precision))
    except NotApplicable as reason:
        return "skipped", str(reason)
    except AssertionError as error:
        return "failed", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"


@contextmanager
def _quiet() -> Iterator[None]:
    """Dozens of runtimes would each repeat the backend's notices."""
    logger = logging.getLogger("halfstep")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
