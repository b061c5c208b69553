"""Deals saved windows out anew, for another layout of ranks, sharding, window size or precision.

A rank holds `scale / (unit * size)` times its weighted sum of gradients. Only the sums over the
ranks reach the update, so each new rank can take an equal part of them. The ranks of one
tensor-parallel group count as one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep._protocols import optional
from halfstep._step.engine import Engine
from halfstep._step.window import NOTHING, Totals

State = Mapping[str, Any]
Read = Callable[..., Any]


def deal(
    engine: Engine,
    ranks: Sequence[State],
    read: Read,
    place: Callable[[Any, Tensor], Tensor],
    ends_micro_batches: bool,
    notes: list[str],
) -> dict[str, Any]:
    """What this rank would have saved, from what all the ranks of another job did."""
    size, weighted = engine.settings.size, engine.settings.weighted
    world_size = engine.streams.world_size
    by_window = [[rank["windows"][at] for rank in ranks] for at in range(len(engine.windows))]
    totals = [[_total(saved, key, read) for key in ("ended", "current")] for saved in by_window]
    wholes = [ended.plus(current) for ended, current in totals]
    means = [whole.weight / max(whole.micro_batches * len(ranks), 1) for whole in wholes]
    unit = max(means, default=0.0) if engine.units.scaling and weighted else 0.0
    windows = []
    for index, window in enumerate(engine.windows):
        saved, whole, (ended, current) = by_window[index], wholes[index], totals[index]
        # With one micro-batch to an update, the engine takes its share to be 1.
        share_per_weight = 1.0 if weighted else 1 / (means[index] or 1.0)
        to_ours = share_per_weight * engine.scaler.get_scale() / ((unit or 1.0) * size * world_size)
        to_weights = whole.weight / whole.share if whole.share else 1.0
        factors = [to_ours * to_weights * _worth(rank, index, len(ranks), read) for rank in ranks]
        dealt: dict[str, Any] = dict(saved[0], unscaled=None, placeholders=[])
        dealt["reached"] = any(each["reached"] for each in saved)
        dealt["spoiled"] = min(each["spoiled"] for each in saved)
        if ends_micro_batches:
            ended, current, dealt["reached"] = whole, NOTHING, False
        stays_sharded = any(optional(each, "always_reduces") for each in window.reducers)
        unused = set.intersection(*(set(each["placeholders"]) for each in saved))
        for layer in ("gradients", "set_aside")[: 1 + (dealt["set_aside"] is not None)]:
            dealt[layer] = []
            for at, parameter in enumerate(window.parameters()):
                parts = [each[layer][at][at in unused :] for each in saved]
                if parameter in window.hidden and stays_sharded:
                    shard = _sum(parts, factors, lambda saved, p=parameter: place(saved, p))
                    dealt[layer].append([shard, None])
                    continue
                total = _sum(parts, factors, read)
                dealt[layer].append([None, total] if parameter in window.hidden else [total])
        if count := ended.micro_batches:
            if len(ranks) * ranks[0]["size"] == world_size * size:
                ended = ended._replace(micro_batches=max(1, count * len(ranks) // world_size))
            note = f"optimizer {index}'s open window of {count} micro-batches was converted"
            if ended.micro_batches >= size:
                note += ". It is full, and will still take the next micro-batch"
            notes.append(note + ", at the mean weight of the others" * (share_per_weight != 1))
        for key, total in ("ended", ended), ("current", current):
            weight, loss = total.weight / world_size, total.loss / world_size
            dealt[key] = Totals(
                total.micro_batches, weight, weight * share_per_weight, loss
            )._asdict()
        windows.append(dealt)
    return {**ranks[0], "unit": unit, "unit_is_shared": True, "windows": windows}


def _total(saved: Sequence[State], key: str, read: Read) -> Any:
    """The totals of all ranks, with one rank's count."""
    sums = (sum(float(read(each[key][name])) for each in saved) for name in Totals._fields[1:])
    return Totals(saved[0][key]["micro_batches"], *sums)


def _worth(rank: State, index: int, world_size: int, read: Read) -> float:
    """What turns the gradients that a rank saved into its sum of each gradient times its share."""
    if unscaled := rank["windows"][index]["unscaled"]:
        return float(read(unscaled["share"])) / world_size
    return (float(read(rank["unit"])) or 1.0) * rank["size"] / (rank["scale"] or 1.0)


def _sum(by_rank: Sequence[Sequence[Any]], factors: Sequence[float], read: Read) -> Tensor | None:
    total = None
    for gradients, factor in zip(by_rank, factors, strict=True):
        for gradient in gradients:
            if gradient is not None:
                term = read(gradient)
                term = (term.float() if term.dtype is torch.bfloat16 else term) * factor
                total = term if total is None else total + term
    return total
