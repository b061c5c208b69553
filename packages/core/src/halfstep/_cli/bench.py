"""`halfstep bench`"""

import argparse
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from halfstep._bench.search import Row, Search, Setting, faithful, fastest, leanest
from halfstep._cli import factory
from halfstep._cli.options import add_backend_flags, make_backend, positive
from halfstep._demo.model import workload
from halfstep._errors import BackendUnavailableError
from halfstep._protocols import Backend, optional
from halfstep._text import table
from halfstep.backends._eager import EagerBackend
from halfstep.backends._registry import get_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        nargs="?",
        metavar="module:factory",
        help="returns (model, run), where run(model) is a loss; default: a transformer",
    )
    add_backend_flags(parser)
    parser.add_argument("--compile", action="store_true", help="compile the model in every setting")
    parser.add_argument("--rounds", type=positive, default=11, help="most timed turns; default: 11")
    parser.add_argument("--budget", type=positive, default=300, help="seconds; default: 300")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    if args.rounds < 2:
        raise ValueError("--rounds must be at least 2, to show a spread.")
    started, first = time.monotonic(), make_backend(args.backend, args.option, toy=False)
    toy = not args.factory and first.device.type == "cpu"

    @functools.cache
    def backends(precision: str | None) -> Backend:
        if precision in (None, first.precision, *optional(first, "precisions")):
            return make_backend(args.backend, args.option, precision, toy=toy)
        return _beside(first, precision)

    def announce(setting: Setting) -> None:
        seconds = time.monotonic() - started
        print(f"{seconds:4.0f} of {args.budget} s  {_label(setting)}", file=sys.stderr, flush=True)

    chosen = factory.loaded(args.factory) if args.factory else nullcontext(workload(large=not toy))
    with chosen as (model, run_model), _quietly():
        budget = args.budget - (time.monotonic() - started)
        search = Search(backends, model, run_model, args.rounds, budget)
        search.run({"compile": True} if args.compile else {}, announce)
    for row in search.rows:
        row["line"] = _line(row, search.default, dict(args.option))
    print(json.dumps(_as_json(search), indent=2) if args.json else _as_text(search))
    return 0


@contextmanager
def _quietly() -> Iterator[None]:
    """Each trial would repeat the backend's guesses about speed, and the profiler its log."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    logger = logging.getLogger("halfstep")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _beside(other: Backend, precision: object) -> Backend:
    """What a user would take for a precision that `other` lacks, on the same device."""
    with suppress(BackendUnavailableError):
        if (backend := get_backend("auto", precision=precision)).device == other.device:
            return backend

    class Plain(EagerBackend):
        name, device_type = "plain", str(other.device)

    return Plain(precision)


def _line(row: Row, default: Backend, options: dict[str, Any]) -> str:
    arguments = row["setting"] | (options if row["backend"] == default.name else {})
    for name, usual in ("precision", default.precision), ("weights", "fp32"):
        if arguments[name] == usual:
            del arguments[name]
    words = [repr(row["backend"]), *(f"{name}={value!r}" for name, value in arguments.items())]
    return f"Runtime({', '.join(words)})".replace("'", '"')


def _label(setting: Setting) -> str:
    options = {k: v for k, v in setting.items() if k != "precision" and v != "fp32"}
    words = [name if value is True else f"{name}={value}" for name, value in options.items()]
    return ", ".join([setting["precision"], *words])


def _as_json(search: Search) -> dict[str, Any]:
    plain = [
        row for row in search.rows if row["setting"].keys() == search.rows[0]["setting"].keys()
    ]
    bf16 = {row["weights"]: row["over_fp32"] for row in plain if row["precision"] == "bf16"}
    for row in plain:
        if row["precision"] == "fp8" and row["weights"] in bf16:
            row["over_bf16"] = row["over_fp32"] / bf16[row["weights"]]
    best = fastest(search.rows)
    return {
        "backend": search.default.name,
        "by_hand": {
            "precision": search.by_hand.backend.precision,
            "peak_bytes": search.by_hand_bytes,
        },
        "precisions": [row for row in plain if row["weights"] == "fp32"],
        "bf16_weights": [row for row in plain if row["weights"] == "bf16"],
        "options": [row for row in search.rows if row not in plain],
        "left_out": {_label(setting): why for setting, why in search.left_out},
        "recommendation": best["precision"],
        "weights": best["weights"],
        "fastest": best,
        "leanest": leanest(search.rows),
    }


def _as_text(search: Search) -> str:
    header = ("setting", "step", "over by hand", "peak memory", "over by hand", "gradient drift")
    rows = [
        (
            _label(row["setting"]),
            f"{row['step_seconds'] * 1e3:.2f} ms",
            "{:.2f} ({:.2f} to {:.2f})".format(row["over_by_hand"], *row["quartiles"]),
            f"{row['peak_bytes'] / 2**20:,.1f} MiB" if row["peak_bytes"] else "not visible",
            f"{row['peak_over_by_hand']:.2f}" if row["peak_over_by_hand"] else "",
            f"{row['drift']:.2%}" + ("" if faithful([row]) else ", too far"),
        )
        for row in search.rows
    ]
    lines = [table([header, *rows]), ""]
    reasons: dict[str, list[str]] = {}
    for setting, why in search.left_out:
        reasons.setdefault(why, []).append(_label(setting))
    for why, labels in reasons.items():
        lines += [table([[f"{'; '.join(labels)} {'are' if labels[1:] else 'is'} left out: {why}"]])]
    precision = search.by_hand.backend.precision
    lines += [f"By hand is a plain loop in {precision}, with fp32 weights and fused AdamW.", ""]
    for title, row in ("Fastest", fastest(search.rows)), ("Leanest", leanest(search.rows)):
        memory = f", {ratio:.2f} of its memory" if (ratio := row["peak_over_by_hand"]) else ""
        lines += [f"{title}: {row['line']}  # {row['over_by_hand']:.2f} of its time{memory}"]
    return "\n".join(lines)
