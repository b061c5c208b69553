"""Turns the passes' raw statistics into one row per layer."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from halfstep._audit import fp8
from halfstep._audit.own_error import OwnErrors
from halfstep._audit.results import Layer, Problem, Spread
from halfstep._audit.sandbox import Outcome, Sandbox
from halfstep._audit.summaries import Histogram, Sketch, cosine, relative_error, worst
from halfstep._audit.survey import Comparison, Survey

MIN_SCALE, MAX_SCALE = 1.0, 2.0**24
_SPARE_BITS = 2
_FP16 = torch.finfo(torch.float16)
_LARGE_ERROR = {"fp16": 0.01, "bf16": 0.03, "fp8": 0.15}
"""Several times what an ordinary layer adds."""
_UNDERFLOW_ERROR = 0.05


@dataclass
class Evidence:
    """What the fp32 pass and the own-error pass showed."""

    sandbox: Sandbox
    reference: Outcome
    survey: Survey
    own: OwnErrors
    raised: Collection[str]
    traced: dict[str, Problem] = field(default_factory=dict)
    """Overflows inside a module, which show only in a trace of the failing pass."""

    def loss_scale(self, keep: Collection[str]) -> float:
        """The largest power of two that leaves every fp16 gradient some room."""
        if self.sandbox.precision != "fp16":
            return 1.0
        peak = max(map(self._gradient_peak, self._in_fp16(keep)), default=0.0)
        bits = math.floor(math.log2(_FP16.max / peak)) - _SPARE_BITS if peak else 16
        return min(max(2.0**bits, MIN_SCALE), MAX_SCALE)

    def problems(self, keep: Collection[str], scale: float) -> dict[str, Problem]:
        """The innermost layers, apart from those kept in fp32, that are in trouble."""
        errors = {name: e for name, e in self.own.errors.items() if e and not is_kept(name, keep)}
        usual = statistics.median([*filter(math.isfinite, errors.values()), 0.0])
        large = max(_LARGE_ERROR[self.sandbox.precision], 3 * usual)
        narrow = self._in_fp16(keep)
        overflowing = innermost(n for n in narrow if self._gradient_peak(n) * scale > _FP16.max)
        problems: dict[str, Problem] = {}
        groups: list[tuple[Problem, Iterable[str]]] = [
            ("large error", (name for name, error in errors.items() if error > large)),
            ("gradient underflow", innermost(n for n in narrow if self._underflows(n, scale))),
            ("gradient overflow", overflowing),
            ("forward overflow", (name for name, error in errors.items() if error == math.inf)),
            ("raises an error", (name for name in self.raised if not is_kept(name, keep))),
        ]
        for problem, names in groups:
            problems.update(dict.fromkeys(names, problem))
        return problems

    def layers(self, outcome: Outcome, seen: list[Comparison], scale: float) -> list[Layer]:
        """The rows, given a low-precision pass with the loss scale `scale`."""
        problems = self.problems((), scale) | self.traced
        by_layer: dict[tuple[str, bool], list[Comparison]] = defaultdict(list)
        for comparison in seen:
            by_layer[comparison.name, comparison.backward].append(comparison)
        rows = []
        for name, magnitudes in self.survey.magnitudes.items():
            module = self.sandbox.model.get_submodule(name)
            dtype = self.own.dtypes.get(name, torch.float32)
            in_fp8 = name in self.sandbox.fp8_layers and dtype == torch.bfloat16
            forward, backward = (fp8.FORWARD, fp8.BACKWARD) if in_fp8 else (dtype, dtype)
            pairs = self.gradient_pairs(outcome, map(id, module.parameters(recurse=False)))
            pairs = pairs or [comparison.pair for comparison in by_layer[name, True]]
            row = Layer(
                name=name,
                kind=type(module).__name__,
                dtype=str(forward).removeprefix("torch."),
                calls=magnitudes.calls,
                own_error=self.own.errors.get(name),
                total_error=worst(comparison.error for comparison in by_layer[name, False]),
                activations=_spread(magnitudes.activations, forward, 1.0),
                gradients=_spread(magnitudes.gradients, backward, scale),
                unscaled_gradients=_spread(magnitudes.gradients, backward, 1.0),
                gradient_error=relative_error(pairs),
                gradient_cosine=cosine(pairs),
                problem=problems.get(name),
            )
            rows.append(row)
        return rows

    def gradient_pairs(self, outcome: Outcome, keys: Iterable[int]) -> list[tuple[Sketch, Sketch]]:
        found, wanted = outcome.gradients, self.reference.gradients
        return [(found[key], wanted[key]) for key in keys if key in found and key in wanted]

    def _in_fp16(self, keep: Collection[str]) -> list[str]:
        narrow = (name for name, dtype in self.own.dtypes.items() if dtype == torch.float16)
        # A container may just hand on the output of a child that is now in fp32.
        around = {ancestor for name in keep for ancestor in ancestors(name)}
        return [
            name
            for name in narrow
            if name in self.survey.magnitudes and name not in around and not is_kept(name, keep)
        ]

    def _gradient_peak(self, name: str) -> float:
        magnitudes, found = self.survey.magnitudes[name], self.reference.gradients
        keys = map(id, self.sandbox.model.get_submodule(name).parameters(recurse=False))
        of_weights = (found[key].peak for key in keys if key in found and found[key].finite)
        return max(magnitudes.gradients.peak, magnitudes.passed_back.peak, *of_weights)

    def _underflows(self, name: str, scale: float) -> bool:
        magnitudes = self.survey.magnitudes[name]
        step = _FP16.tiny * _FP16.eps / scale
        histograms = magnitudes.gradients, magnitudes.passed_back
        return any(h.error_from_steps(step) > _UNDERFLOW_ERROR for h in histograms)


def ancestors(name: str) -> list[str]:
    """The modules around this one, from the model inwards."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def is_kept(name: str, keep: Collection[str]) -> bool:
    return any(each in keep for each in (name, *ancestors(name)))


def innermost(names: Iterable[str]) -> list[str]:
    listed = list(names)
    outer = {ancestor for name in listed for ancestor in ancestors(name)}
    return [name for name in listed if name not in outer]


def outermost(names: Iterable[str]) -> list[str]:
    listed = dict.fromkeys(names)
    return [name for name in listed if not any(each in listed for each in ancestors(name))]


def _spread(histogram: Histogram, dtype: torch.dtype, scale: float) -> Spread | None:
    if not histogram.peak:
        return None
    info = torch.finfo(dtype)
    # An fp8 tensor is scaled so that its largest value just fits.
    stretch = histogram.peak * scale / info.max if info.bits == 8 else 1.0
    floor, ceiling = info.tiny * info.eps / 2 * stretch, info.max * stretch
    return Spread(
        largest=histogram.peak * scale,
        median=histogram.quantile(0.5) * scale,
        first_percentile=histogram.quantile(0.01) * scale,
        floor=floor,
        ceiling=ceiling,
        overflowed=0.0 if info.bits == 8 else 1 - histogram.share_below(ceiling / scale),
        flushed=histogram.share_below(floor / scale) if floor else 0.0,
        headroom=None if info.bits == 8 else math.log2(ceiling) - math.log2(histogram.peak * scale),
    )
