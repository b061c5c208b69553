"""`halfstep bench`"""

import argparse
import json
import time
from typing import Any

from halfstep._bench.timing import interleave
from halfstep._bench.trial import Trial
from halfstep._cli import factory
from halfstep._cli.options import add_backend_flags, make_backend, positive
from halfstep._demo.model import workload
from halfstep._divergence.error import DivergenceError
from halfstep._errors import BackendUnavailableError
from halfstep._protocols import Backend, optional
from halfstep._text import table
from halfstep.backends._eager import EagerBackend

_MOST_DRIFT = 0.1
_LEAST_GAIN = 0.03
_ROUND_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        nargs="?",
        metavar="module:factory",
        help="returns (model, run), where run(model) is a loss; default: the demo's model",
    )
    add_backend_flags(parser)
    parser.add_argument("--rounds", type=positive, default=11, help="timed turns; default: 11")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    if args.rounds < 2:
        raise ValueError("--rounds must be at least 2, to show a spread.")
    model, run_model = factory.load(args.factory) if args.factory else workload()
    first = make_backend(args.backend, args.option, toy=not args.factory)
    served = optional(first, "precisions") or (first.precision,)
    trials, gradients, left_out = {}, {}, {}
    for precision in dict.fromkeys(["fp32", *served]):
        try:
            if precision in served:
                backend = make_backend(args.backend, args.option, precision, toy=not args.factory)
            else:
                backend = _plain_fp32(first)
            trial = Trial(backend, model, run_model)
            gradients[precision], trials[precision] = trial.gradient(), trial
        except (BackendUnavailableError, DivergenceError) as error:
            if precision == "fp32":
                raise
            left_out[precision] = str(error).splitlines()[0]

    def wait() -> None:
        first.flush(wait=True)

    start = time.perf_counter()
    trials["fp32"].step()
    wait()
    calls = max(1, int(_ROUND_SECONDS / (time.perf_counter() - start)))
    steps = {precision: trial.step for precision, trial in trials.items()}
    ratios, exact = interleave(steps, rounds=args.rounds, calls=calls, wait=wait), gradients["fp32"]
    rows = [
        {
            "precision": precision,
            "step_seconds": ratios[precision].seconds,
            "over_fp32": ratios[precision].median,
            "quartiles": [ratios[precision].low, ratios[precision].high],
            "peak_bytes": trial.peak_bytes(),
            "drift": ((gradients[precision] - exact).norm() / exact.norm().clamp(min=1e-30)).item(),
        }
        for precision, trial in trials.items()
    ]
    report = {"backend": first.name, "precisions": rows, "left_out": left_out, **recommend(rows)}
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def recommend(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The fastest precision whose gradient stays near fp32's. The first row is fp32's."""
    faithful = [row for row in rows if row["drift"] <= _MOST_DRIFT]
    fastest = min(faithful, key=lambda row: row["over_fp32"])
    if fastest["over_fp32"] < 1 - _LEAST_GAIN:
        reason = f"its step takes {fastest['over_fp32']:.2f} times fp32's"
        return {"recommendation": fastest["precision"], "reason": reason}
    reason = "nothing that stays close to it is clearly faster"
    leanest = min(faithful, key=lambda row: row["peak_bytes"] or 0)
    if leanest is not rows[0]:
        saving = 1 - leanest["peak_bytes"] / rows[0]["peak_bytes"]
        reason += f"; {leanest['precision']} saves {saving:.0%} of the memory"
    return {"recommendation": "fp32", "reason": reason}


def _plain_fp32(other: Backend) -> Backend:
    class Plain(EagerBackend):
        name, device_type = "plain", str(other.device)

    return Plain("fp32")


def _as_text(report: dict[str, Any]) -> str:
    rows = [
        (
            row["precision"],
            f"{row['step_seconds'] * 1e3:.2f} ms",
            "{:.2f} ({:.2f} to {:.2f})".format(row["over_fp32"], *row["quartiles"]),
            f"{row['peak_bytes'] / 2**20:,.1f} MiB" if row["peak_bytes"] else "not visible",
            f"{row['drift']:.2%}",
        )
        for row in report["precisions"]
    ]
    lines = [
        table([("precision", "step", "over fp32", "peak memory", "gradient drift"), *rows]),
        "",
    ]
    lines += [table([[f"{name} is left out: {why}"]]) for name, why in report["left_out"].items()]
    lines += [f"On {report['backend']}, use {report['recommendation']}: {report['reason']}."]
    return "\n".join(lines)
