"""One rank's accumulation windows, with the gradients that they hold.

A rank holds `scale / (unit * accumulate)` times its weighted sum of gradients. Only the sum over
the ranks reaches the update, so a window can be dealt out anew to any number of them.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep._checkpoint.placement import place_like, read_like
from halfstep._checkpoint.tensor_files import Stored
from halfstep._checkpoint.undo import Undo
from halfstep._checkpoint.values import resolve
from halfstep._step.stepper import Stepper
from halfstep._step.window import Held, Mark, Settled, StepResult, Window

# The format's names for what is copied as it is, and the fields that they fill.
_COUNTERS = {
    "updates": "updates",
    "steps": "steps",
    "micro_batches": "count",
    "weight": "weight",
    "backwards": "backwards",
    "latest_weight": "latest_weight",
    "pending_weights": "reached",
    "awaits_zero_grad": "stale",
    "closed_early": "closed_early",
}


def capture(stepper: Stepper) -> dict[str, Any]:
    units = stepper.units
    return {
        "accumulate": stepper.settings.accumulate,
        "scale": stepper.scaler.get_scale() if units.scaling else None,
        "unit": units.unit,
        "unit_is_shared": units.unit_is_shared,
        "overflowed": units.overflowed,
        "windows": [_capture(stepper, window) for window in stepper.windows],
    }


def _capture(stepper: Stepper, window: Window) -> dict[str, Any]:
    def by_parameter(gradient_of: Callable[[Any], Tensor | None]) -> list[Any]:
        return [[gradient_of(slot) for slot in slots] for slots in _slots(window)]

    # What is left of an applied update only waits for a zero_grad, which may precede the load.
    wanted = window.holds_gradients or not window.stale
    result = window.last_step
    return {name: getattr(window, field) for name, field in _COUNTERS.items()} | {
        "gradients": by_parameter(lambda slot: slot.grad if wanted else None),
        "set_aside": by_parameter(lambda slot: window.set_aside.get(slot, Held(None)).grad),
        "settled": window.settled and list(window.settled),
        "last_batch": any(mark.last for mark in window.marks.values()),
        "owes_clip": bool(window.clips),
        "last_step": [result.status, result.scale, result.grad_norm, result.reason],
        "closed": window in stepper.units.closed,
        "idle": window in stepper.units.idle,
    }


def restore(
    stepper: Stepper, saved_by: Callable[[int], Any], world_size: int, undo: Undo
) -> list[str]:
    """`saved_by(rank)` is what a rank captured. Returns what did not carry over exactly."""
    _arrange_undo(stepper, undo)
    units, first = stepper.units, saved_by(0)
    notes: list[str] = []
    alike = (
        world_size == units.world_size
        and first["accumulate"] == units.accumulate
        and (first["scale"] is not None) == units.scaling
        and all(
            list(map(len, saved["gradients"])) == list(map(len, _slots(window)))
            for window, saved in zip(stepper.windows, first["windows"], strict=False)
        )
    )
    if alike:
        state = saved_by(stepper.backend.collectives.rank)
    else:
        state = _deal(stepper, [saved_by(rank) for rank in range(world_size)], notes)

    units.unit, units.overflowed = _numbers(stepper, state["unit"]), state["overflowed"]
    units.unit_is_shared = state["unit_is_shared"]
    pairs = list(zip(stepper.windows, state["windows"], strict=False))
    units.closed = {window for window, saved in pairs if saved["closed"]}
    units.idle = {window for window, saved in pairs if saved["idle"]}
    stepper._last_closed = None
    for window, saved in pairs:
        _restore(stepper, window, saved)
    for reducer in stepper.reducers:
        with reducer.during_backward(False, stepper.alone):
            pass  # which tells it that there are local gradients to reduce
    for window in stepper.windows:
        window.stamp = window.take_stamp()
    if any(window.reached and not window.stale for window in stepper.windows):
        notes.append("it was saved after a backward, so optimizer.step() is still to be called")
    return notes


def _restore(stepper: Stepper, window: Window, saved: Mapping[str, Any]) -> None:
    for name, field in _COUNTERS.items():
        setattr(window, field, _numbers(stepper, saved[name]))
    window.settled = saved["settled"] and Settled(*_numbers(stepper, saved["settled"]))
    window.last_step = StepResult(*saved["last_step"])
    closes = saved["last_batch"] and window.reached and not window.stale
    window.marks = {"resumed": Mark(last=True, filler=False)} if closes else {}
    window.clips = [_report_lost_clip] if saved["owes_clip"] else []
    window.edited, window.set_aside = False, {}
    for slots, current, aside in zip(
        _slots(window), saved["gradients"], saved["set_aside"], strict=True
    ):
        for slot, gradient, held in zip(slots, current, aside, strict=True):
            slot.grad = _place(gradient, slots[0], slot)
            if held is not None:
                window.set_aside[slot] = Held(_place(held, slots[0], slot))


def _deal(stepper: Stepper, ranks: Sequence[Any], notes: list[str]) -> dict[str, Any]:
    """The state of one rank of this job, with an equal share of what all saved ranks held."""
    units = stepper.units
    dealt = [_pool(ranks, index, units.world_size) for index in range(len(stepper.windows))]
    typical = [sum([w["weight"], *w["pending_weights"][:1]]) / _batches(w) for w in dealt]
    unit = (max(typical, default=0.0) or 1.0) if units.scaling and stepper._weighted else 1.0
    for index, (window, share) in enumerate(zip(stepper.windows, dealt, strict=True)):
        # With one micro-batch to an update, the next one's weight will count as 1.
        divisor = 1.0 if stepper._weighted else typical[index] or 1.0
        share["weight"] /= divisor
        share["latest_weight"] /= divisor
        share["pending_weights"] = [weight / divisor for weight in share["pending_weights"]]
        target = stepper.scaler.get_scale() / (unit * units.accumulate * units.world_size * divisor)
        sources = [(rank["windows"][index], target * _worth(rank, index)) for rank in ranks]
        for layer in ("gradients", "set_aside"):
            # A sharded parameter's local gradient goes in its second slot.
            share[layer] = [
                [None] * (len(slots) - 1) + [_sum(sources, layer, position)]
                for position, slots in enumerate(_slots(window))
            ]
        if count := share["micro_batches"]:
            note = f"optimizer {index}'s open window of {count} micro-batches was converted"
            if count >= units.accumulate:
                note += ", and the next micro-batch will close it as a larger one"
            notes.append(note + ("" if divisor == 1 else ", in which that has the mean weight"))
    overflowed = ranks[0]["overflowed"]
    return {"unit": unit, "unit_is_shared": True, "overflowed": overflowed, "windows": dealt}


def _pool(ranks: Sequence[Any], index: int, world_size: int) -> dict[str, Any]:
    windows = [rank["windows"][index] for rank in ranks]

    def share(weights: Sequence[Any]) -> float:
        return sum(float(resolve(weight)) for weight in weights) / world_size

    pending = [weight for window in windows for weight in window["pending_weights"][:1]]
    return windows[0] | {
        "weight": share([window["weight"] for window in windows]),
        "latest_weight": share([window["latest_weight"] for window in windows]),
        "pending_weights": [share(pending)] if pending else [],
        "settled": None,
    }


def _batches(saved: Mapping[str, Any]) -> int:
    return saved["micro_batches"] + bool(saved["pending_weights"]) or 1


def _worth(rank: Mapping[str, Any], index: int) -> float:
    """What turns the gradients that a rank saved into its weighted sum."""
    worth = float(resolve(rank["unit"])) * rank["accumulate"] / (rank["scale"] or 1.0)
    settled = rank["windows"][index]["settled"]
    return worth / (float(resolve(settled[2])) or 1.0) if settled else worth


def _sum(sources: Sequence[tuple[Any, float]], layer: str, position: int) -> Tensor | None:
    total = None
    for saved, factor in sources:
        for gradient in saved[layer][position]:
            if gradient is not None:
                term = resolve(gradient) * factor
                total = term if total is None else total + term
    return total


def _slots(window: Window) -> list[list[Any]]:
    """For each parameter, itself and the place where sharding keeps its unreduced gradient."""
    hidden: Mapping[Any, Any] = window.hidden
    return [[p, hidden[p]] if p in hidden else [p] for p in window.parameters()]


def _place(gradient: Stored | Tensor | None, parameter: Tensor, slot: Any) -> Tensor | None:
    if gradient is None:
        return None
    if slot is not parameter:
        return resolve(gradient).to(parameter.device)
    if isinstance(gradient, Stored):
        return read_like(gradient, parameter, parameter.device).to(parameter.dtype)
    return place_like(gradient, parameter).to(parameter.dtype)


def _numbers(stepper: Stepper, value: Any) -> Any:
    return resolve(value, lambda stored, _: stored.read().to(stepper.backend.device))


def _arrange_undo(stepper: Stepper, undo: Undo) -> None:
    """Restoring rebinds fields and changes nothing in place, so the old bindings are a way back."""
    for owner in (stepper, stepper.units, *stepper.windows):
        undo.by(vars(owner).update, dict(vars(owner)))
    for window in stepper.windows:
        for slot in window.slots():
            undo.by(setattr, slot, "grad", slot.grad)


def _report_lost_clip() -> None:
    logging.getLogger("halfstep").warning(
        "This window closes without the clip by hand that was asked for before the checkpoint. "
        "Use Runtime(max_grad_norm=...), or clip again before rt.close_window()."
    )
