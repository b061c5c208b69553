"""`halfstep backends`"""

import argparse
import dataclasses
import json

from halfstep._text import printable, table
from halfstep.backends._registry import BackendInfo, list_backends, not_installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    backends = list_backends() + [
        BackendInfo(name, False, f"not installed; run {command}")
        for name, command in not_installed().items()
    ]
    if args.json:
        print(json.dumps([dataclasses.asdict(backend) for backend in backends], indent=2))
        return 0
    rows = [
        (each.name, "yes" if each.available else "no", " ".join(each.precisions), each.reason or "")
        for each in backends
    ]
    print(table([("backend", "runs here", "precisions", "why not"), *rows]))
    for backend in backends:
        if backend.available and backend.details:
            print(f"\n{printable(backend.name)}")
            print(table((f"  {key}", value) for key, value in backend.details.items()))
    return 0
