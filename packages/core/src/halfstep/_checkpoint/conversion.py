"""Deals saved windows out anew, for another world size, sharding, window size or precision.

A rank holds `scale / (unit * accumulate)` times its weighted sum of gradients. Only the sums over
the ranks reach the update, so each new rank can take an equal share of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep._checkpoint.values import resolve
from halfstep._step.stepper import Stepper

Saved = Mapping[str, Any]


def deal(stepper: Stepper, ranks: Sequence[Saved], notes: list[str]) -> dict[str, Any]:
    """What this rank would have saved, from what all the ranks of another job did."""
    units, indices = stepper.units, range(len(stepper.windows))
    means = [_mean_weight([rank["windows"][index] for rank in ranks]) for index in indices]
    # With one micro-batch to an update, the stepper counts its weight as 1.
    divisors = [1.0 if stepper._weighted else mean or 1.0 for mean in means]
    unit = (max(means, default=0.0) or 1.0) if units.scaling and stepper._weighted else 1.0
    same_batch = len(ranks) * ranks[0]["accumulate"] == units.world_size * units.accumulate
    windows = []
    for index, window in enumerate(stepper.windows):
        saved = [rank["windows"][index] for rank in ranks]
        share = 1 / (units.world_size * divisors[index])
        dealt = saved[0] | _weights(saved, share) | {"settled": None, "unused": []}
        to_ours = share * stepper.scaler.get_scale() / (unit * units.accumulate)
        factors = [to_ours * _worth(rank, index) for rank in ranks]
        unused = set.intersection(*(set(each["unused"]) for each in saved))
        for layer in ("gradients", "set_aside"):
            dealt[layer] = []
            for at, parameter in enumerate(window.parameters()):
                total = None if at in unused else _sum([each[layer][at] for each in saved], factors)
                dealt[layer].append([None, total] if parameter in window.hidden else [total])
        if count := dealt["micro_batches"]:
            if same_batch:
                dealt["micro_batches"] = max(1, count * len(ranks) // units.world_size)
            note = f"optimizer {index}'s open window of {count} micro-batches was converted"
            if dealt["micro_batches"] >= units.accumulate:
                note += ". It is full, and will still take the next micro-batch"
            notes.append(note + ", at the mean weight of the others" * (divisors[index] != 1))
        windows.append(dealt)
    return {**ranks[0], "unit": unit, "unit_is_shared": True, "windows": windows}


def _weights(saved: Sequence[Saved], share: float) -> dict[str, Any]:
    pending = [weight for each in saved for weight in each["pending_weights"][:1]]
    return {
        "weight": share * _total([each["weight"] for each in saved]),
        "latest_weight": share * _total([each["latest_weight"] for each in saved]),
        "pending_weights": [share * _total(pending)] if pending else [],
    }


def _mean_weight(saved: Sequence[Saved]) -> float:
    whole = _weights(saved, 1.0)
    batches = len(saved) * (saved[0]["micro_batches"] + len(whole["pending_weights"]))
    return (whole["weight"] + sum(whole["pending_weights"])) / max(batches, 1)


def _worth(rank: Saved, index: int) -> float:
    """What turns the gradients that a rank saved into its weighted sum."""
    worth = _total([rank["unit"]]) * rank["accumulate"] / (rank["scale"] or 1.0)
    settled = rank["windows"][index]["settled"]
    return worth / (_total([settled["multiplier"]]) or 1.0) if settled else worth


def _sum(by_rank: Sequence[Sequence[Any]], factors: Sequence[float]) -> Tensor | None:
    total = None
    for gradients, factor in zip(by_rank, factors, strict=True):
        for gradient in gradients:
            if gradient is not None:
                term = resolve(gradient) * factor
                total = term if total is None else total + term
    return total


def _total(numbers: Sequence[Any]) -> float:
    return sum(float(resolve(number)) for number in numbers)
