"""`halfstep audit`: runs `halfstep.audit` on a model from the user's code."""

import argparse
from pathlib import Path

from halfstep._audit import audit
from halfstep._cli.factory import loaded
from halfstep._precision import parse_precision
from halfstep._text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        metavar="module:factory",
        help="a function that returns (model, run), where run(model) returns a loss",
    )
    parser.add_argument("--precision", default="fp16", help="fp16 (the default), bf16 or fp8")
    parser.add_argument("--tolerance", type=float, help="the gradient error that still passes")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as one page")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    parser.add_argument("--all", action="store_true", help="print every layer")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 unless the model passes as it is"
    )


def run(args: argparse.Namespace) -> int:
    # Loading and auditing can take minutes, so look at the arguments first.
    precision = parse_precision(args.precision)
    for path in (args.html, args.json):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists.")
    with loaded(args.factory) as (model, batch):
        report = audit(model, batch, precision, tolerance=args.tolerance)
    print(report.table() if args.all else report)
    for path, write in (args.html, report.to_html), (args.json, report.to_json):
        if path:
            write(path)
            print(f"Wrote {printable(path)}")
    return int(args.strict and not report.plain.passed)
