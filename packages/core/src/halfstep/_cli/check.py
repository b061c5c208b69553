"""`halfstep check`"""

import argparse
import dataclasses
import functools
import json
import os
import platform
from collections import Counter
from typing import Any

import torch

import halfstep
from halfstep._cli.options import add_backend_flags, make_backend, positive
from halfstep._text import table
from halfstep.backends._registry import resolve
from halfstep.testing import run_checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the backend to check")
    parser.add_argument("--nproc", type=positive, default=1, help="how many ranks to start")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add_backend_flags(parser, name=False)


def run(args: argparse.Namespace) -> int:
    name, _ = resolve(args.name)
    if args.nproc == 1:
        report = _check(name, args.option)
    else:
        report = halfstep.launch(
            _check_quietly, args.nproc, (name, args.option), start_method="spawn"
        )[0]
    if report.pop("rank") == 0:
        print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0 if report["passed"] else 1


def _check_quietly(name: str, options: list[tuple[str, Any]]) -> dict[str, Any]:
    os.dup2(2, 1)  # some transports announce themselves on stdout, which is for the report
    return _check(name, options)


def _check(name: str, options: list[tuple[str, Any]]) -> dict[str, Any]:
    make = functools.partial(make_backend, name, options)
    backend = make()
    results = run_checks(make)
    environment = {
        "backend": " ".join([name, *(f"{key}={value}" for key, value in options)]),
        "device": str(backend.device),
        "ranks": backend.collectives.world_size,
        "halfstep": halfstep.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        **backend.describe(),
    }
    return {
        "rank": backend.collectives.rank,
        "passed": all(result.status != "failed" for result in results),
        "environment": environment,
        "checks": [dataclasses.asdict(result) for result in results],
    }


def _as_text(report: dict[str, Any]) -> str:
    checks = report["checks"]
    counts = Counter(check["status"] for check in checks)
    summary = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    rows = [checks[0].keys(), *(check.values() for check in checks)]
    return "\n\n".join([table(report["environment"].items()), table(rows), summary])
