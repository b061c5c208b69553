"""One rank's accumulation windows, with the gradients that they hold."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from halfstep._checkpoint.conversion import deal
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
    # Once its last backward has run, sharding has zeros for parameters that it never reached.
    unused = {p for p in window.hidden if p.grad is not None}.difference(*_used_sets(window))
    return {name: getattr(window, field) for name, field in _COUNTERS.items()} | {
        "gradients": by_parameter(lambda slot: slot.grad if wanted else None),
        "set_aside": by_parameter(lambda slot: window.set_aside.get(slot, Held(None)).grad),
        "settled": window.settled and window.settled._asdict(),
        "unused": [at for at, p in enumerate(window.parameters()) if p in unused],
        "batch_drawn": bool(window.marks),
        "last_batch": any(mark.last for mark in window.marks.values()),
        "owes_clip": bool(window.clips),
        "last_step": {
            name: getattr(result, name) for name in ("status", "scale", "grad_norm", "reason")
        },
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
        state = deal(stepper, [saved_by(rank) for rank in range(world_size)], notes)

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
    for window, saved in pairs:
        parameters = window.parameters()
        for used in _used_sets(window):
            used.difference_update(parameters[at] for at in saved["unused"])
    for window in stepper.windows:
        window.stamp = window.take_stamp()
    if any(window.reached and not window.stale for window in stepper.windows):
        notes.append("it was saved after a backward, so optimizer.step() is still to be called")
    elif pairs and all(saved["batch_drawn"] and not saved["backwards"] for _, saved in pairs):
        notes.append("it was saved before the backward of a batch, which will be left out")
    return notes


def _restore(stepper: Stepper, window: Window, saved: Mapping[str, Any]) -> None:
    for name, field in _COUNTERS.items():
        setattr(window, field, _numbers(stepper, saved[name]))
    window.settled = saved["settled"] and Settled(**_numbers(stepper, saved["settled"]))
    window.last_step = StepResult(**saved["last_step"])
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


def _slots(window: Window) -> list[list[Any]]:
    """For each parameter, itself and the place where sharding keeps its unreduced gradient."""
    hidden: Mapping[Any, Any] = window.hidden
    return [[p, hidden[p]] if p in hidden else [p] for p in window.parameters()]


def _used_sets(window: Window) -> list[set[Tensor]]:
    return [getattr(reducer, "used", set()) for reducer in window.reducers]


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
