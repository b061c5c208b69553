"""Tries each precision, and then each option on top of the fastest and the leanest so far.

Only one setting is in memory at a time, and it takes turns with the hand-written loop.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._bench.timing import interleave
from halfstep._bench.trial import ByHand, Run, Trial
from halfstep._loss.fusion import language_models
from halfstep._protocols import Backend, optional
from halfstep._speed.channels_last import CONVOLUTIONS

Row = dict[str, Any]
Setting = dict[str, Any]
"""Arguments of a `Runtime`, always with `precision` and `weights`."""

_MOST_DRIFT = 0.1
_LEAST_GAIN = 0.03
_ROUND_SECONDS = 0.1
_COMPILE_SECONDS = 45
"""A compile cannot be interrupted, so none begins with less time than this left."""
_USUAL_TRIALS = 12


class Search:
    def __init__(
        self,
        backends: Callable[[str | None], Backend],
        model: nn.Module,
        run: Run,
        rounds: int,
        budget: float,
    ) -> None:
        """`backends` makes one for a precision, or for None the default one."""
        self._backends, self._model, self._run, self._rounds = backends, model, run, rounds
        self._deadline, self._share = time.monotonic() + budget, budget / _USUAL_TRIALS
        self._longest = 0.0
        self.rows: list[Row] = []
        self.left_out: list[tuple[Setting, str]] = []

        exact = Trial(backends("fp32"), model, run)
        self._exact = exact.gradient()
        self._quiet = _distance(exact.gradient(seed=1), self._exact) > _MOST_DRIFT / 100
        self._exact = exact.gradient(quiet=True) if self._quiet else self._exact
        del exact
        self.default = backends(None)
        usual = backends("bf16") if self.default.precision == "fp8" else self.default
        # Nobody writes a loop by hand in a precision that is emulated.
        self.by_hand = ByHand(backends("fp32") if usual.caveat() else usual, model, run)
        self.by_hand_drift = _distance(self.by_hand.gradient(quiet=self._quiet), self._exact)
        self.by_hand_bytes = self.by_hand.peak_bytes()

    def run(self, shared: Setting, announce: Callable[[Setting], None]) -> None:
        """Every setting has the arguments that are `shared`."""
        tried: list[Setting] = []
        for setting in self._settings(shared):
            if setting in tried:
                continue
            tried.append(setting)
            started = time.monotonic()
            needed = _COMPILE_SECONDS if setting.get("compile") == "blocks" else self._longest
            if self.rows and started + needed > self._deadline:
                self.left_out.append((setting, "the time ran out. Pass a larger --budget."))
                continue
            announce(setting)
            try:
                self.rows.append(self._measure(setting))
            except Exception as error:  # a compiler, the model's own code or the memory may fail
                if not self.rows:
                    raise
                self.left_out.append(
                    (setting, f"{error}".strip().partition("\n")[0] or repr(error))
                )
            if setting.get("compile") != "blocks":
                self._longest = max(self._longest, time.monotonic() - started)

    def _settings(self, shared: Setting) -> Iterator[Setting]:
        """The likeliest come first, since the time may run out."""
        default, layers = self.default, self._model.modules()
        served = optional(default, "precisions") or (default.precision,)
        # Whoever can run fp8 can run bf16, so that is what fp8 must beat.
        likely = ["fp32", *["bf16"] * (default.precision == "fp8"), default.precision]
        for precision in likely:
            yield from _with_each_weights({"precision": precision, **shared})
        options: list[Setting] = [{"fuse_loss": True}] * bool([*language_models(self._model)])
        options += [{"channels_last": True}] * any(isinstance(m, CONVOLUTIONS) for m in layers)
        options += [{"graphs": True}] * bool(optional(default, "graph_recorder"))
        options += [{"compile": "blocks"}] * ("compile" not in shared and not default.lazy)
        for option in [*options, {"recompute": True}]:
            in_fp8 = [row for row in faithful(self.rows) if row["precision"] == "fp8"]
            leaders = [fastest(self.rows), leanest(self.rows)]
            leaders += [leanest(in_fp8)] if in_fp8 else []  # which pays only once it is compiled
            yield from [row["setting"] | option for row in leaders]
        for precision in served:
            yield from _with_each_weights({"precision": precision, **shared})

    def _measure(self, setting: Setting) -> Row:
        options = {name: value for name, value in setting.items() if name != "precision"}
        backend = self._backends(setting["precision"])
        if "compile" in setting:
            torch.compiler.reset()  # or earlier trials would use up its limit, and vary its sizes
        trial = Trial(backend, self._model, self._run, **options)
        drift = _distance(trial.gradient(quiet=self._quiet), self._exact)
        if self._quiet:
            trial.step()  # which compiles or records again, with dropout
        peak = trial.peak_bytes()

        def wait() -> None:
            backend.flush(wait=True)

        steps = {"by hand": self.by_hand.step, "trial": trial.step}
        started = time.monotonic()
        for step in steps.values():
            step()
        wait()
        seconds = time.monotonic() - started
        calls = max(1, int(2 * _ROUND_SECONDS / seconds))
        allowed = min(self._share, self._deadline - time.monotonic())
        rounds = max(2, min(self._rounds, int(allowed / (calls * seconds))))
        ratio = interleave(steps, rounds=rounds, calls=calls, warmup=0, wait=wait)["trial"]
        return {
            "backend": backend.name,
            "precision": setting["precision"],
            "weights": setting["weights"],
            "setting": setting,
            "step_seconds": ratio.seconds,
            "over_by_hand": ratio.median,
            "quartiles": [ratio.low, ratio.high],
            "over_fp32": ratio.median / self.rows[0]["over_by_hand"] if self.rows else 1.0,
            "peak_bytes": peak,
            "peak_over_by_hand": peak and self.by_hand_bytes and peak / self.by_hand_bytes,
            "drift": drift,
            # Some models drift further under any autocast, as an untrained ResNet does.
            "most_drift": max(_MOST_DRIFT, 1.5 * self.by_hand_drift),
        }


def faithful(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row["drift"] <= row["most_drift"]]


def fastest(rows: Sequence[Row]) -> Row:
    """Of those that are as fast as any, the one with the most bits, and then the leanest."""
    best = min(row["over_by_hand"] for row in faithful(rows))
    level = [row for row in faithful(rows) if row["over_by_hand"] * (1 - _LEAST_GAIN) <= best]
    bits = {"fp32": 0, "fp8": 2}
    return min(level, key=lambda row: (bits.get(row["precision"], 1), row["peak_bytes"] or 0))


def leanest(rows: Sequence[Row]) -> Row:
    """Of those that are as lean as any, the fastest."""
    least = min(row["peak_bytes"] or 0 for row in faithful(rows))
    return fastest(
        [r for r in faithful(rows) if (r["peak_bytes"] or 0) * (1 - _LEAST_GAIN) <= least]
    )


def _with_each_weights(setting: Setting) -> Iterator[Setting]:
    yield setting | {"weights": "fp32"}
    if setting["precision"] in ("bf16", "fp8"):
        yield setting | {"weights": "bf16"}


def _distance(gradient: Tensor, exact: Tensor) -> float:
    return ((gradient - exact).norm() / exact.norm().clamp(min=1e-30)).item()
