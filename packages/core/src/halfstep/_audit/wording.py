"""The sentences and cells that the terminal and the page share."""

import math
from collections.abc import Iterable

from halfstep._audit.results import Layer, Spread, Trial, Verdict

COLUMNS = (
    *("layer", "dtype", "own error", "total error"),
    *("largest", "headroom", "over", "flushed"),
    *("grad headroom", "grad over", "grad flushed", "grad cosine", "problem"),
)


def label(name: str) -> str:
    return name or "(the model)"


def cells(layer: Layer) -> list[str]:
    agreement = layer.gradient_cosine
    return [
        label(layer.name),
        layer.dtype.replace("bfloat", "bf").replace("float8_", "").replace("float", "fp"),
        percent(layer.own_error),
        percent(layer.total_error),
        f"{layer.activations.largest:.3g}" if layer.activations else "-",
        *_range_cells(layer.activations),
        *_range_cells(layer.gradients),
        "-" if agreement is None else f"{agreement:.4f}",
        layer.problem or "",
    ]


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    if not math.isfinite(share):
        return "inf"
    if 0 < share < 1e-5:
        return "<0.001%"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.3g}%"


def headline(report: Verdict) -> str:
    subject, count = f"{report.model} in {report.precision}", len(report.keep_fp32)
    if report.fp32_fault:
        return f"{report.model} is not finite even in fp32"
    if not report.verified:
        return f"{subject} fails, and the audit found no keep_fp32 list that passes"
    if count:
        return f"{subject} needs {count} {'module' if count == 1 else 'modules'} in fp32"
    return f"{subject} passes on this batch as it is"


def findings(report: Verdict) -> list[str]:
    """What was run and what was found, a sentence each."""
    if report.fp32_fault:
        return [report.fp32_fault, *report.notes]
    lines = [f"In fp32: loss {report.fp32_loss:.6g}.", _trial("As it is", report.plain, report)]
    if report.proposal != report.plain:
        lines.append(_trial("As proposed", report.proposal, report))
    for problem in dict.fromkeys(layer.problem for layer in report.layers if layer.problem):
        names = [label(layer.name) for layer in report.layers if layer.problem == problem]
        lines.append(f"{problem.capitalize()}: {_some(names)}.")
    if report.precision == "fp16":
        lines += _range_findings(report.layers)
    return lines + report.notes


def runtime_arguments(report: Verdict) -> str:
    arguments = [f"precision={report.precision!r}"]
    if report.keep_fp32:
        arguments.append(f"keep_fp32={report.keep_fp32!r}")
    if report.precision == "fp16":
        arguments.append(f"scaler={{'init_scale': {power(report.loss_scale)}}}")
    return f"Runtime(backend, {', '.join(arguments)})"


def _trial(title: str, trial: Trial, report: Verdict) -> str:
    scale = f" at loss scale {power(trial.loss_scale)}" if report.precision == "fp16" else ""
    if trial.gradient_error is None:
        gradients = ""
    elif math.isfinite(trial.gradient_error):
        limit = percent(report.tolerance)
        gradients = f", gradients {percent(trial.gradient_error)} from fp32 (limit {limit})"
    else:
        gradients = ", gradients not finite"
    verdict = "Passes" if trial.passed else "Fails"
    return f"{title}{scale}: loss {trial.loss:.6g}{gradients}. {verdict}."


def _range_findings(layers: list[Layer]) -> Iterable[str]:
    narrow = [layer for layer in layers if layer.dtype == "float16"]
    rooms = [(x.activations.headroom or 0.0, x.name) for x in narrow if x.activations]
    if rooms:
        bits, name = min(rooms, key=lambda room: room[0])
        yield f"Least headroom: {bits:.1f} bits, in {label(name)}."
    if close := [label(name) for bits, name in rooms if 0 <= bits < 1]:
        yield f"Under 1 bit of headroom, so another batch may overflow: {_some(close, 1)}."
    losses = [(x.unscaled_gradients.flushed, x.name) for x in narrow if x.unscaled_gradients]
    share, name = max(losses, key=lambda loss: loss[0], default=(0.0, ""))
    if share > 0.01:
        yield f"Without loss scaling, {percent(share)} of the gradients in {label(name)} become 0."


def _range_cells(spread: Spread | None) -> list[str]:
    if spread is None:
        return ["-"] * 3
    headroom = "-" if spread.headroom is None else f"{spread.headroom:.1f}"
    return [headroom, percent(spread.overflowed), percent(spread.flushed)]


def _some(names: list[str], count: int = 4) -> str:
    rest = len(names) - count
    return ", ".join(names[:count]) + (f" and {rest} more" if rest > 0 else "")


def power(scale: float) -> str:
    return "1" if scale == 1 else f"2**{math.log2(scale):.0f}"
