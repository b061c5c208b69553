"""Looks for a short keep_fp32 list, and runs each one that it considers."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from halfstep._audit.layers import MIN_SCALE, Evidence, innermost, is_kept, outermost
from halfstep._audit.results import Problem, Trial
from halfstep._audit.sandbox import Outcome, Sandbox
from halfstep._audit.summaries import relative_error
from halfstep._audit.survey import Comparison, Survey
from halfstep._divergence.blame import Fault, blame
from halfstep._divergence.trace import Trace
from halfstep._precision import AUTOCAST_DTYPES

_ROUNDS = 6
_GUESSES_TO_CHECK = 4
_SUDDEN = 4.0
"""A growth of the error by this factor, in one layer, marks that layer."""


@dataclass
class Attempt:
    trial: Trial
    outcome: Outcome
    comparisons: list[Comparison]

    @property
    def error(self) -> float:
        return (self.trial.gradient_error or 0.0) if self.outcome.finite else math.inf


class Search:
    def __init__(self, evidence: Evidence, tolerance: float) -> None:
        self._evidence = evidence
        self._sandbox = evidence.sandbox
        self._tolerance = tolerance
        self._order = list(evidence.survey.magnitudes)

    def attempt(self, names: Iterable[str]) -> Attempt:
        evidence, reference = self._evidence, self._evidence.reference
        keep = outermost(names)
        keep.sort(key=lambda name: self._order.index(name) if name in self._order else -1)
        scale = evidence.loss_scale(keep)
        while True:
            survey = Survey(scale)
            outcome = self._sandbox.step(survey, keep=keep, scale=scale)
            if outcome.finite or scale <= MIN_SCALE or not math.isfinite(outcome.loss):
                break
            # A gradient inside some module is larger than any between modules.
            scale = max(scale / 16, MIN_SCALE)
        error = relative_error(evidence.gradient_pairs(outcome, reference.gradients))
        # Gradients judge better than a loss, which may be near zero. A frozen model has none.
        deviation = abs(outcome.loss - reference.loss) / (abs(reference.loss) or 1.0)
        passed = (
            outcome.finite
            and reference.finite
            and (deviation if error is None else error) <= self._tolerance
            and "gradient underflow" not in evidence.problems(keep, scale).values()
        )
        trial = Trial(keep, scale, outcome.loss, error, passed)
        return Attempt(trial, outcome, list(survey.compare(evidence.survey)))

    def improve(self, plain: Attempt) -> Trial:
        """The first list that passes. Failing that, the last one that halved the error."""
        best = latest = plain
        for _ in range(_ROUNDS):
            if latest.trial.passed:
                break
            keep = latest.trial.keep_fp32
            suspects = [name for name in self._suspects(latest) if not is_kept(name, keep)]
            if not suspects:
                break
            latest = self.attempt([*keep, *suspects])
            if latest.trial.passed or latest.error < best.error / 2:
                best = latest
        return self._pruned(best.trial, plain.trial.keep_fp32) if best.trial.passed else best.trial

    def _pruned(self, trial: Trial, fixed: list[str]) -> Trial:
        """Drop the guesses that turn out to be needless, if there are few enough to try each."""
        needed = {*fixed, *self._evidence.problems(fixed, trial.loss_scale), *self._evidence.traced}
        guesses = [name for name in trial.keep_fp32 if name not in needed]
        for guess in guesses if len(guesses) <= _GUESSES_TO_CHECK else ():
            rest = [name for name in trial.keep_fp32 if name != guess]
            if rest and (shorter := self.attempt([*fixed, *rest]).trial).passed:
                trial = shorter
        return trial

    def _suspects(self, attempt: Attempt) -> list[str]:
        """What to move to fp32 next, the surest cause first."""
        keep, scale = attempt.trial.keep_fp32, attempt.trial.loss_scale
        problems = self._evidence.problems(keep, scale)
        if not attempt.outcome.finite:
            overflows = [name for name, problem in problems.items() if "overflow" in problem]
            return overflows or self._traced(keep, scale)
        return list(problems) or self._amplifiers(attempt) or self._most_influential(attempt)

    def _traced(self, keep: list[str], scale: float) -> list[str]:
        """For non-finite values that the statistics do not explain."""
        fault = locate(self._sandbox, keep=keep, scale=scale)
        if fault is None or fault.module is None:
            # They arise in the loss, where the last layer's rounding may have caused them.
            return innermost(self._order)[-1:]
        if is_kept(fault.module, keep):
            return [_parent(fault.module)]
        if fault.dtype == torch.float16:
            backward = fault.phase == "backward"
            problem: Problem = "gradient overflow" if backward else "forward overflow"
            self._evidence.traced[fault.module] = problem
        # A trace finds one at a time. After two at the same place in a block, take every block's.
        place = _place_in_block(fault.module)
        if place in map(_place_in_block, keep):
            return [name for name in self._order if _place_in_block(name) == place]
        return [fault.module]

    def _amplifiers(self, attempt: Attempt) -> list[str]:
        """Where the error leaps, the layer's rounding or its neighbour's is being magnified."""
        leaves = innermost(self._order)
        so_far = torch.finfo(AUTOCAST_DTYPES[self._sandbox.precision]).eps
        leaps = []
        for seen in attempt.comparisons:
            if seen.error is not None and so_far < seen.error < math.inf:
                leaps.append((seen.error / so_far, seen))
                so_far = seen.error
        factor, at = max(leaps, key=lambda leap: leap[0], default=(0.0, None))
        if at is None or factor < _SUDDEN:
            return []
        place = self._order.index(at.name)
        # Forward magnifies what came before. A gradient is made by what comes after.
        side = self._order[place + 1 :] if at.backward else self._order[:place][::-1]
        narrow = self._evidence.own.errors
        neighbour = [name for name in side if name in leaves and narrow.get(name)][:1]
        for names in ([at.name, *neighbour], [_parent(at.name)]):
            if fresh := [n for n in names if n and not is_kept(n, attempt.trial.keep_fp32)]:
                return fresh
        return []

    def _most_influential(self, attempt: Attempt) -> list[str]:
        """For an error without one cause: the layers whose rounding can move the loss the most.

        To first order that is own error times output times gradient. Each round doubles the list.
        """
        influence: dict[str, float] = {}
        for name in innermost(self._order):
            error = self._evidence.own.errors.get(name)
            if name and error and not is_kept(name, attempt.trial.keep_fp32):
                influence[name] = error
        for seen in {(c.name, c.backward): c for c in attempt.comparisons}.values():
            if seen.name in influence:
                influence[seen.name] *= seen.pair[1].norm / seen.pair[1].shape.numel() ** 0.25
        ranked = sorted(influence, key=lambda name: -influence[name])
        return ranked[: max(len(attempt.trial.keep_fp32), math.ceil(len(ranked) / 50))]


def locate(
    sandbox: Sandbox, *, exact: bool = False, keep: Iterable[str] = (), scale: float = 1.0
) -> Fault | None:
    """Where a pass first turns non-finite."""
    trace = Trace()
    sandbox.step(trace, exact=exact, keep=list(keep), scale=scale)
    return blame(trace.take()[0])


def _place_in_block(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name, count=1)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
