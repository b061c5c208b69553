"""The engine's state on one rank, as tensors and plain values. `docs/format.md` names them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from halfstep._protocols import optional
from halfstep._step.conversion import deal
from halfstep._step.engine import Engine
from halfstep._step.verdict import restored_result
from halfstep._step.window import Held, Phase, Totals, Unscaled, Window


class Saved(Protocol):
    """What some job's ranks captured. Its tensors stay on the disk until they are asked for."""

    streams: int
    """How many of them read different data."""

    def state(self, stream: int) -> Any: ...

    def read(self, value: Any, device: Any = "cpu") -> Any:
        """A part of a state, with whole tensors."""

    def place(self, gradient: Any, parameter: Tensor) -> Tensor:
        """A gradient, on the parameter's device and sharded like it."""


def capture(engine: Engine) -> dict[str, Any]:
    units = engine.units
    return {
        "size": engine.settings.size,
        "weighted": engine.settings.weighted,
        "scale": engine.scaler.get_scale() if units.scaling else None,
        "unit": units.unit,
        "unit_is_shared": units.unit_is_shared,
        "backwards": engine.backward.count,
        "overflowed": units.overflowed,
        "statistics": engine.statistics.state(),
        "windows": [_capture(engine, window) for window in engine.windows],
    }


def _capture(engine: Engine, window: Window) -> dict[str, Any]:
    def by_parameter(gradient_of: Callable[[Any], Tensor | None]) -> list[Any]:
        return [[gradient_of(slot) for slot in slots] for slots in _slots(window)]

    parameters, aside = window.parameters(), window.set_aside
    # Spent gradients only wait for a zero_grad, to which it matters at most that they exist.
    spent = window.phase is Phase.SPENT
    existing = ((p, p.grad) for p in parameters if spent and p.grad is not None)
    unsaved = window.unsaved | {p: g.sparse_dim() if g.is_sparse else 0 for p, g in existing}
    placeholders = window.placeholders()
    return {
        "updates": window.updates,
        "last_step": window.last_step._state(),
        "ended": window.ended._asdict(),
        "current": window.current._asdict(),
        "reached": window.reached,
        "spoiled": window.spoiled,
        "unscaled": window.unscaled and window.unscaled._asdict(),
        "gradients": by_parameter(lambda slot: None if spent else slot.grad),
        "set_aside": None
        if aside is None
        else by_parameter(lambda s: aside.get(s, Held(None)).grad),
        "spent": [[at, unsaved[p]] for at, p in enumerate(parameters) if p in unsaved],
        "placeholders": [at for at, p in enumerate(parameters) if p in placeholders],
        "closed": window in engine.units.closed,
        "idle": window in engine.units.idle,
    }


def restore(engine: Engine, saved: Saved, ends_micro_batches: bool) -> list[str]:
    """Returns what did not carry over exactly.

    `ends_micro_batches` says that the saved backwards were separate, and the next will not be.
    """
    units, ranks, first = engine.units, engine.streams, saved.state(0)
    notes: list[str] = []
    alike = (
        saved.streams == ranks.world_size
        and not ends_micro_batches
        and (first["size"], first["weighted"]) == (engine.settings.size, engine.settings.weighted)
        and (first["scale"] is not None) == units.scaling
        and all(
            list(map(len, state["gradients"])) == list(map(len, _slots(window)))
            for window, state in zip(engine.windows, first["windows"], strict=False)
        )
    )
    if alike:
        state = saved.state(ranks.rank)
    else:
        states = [saved.state(stream) for stream in range(saved.streams)]
        state = deal(engine, states, saved.read, saved.place, ends_micro_batches, notes)

    on_device = functools.partial(saved.read, device=engine.backend.device)
    units.unit, units.overflowed = on_device(state["unit"]), state["overflowed"]
    units.unit_is_shared, engine.backward.count = state["unit_is_shared"], state["backwards"]
    engine.statistics.load(on_device(state["statistics"]))
    pairs = list(zip(engine.windows, state["windows"], strict=False))
    units.closed = {window for window, own in pairs if own["closed"]}
    units.idle = {window for window, own in pairs if own["idle"]}
    for reducer in engine.reducers:
        with reducer.during_backward(False, False):
            pass  # which tells it that there are local gradients to reduce
        optional(reducer, "placeholders")().clear()
    for window, own in pairs:
        window.updates, window.reached, window.spent = own["updates"], own["reached"], False
        window.spoiled = float(own["spoiled"])
        window.last_step = restored_result(own["last_step"])
        window.ended, window.current = (Totals(**on_device(own[k])) for k in ("ended", "current"))
        window.unscaled = own["unscaled"] and Unscaled(**on_device(own["unscaled"]))
        _restore_gradients(window, own, saved)
    engine.note_gradients(engine.windows)
    return notes


def _restore_gradients(window: Window, state: Mapping[str, Any], saved: Saved) -> None:
    def placed(layer: list[list[Any]]) -> dict[Any, Tensor | None]:
        return {
            slot: None if gradient is None else place(gradient, slot, slots[0])
            for slots, gradients in zip(_slots(window), layer, strict=True)
            for slot, gradient in zip(slots, gradients, strict=True)
        }

    def place(gradient: Any, slot: Any, parameter: Tensor) -> Tensor:
        if slot is parameter:
            return saved.place(gradient, parameter)
        whole = saved.read(gradient).to(parameter.device)
        # Unless sharding gathers in 16 bits, it keeps gradients in the weights' dtype.
        whole = whole if whole.dtype is torch.float32 else whole.to(parameter.dtype)
        return slot.own_part(whole) if hasattr(slot, "own_part") else whole

    for slot, gradient in placed(state["gradients"]).items():
        slot.grad = gradient
    window.set_aside = None
    if state["set_aside"] is not None:
        aside = placed(state["set_aside"]).items()
        window.set_aside = {
            slot: Held(gradient) for slot, gradient in aside if gradient is not None
        }
    parameters = window.parameters()
    window.unsaved = {parameters[at]: dimensions for at, dimensions in state["spent"]}
    for reducer in window.reducers:
        optional(reducer, "placeholders")().update(parameters[at] for at in state["placeholders"])


def way_back(engine: Engine) -> Callable[[], None]:
    """Restoring rebinds fields and changes no tensor, so the old bindings undo it."""
    owners = (engine, engine.backward, engine.units, engine.statistics, *engine.windows)
    fields = [(owner, dict(vars(owner))) for owner in owners]
    gradients = [(slot, slot.grad) for window in engine.windows for slot in window.slots()]
    sets = [optional(reducer, "placeholders")() for reducer in engine.reducers]
    placeholders = [(each, set(each)) for each in sets]

    def undo() -> None:
        for owner, values in fields:
            vars(owner).update(values)
        for slot, gradient in gradients:
            slot.grad = gradient
        for live, members in placeholders:
            live.clear()
            live.update(members)

    return undo


def _slots(window: Window) -> list[list[Any]]:
    """For each parameter, itself and the place where sharding keeps its unreduced gradient."""
    hidden: Mapping[Any, Any] = window.hidden
    return [[p, hidden[p]] if p in hidden else [p] for p in window.parameters()]
