"""The evidence as Markdown."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator

from tools.evidence.plan import COMPARISONS, SIZES, TARGETS
from tools.evidence.results import Checked, Evidence, Measured, Outcome

_FULL_TEXTS = 25
"""One fault can fail a hundred tests."""


def markdown(evidence: Evidence) -> str:
    failures = evidence.failures()
    state = "It took" if evidence.finished else "**This report is unfinished.** So far it has taken"
    blocks = [
        f"# halfstep on {_text(evidence.backend)}",
        f"{state} {evidence.seconds:.0f} s. Failures: {len(failures)}.",
        _table(["Component", "Version"], evidence.versions.items()),
        *_targets(evidence),
        *_checks(evidence.checks),
        *_comparisons(evidence),
        *(["## Failures"] if failures else []),
    ]
    for index, (place, line, text) in enumerate(failures):
        blocks.append(f"**{_text(place)}**: {_text(line)}")
        blocks += [_fenced(text)] if text and index < _FULL_TEXTS else []
    return "\n\n".join(blocks) + "\n"


def _targets(evidence: Evidence) -> Iterator[str]:
    judged = evidence.size == "full" and any("H100" in each for each in evidence.versions.values())
    rows = []
    for target in TARGETS:
        found = evidence.comparisons.get(target.comparison, {})
        own, base = (found.get(each, Measured()) for each in (target.contender, target.baseline))
        ratios = [] if own.failure or base.failure else own.ratios(base, target.quantity)
        verdict = "unmeasured"
        if ratios and judged:
            verdict = "met" if statistics.median(ratios) <= target.limit else "missed"
        rows.append([target.title, target.quantity, f"{target.limit:.2f}", _ratio(ratios), verdict])
    yield "## Targets for an H100"
    yield _table(["Ratio", "Of", "At most", "Here", "On an H100"], rows)
    if not judged:
        yield "This is not an H100 at full size, so these figures neither meet nor miss them."


def _checks(checks: dict[str, Checked]) -> Iterator[str]:
    for title, checked in checks.items():
        yield f"## {_text(title[0].upper() + title[1:])}"
        counts = Counter(result["status"] for result in checked.results)
        tally = ", ".join(
            f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")
        )
        yield _text(_state(checked) if checked.absent else f"{tally}. {_state(checked)}".strip())
        if checked.results:
            rows = [
                (each["name"], each["status"], _last_line(each["detail"]))
                for each in checked.results
            ]
            table = _table(["Check", "Result", "Detail"], rows)
            yield f"<details><summary>Each check</summary>\n\n{table}\n\n</details>"


def _comparisons(evidence: Evidence) -> Iterator[str]:
    if not evidence.comparisons:
        return
    size = SIZES[evidence.size]
    yield "## Training steps"
    order = "in turns" if evidence.takes_turns else "one after another"
    yield (
        "Each model has random weights, and trains on one batch with AdamW and a clip. Where none "
        f"is named, it is a Llama of width {size.width:,} and depth {size.layers}. Each contender "
        f"has a process of its own, and they run {order} unless a heading says otherwise, with "
        f"{size.steps} steps between waits. A ratio is to "
        "the first row: the median over the rounds, with its range. The hand-written loop has "
        "fused AdamW where the device does, and is in fp32 on a CPU that emulates 16 bits. The "
        f"others get the plain `AdamW(...)`. The compiler is `{size.compiler}`."
    )
    for key, found in evidence.comparisons.items():
        comparison, baseline = COMPARISONS[key], next(iter(found.values()))
        rows, length = comparison.batch_at(evidence.size)
        count = max(each.first_step.get("parameters", 0) for each in found.values())
        apart = ", one after another" * (not comparison.takes_turns_at(evidence.size))
        yield f"### {comparison.title}, {count / 1e6:,.1f}M parameters, {rows} x {length:,}{apart}"
        header = ["Contender", "Step", "Ratio", "Peak memory", "Ratio", "Host waits per step"]
        header += ["Last loss", "Rounds", "First step", "Note"]
        yield _table(header, ([name, *_cells(each, baseline)] for name, each in found.items()))


def _cells(measured: Measured, baseline: Measured) -> list[str]:
    if not measured.turns:
        return [""] * 8 + [_state(measured)]
    last = measured.turns[-1]
    waits = last["waits"]
    places = f" ({', '.join(sorted(set(waits)))})" if waits else ""
    return [
        f"{measured.seconds() * 1e3:,.1f} ms",
        _ratio(measured.ratios(baseline, "time")),
        f"{last['peak'] / 2**20:,.0f} MiB" if last["peak"] else "unknown",
        _ratio(measured.ratios(baseline, "peak memory")[-1:]),
        "not counted" if waits is None else f"{len(waits)}{places}",
        f"{last['loss']:.3f}",
        str(len(measured.turns)),
        f"{measured.first_step['seconds']:.0f} s",
        _state(measured) or measured.first_step["note"],
    ]


def _state(outcome: Outcome) -> str:
    if outcome.failure:
        return f"Failed: {outcome.failure}"
    return outcome.absent and f"Not run: {outcome.absent}"


def _ratio(ratios: list[float]) -> str:
    if not ratios:
        return ""
    low, median, high = (f"{pick(ratios):.3f}" for pick in (min, statistics.median, max))
    return median if low == high else f"{median} ({low} to {high})"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell[:300]) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """Errors and names stay text. An underscore inside a word is no markup."""
    return re.sub(r"[\\`*\[\]<>|&~]|\b_|_\b", r"\\\g<0>", _printable(" ".join(text.split())))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([f"{fence}text", *map(_printable, text.splitlines()[-60:]), fence])


def _printable(text: str) -> str:
    """halfstep has one too, but the report must come out even if halfstep cannot be imported."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
