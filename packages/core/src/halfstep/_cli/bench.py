"""`halfstep bench`"""

import argparse
import json
import time
from contextlib import nullcontext, suppress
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
from halfstep.backends._registry import get_backend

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
    parser.add_argument("--compile", action="store_true", help="compile the model in every setting")
    parser.add_argument("--rounds", type=positive, default=11, help="timed turns; default: 11")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    if args.rounds < 2:
        raise ValueError("--rounds must be at least 2, to show a spread.")
    first = make_backend(args.backend, args.option, toy=not args.factory)
    with factory.loaded(args.factory) if args.factory else nullcontext(workload()) as chosen:
        report = _measure(args, first, chosen)
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def _measure(args: argparse.Namespace, first: Backend, chosen: factory.Workload) -> dict[str, Any]:
    model, run_model = chosen
    served = optional(first, "precisions") or (first.precision,)
    trials, gradients, left_out = {}, {}, {}
    # Whoever can run fp8 can run bf16, so that is what fp8 must beat.
    compared = ("fp32", "bf16", *served) if "fp8" in served else ("fp32", *served)
    settings = {precision: (precision, "fp32") for precision in compared}
    settings |= {_label(p, "bf16"): (p, "bf16") for p in compared if p in ("bf16", "fp8")}
    for label, (precision, weights) in settings.items():
        try:
            if precision in served:
                backend = make_backend(args.backend, args.option, precision, toy=not args.factory)
            else:
                backend = _beside(first, precision)
            trial = Trial(backend, model, run_model, weights, args.compile)
            gradients[label], trials[label] = trial.gradient(), trial
        except RuntimeError as error:
            # With bf16 weights, a model's own code may mix dtypes that torch refuses to.
            expected = isinstance(error, (BackendUnavailableError, DivergenceError))
            if label == "fp32" or not (expected or weights == "bf16"):
                raise
            left_out[label] = str(error).splitlines()[0]

    def wait() -> None:
        first.flush(wait=True)

    start = time.perf_counter()
    trials["fp32"].step()
    wait()
    calls = max(1, int(_ROUND_SECONDS / (time.perf_counter() - start)))
    steps = {label: trial.step for label, trial in trials.items()}
    ratios, exact = interleave(steps, rounds=args.rounds, calls=calls, wait=wait), gradients["fp32"]
    rows = [
        {
            "backend": trial.rt.backend.name,
            "precision": settings[label][0],
            "weights": trial.weights,
            "step_seconds": ratios[label].seconds,
            "over_fp32": ratios[label].median,
            "quartiles": [ratios[label].low, ratios[label].high],
            "peak_bytes": trial.peak_bytes(),
            "drift": ((gradients[label] - exact).norm() / exact.norm().clamp(min=1e-30)).item(),
        }
        for label, trial in trials.items()
    ]
    bf16 = {row["weights"]: row["over_fp32"] for row in rows if row["precision"] == "bf16"}
    for row in rows:
        if row["precision"] == "fp8" and row["weights"] in bf16:
            row["over_bf16"] = row["over_fp32"] / bf16[row["weights"]]
    # Programs that read the JSON find one row for each precision in the first list.
    return {
        "backend": first.name,
        "precisions": [row for row in rows if row["weights"] == "fp32"],
        "bf16_weights": [row for row in rows if row["weights"] == "bf16"],
        "left_out": left_out,
        **recommend(rows),
    }


def recommend(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The fastest setting whose gradient stays near fp32's. The first row is fp32's."""
    faithful = [row for row in rows if row["drift"] <= _MOST_DRIFT]
    worthwhile = [row for row in faithful if row.get("over_bf16", 0) < 1 - _LEAST_GAIN]
    best = min(worthwhile, key=lambda row: row["over_fp32"])
    reason = f"its step takes {best['over_fp32']:.2f} times fp32's"
    if best["over_fp32"] >= 1 - _LEAST_GAIN:
        best, reason = rows[0], "nothing that stays close to it is clearly faster"
    leanest = min(faithful, key=lambda row: row["peak_bytes"] or 0)
    if best["peak_bytes"] and leanest["peak_bytes"] < best["peak_bytes"]:
        saving = 1 - leanest["peak_bytes"] / best["peak_bytes"]
        label = _label(leanest["precision"], leanest["weights"])
        reason += f"; {label} saves {saving:.0%} of the memory"
    return {"recommendation": best["precision"], "weights": best["weights"], "reason": reason}


def _label(precision: str, weights: str) -> str:
    return precision if weights == "fp32" else f"{precision} with weights={weights}"


def _beside(other: Backend, precision: str) -> Backend:
    """What a user would take for a precision that `other` lacks, on the same device."""
    with suppress(BackendUnavailableError):
        if (backend := get_backend("auto", precision=precision)).device == other.device:
            return backend

    class Plain(EagerBackend):
        name, device_type = "plain", str(other.device)

    return Plain(precision)


def _as_text(report: dict[str, Any]) -> str:
    measured = {
        _label(r["precision"], r["weights"]): r
        for r in report["precisions"] + report["bf16_weights"]
    }
    rows = [
        (
            row["precision"],
            row["weights"],
            f"{row['step_seconds'] * 1e3:.2f} ms",
            "{:.2f} ({:.2f} to {:.2f})".format(row["over_fp32"], *row["quartiles"]),
            f"{row['peak_bytes'] / 2**20:,.1f} MiB" if row["peak_bytes"] else "not visible",
            f"{row['drift']:.2%}",
        )
        for row in measured.values()
    ]
    lines = [
        table(
            [("precision", "weights", "step", "over fp32", "peak memory", "gradient drift"), *rows]
        ),
        "",
    ]
    lines += [table([[f"{name} is left out: {why}"]]) for name, why in report["left_out"].items()]
    lines += [
        f"{label} takes {row['over_bf16']:.2f} times as long as {_label('bf16', row['weights'])}."
        for label, row in measured.items()
        if "over_bf16" in row
    ]
    choice = _label(report["recommendation"], report["weights"])
    lines += [f"On {measured[choice]['backend']}, use {choice}: {report['reason']}."]
    return "\n".join(lines)
