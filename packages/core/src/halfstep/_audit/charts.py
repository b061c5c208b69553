"""Three charts over one axis of depth: activations, gradients and error."""

import html
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from halfstep._audit import wording
from halfstep._audit.results import Spread, Verdict
from halfstep._text import printable

_WIDTH, _LEFT, _RIGHT = 1200, 56, 1130
_PANEL, _GAP = 150, 42
_BOTTOM = 3 * (_PANEL + _GAP)
_LETTER = 7
"""About the width of one character."""


def escape(text: str) -> str:
    return html.escape(printable(text))


@dataclass(frozen=True)
class _Axis:
    """A panel's logarithmic scale, from 10**low to 10**high."""

    top: float
    low: float
    high: float

    def y(self, value: float) -> float:
        power = min(max(math.log10(value), self.low), self.high) if value > 0 else self.low
        return self.top + _PANEL * (self.high - power) / (self.high - self.low)

    def ticks(self) -> range:
        step = math.ceil((self.high - self.low) / 6)
        return range(math.ceil(self.low / step) * step, math.floor(self.high) + 1, step)


class Charts:
    def __init__(self, report: Verdict) -> None:
        self._report = report
        self._layers = report.layers
        self._step = (_RIGHT - _LEFT) / len(report.layers)

    def svg(self) -> str:
        scale = self._report.plain.loss_scale
        scaled = f" × {wording.power(scale)}" if scale != 1 else ""  # noqa: RUF001
        parts = [
            *self._magnitudes(0, "Activations", [x.activations for x in self._layers]),
            *self._magnitudes(1, f"Gradients{scaled}", [x.gradients for x in self._layers]),
            *self._errors(2),
            *self._depth(),
            *self._markers(),
            *self._columns(),
        ]
        opening = f'<svg viewBox="0 0 {_WIDTH} {_BOTTOM + 42}" aria-label="Layers by depth">'
        return "\n".join([opening, *parts, "</svg>"])

    def _magnitudes(
        self, panel: int, title: str, spreads: Sequence[Spread | None]
    ) -> Iterator[str]:
        present = [spread for spread in spreads if spread]
        # bf16's and fp32's limits lie so far out that they would flatten the picture.
        bounded = [spread for spread in present if spread.floor > 1e-38]
        values = [v for s in present for v in (s.first_percentile, s.largest)] or [1.0]
        limits = [v for s in bounded for v in (s.floor, s.ceiling)]
        low = max(min(values), min(limits or [max(values) / 1e9]) / 1e3)
        low, high = min([low, *limits]), max(values + limits)
        axis = _Axis(_top(panel), math.log10(low) - 0.8, math.log10(high) + 0.8)
        yield _heading(
            axis,
            title,
            ("narrow", "largest to median"),
            ("narrow faint", "to 1st percentile"),
            ("fp32", "runs in fp32"),
            ("fits", "the format's range"),
            ("over", "overflows"),
            ("under", "flushes to 0"),
        )
        if self._report.precision == "fp8":
            for index, spread in enumerate(spreads):
                if spread:
                    yield self._bar(index, axis, spread.floor, spread.ceiling, "fits", 1.02)
        else:
            floor, ceiling = (min(limits), max(limits)) if limits else (0.0, math.inf)
            top, height = axis.y(ceiling), axis.y(floor) - axis.y(ceiling)
            yield _rect(_LEFT, top, _RIGHT - _LEFT, height, "fits")
            for limit in (floor, ceiling) if limits else ():
                yield _text(_RIGHT + 6, axis.y(limit) + 4, f"{limit:.{5 if limit > 1 else 1}g}")
        yield from _grid(axis, {tick: f"1e{tick}" if tick else "1" for tick in axis.ticks()})
        for index, spread in enumerate(spreads):
            if spread is None:
                continue
            least, largest = spread.first_percentile, spread.largest
            tone = "fp32" if self._layers[index].dtype in ("float32", "float64") else "narrow"
            yield self._bar(index, axis, least, spread.median, f"{tone} faint")
            yield self._bar(index, axis, spread.median, largest, tone)
            if spread.overflowed:
                yield self._bar(index, axis, max(least, spread.ceiling), largest, "over")
                centre = f'cx="{self._x(index):.1f}" cy="{axis.y(largest):.1f}"'
                yield f'<circle class="over" {centre} r="4"/>'
            if least < spread.floor:
                yield self._bar(index, axis, least, min(largest, spread.floor), "under")

    def _errors(self, panel: int) -> Iterator[str]:
        series = {
            "total": [layer.total_error for layer in self._layers],
            "gradient": [layer.gradient_error for layer in self._layers],
        }
        axis = _Axis(_top(panel), -5 if self._report.precision == "fp16" else -4, 0.5)
        yield _heading(
            axis,
            "Error against fp32",
            ("narrow", "added by the layer"),
            ("ink", "total, with what it inherits"),
            ("under", "in its gradients"),
            ("over", "not finite"),
        )
        yield from _grid(axis, {tick: wording.percent(10.0**tick) for tick in axis.ticks()})
        for index, layer in enumerate(self._layers):
            if layer.own_error and layer.own_error > 10**axis.low:
                tone = "over" if layer.own_error == math.inf else "narrow"
                yield self._bar(index, axis, 0, layer.own_error, tone)
            if layer.total_error == math.inf:
                yield _rect(self._x(index) - self._step / 2, axis.top, self._step + 0.3, 4, "over")
        for style, errors in series.items():
            known = [(index, error) for index, error in enumerate(errors) if error]
            for finite, stretch in itertools.groupby(known, key=lambda pair: pair[1] < math.inf):
                points = " ".join(f"{self._x(i):.1f},{axis.y(error):.1f}" for i, error in stretch)
                if finite:
                    yield f'<polyline class="{style}" points="{points}"/>'

    def _depth(self) -> Iterator[str]:
        """Names under the axis, where there is room: the blocks, and below them their stacks."""
        blocks = [re.match(r"(.*?)\.?(\b\d+\b|$)", layer.name, re.S) for layer in self._layers]
        pairs = [(block[1], block[2]) if block else ("", "") for block in blocks]
        rows = [pairs, [(stack, stack) for stack, _ in pairs]]
        for row, keys in enumerate(rows):
            start, free = 0, 0.0
            for (_, text), group in itertools.groupby(keys):
                left, count = _LEFT + start * self._step, len(list(group))
                start += count
                width = _LETTER * len(text)
                if text and left >= free and width < max(count * self._step, 0 if row else 99):
                    y = _BOTTOM + 16 * row
                    yield f'<path class="grid" d="M{left:.1f} {y}v16"/>'
                    yield _text(left + 3, y + 14, text)
                    free = left + width + 8

    def _markers(self) -> Iterator[str]:
        """A marker on each layer in trouble, with its name where that spans no other marker."""
        top, free, width = _top(0), 0.0, max(self._step, 2)
        marked = {
            self._x(index): wording.label(layer.name)[-48:]
            for index, layer in enumerate(self._layers)
            if layer.problem or layer.name in self._report.keep_fp32
        }
        for x, name in marked.items():
            yield _rect(x - width / 2, top, width, _BOTTOM - top, "marked")
            yield f'<path class="over" d="M{x:.1f} {top + 1}l-4 -7h8z"/>'
            length = _LETTER * len(name)
            for start in (x - length / 2, x - 2, x + 2 - length):
                spanned = sum(start <= other <= start + length for other in marked)
                if spanned == 1 and free <= start <= _WIDTH - length:
                    yield _text(start, top - 9, name, "over")
                    free = start + length + 12
                    break

    def _columns(self) -> Iterator[str]:
        """For each layer a tooltip, and a link to its row of the table."""
        top = _top(0)
        for index, layer in enumerate(self._layers):
            left = _LEFT + index * self._step
            facts = zip(wording.COLUMNS[1:], wording.cells(layer)[1:], strict=True)
            lines = [f"{wording.label(layer.name)} ({layer.kind})"]
            lines += [f"{column}: {cell}" for column, cell in facts if cell]
            tip = "\n".join(map(escape, lines))
            column = _rect(left, top, self._step, _BOTTOM - top, "column")
            yield f'<a href="#layer-{index}" tabindex="-1"><title>{tip}</title>{column}</a>'

    def _x(self, index: int) -> float:
        return _LEFT + (index + 0.5) * self._step

    def _bar(
        self, index: int, axis: _Axis, low: float, high: float, style: str, fill: float = 0.75
    ) -> str:
        width = self._step * fill if fill > 1 else min(self._step * fill, 28)
        top = axis.y(high)
        return _rect(self._x(index) - width / 2, top, width, max(axis.y(low) - top, 1.5), style)


def _top(panel: int) -> float:
    return _GAP + panel * (_PANEL + _GAP)


def _heading(axis: _Axis, title: str, *legend: tuple[str, str]) -> str:
    y, x = axis.top - (28 if axis.top == _GAP else 10), 240.0
    parts = [_text(0, y, title, "title")]
    for style, meaning in legend:
        parts += [_rect(x, y - 10, 11, 11, style), _text(x + 15, y, meaning)]
        x += _LETTER * len(meaning) + 30
    return "".join(parts)


def _grid(axis: _Axis, labels: dict[int, str]) -> Iterator[str]:
    for power, text in labels.items():
        y = axis.y(10.0**power)
        yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'
        yield _text(_LEFT - 6, y + 4, text, "end")


def _rect(x: float, y: float, width: float, height: float, style: str) -> str:
    size = f'width="{width:.2f}" height="{height:.1f}"'
    return f'<rect class="{style}" x="{x:.2f}" y="{y:.1f}" {size}/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'
