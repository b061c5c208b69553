"""Reads a traced pass, and says where its non-finite values began."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from halfstep._divergence.error import Phase
from halfstep._divergence.trace import Call, Node, Operation, Reading, TracedLoss, fetch, read


@dataclass(frozen=True)
class Fault:
    """An address in plain values, so that ranks can exchange it."""

    phase: Phase
    module: str | None
    kind: str | None
    """The module's class."""
    dtype: torch.dtype
    magnitude: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Origin:
    """Values that appeared in `call`, or in its input batch if `phase` says so."""

    phase: Phase
    call: Call
    values: list[Reading]
    note: str = ""


def blame(one: TracedLoss) -> Fault | None:
    live, absorbed, mask = _follow_forward(one)
    aside = [
        f"Earlier, {_label(origin.call)} held non-finite values that did not reach its caller's "
        "output."
        for origin in absorbed[:1]
    ]
    if all(reading.finite for reading in one.loss):
        fault = _follow_backward(one)
        if fault and live:
            aside = [f"In forward, {_label(live.call)} already held non-finite values."]
        return fault and replace(fault, notes=(*fault.notes, *aside))
    outputs = [r for call, ended in one.events if ended and not call.parent for r in call.outputs]
    if mask and any(reading.minus_inf for reading in outputs):
        if not live and _overflowed(mask):
            live = mask
        aside.append(_mask_note(mask))
    if live:
        return _forward_fault(live)
    return Fault("loss", None, None, one.loss[0].dtype, _largest(outputs), tuple(aside))


def _follow_forward(one: TracedLoss) -> tuple[_Origin | None, list[_Origin], _Origin | None]:
    """The origin of the NaN or +inf that got out, those that did not, and that of the last -inf."""
    live = mask = None
    absorbed = []
    for call, ended in one.events:
        values = call.outputs if ended else call.inputs
        if live:
            if ended and values and _encloses(call, live.call) and all(r.finite for r in values):
                absorbed.append(live)
                live = None
            continue
        # What a call receives was made by its caller's own code, or came with the batch.
        maker = call if ended else call.parent
        origin = _Origin("forward", maker, values) if maker else _Origin("input", call, values)
        inherited = maker is not None and any(reading.minus_inf for reading in maker.inputs)
        if any(reading.broken for reading in values):
            live = origin
            if mask and maker and (inherited or _encloses(maker, mask.call)):
                # No layer with weights takes a mask as its main input.
                misfed = _has_weights(maker.module) and any(r.minus_inf for r in maker.inputs[:1])
                if misfed or _overflowed(mask):
                    live = mask
                elif inherited:
                    live = replace(origin, note=_mask_note(mask))
        elif any(reading.minus_inf for reading in values):
            passed_on = inherited or not ended or (mask and _encloses(call, mask.call))
            if not mask or not passed_on:
                mask = origin
        elif mask and ended and values and _encloses(call, mask.call):
            mask = None
    return live, absorbed, mask


def _follow_backward(one: TracedLoss) -> Fault | None:
    """The node that began the first run of non-finite gradients to reach a parameter."""
    origins: dict[Node, Operation] = {}
    for operation in one.operations:
        inherited = not all(reading.finite for reading in operation.incoming)
        origin = origins.get(operation.node, operation) if inherited else operation
        for reading, taker in operation.outgoing:
            if reading.finite:
                continue
            if taker is not None:
                origins.setdefault(taker, origin)
                continue
            values = [*origin.incoming, *(reading for reading, _ in origin.outgoing)]
            dtype = next(reading.dtype for reading in values if not reading.finite)
            call, note = origin.node.call, f"The autograd node is {origin.node.name}."
            name, kind = (call.name, type(call.module).__name__) if call else (None, None)
            return Fault("backward", name, kind, dtype, _largest(values), (note,))
    return None


def _forward_fault(origin: _Origin) -> Fault:
    call = origin.call
    dtype = next(reading.dtype for reading in origin.values if not reading.finite)
    notes = [origin.note] if origin.note else []
    if origin.phase == "forward":
        if call.inputs:
            notes.append(f"Its inputs reached {_largest(call.inputs):.4g}.")
        for name, weight in call.module.named_parameters(recurse=False):
            fetch(readings := read(weight))
            if not all(reading.finite for reading in readings):
                notes.append(f"Its parameter {name!r} is itself not finite.")
            elif _largest(readings) > torch.finfo(dtype).max:
                notes.append(f"Its parameter {name!r} reaches {_largest(readings):.4g}.")
    magnitude = _largest([*call.inputs, *origin.values])
    return Fault(origin.phase, call.name, type(call.module).__name__, dtype, magnitude, (*notes,))


def _overflowed(origin: _Origin) -> bool:
    """Whether -inf is an overflow: a layer with weights made it, or it has huge neighbours."""
    if origin.phase == "input":
        return False
    return _has_weights(origin.call.module) or any(
        reading.minus_inf and reading.largest > torch.finfo(reading.dtype).max / 16
        for reading in origin.values
    )


def _has_weights(module: nn.Module) -> bool:
    """Whether this is one of torch's own layers with weights, none of which writes a mask."""
    own = type(module).__module__.startswith("torch.nn.")
    return own and isinstance(getattr(module, "weight", None), torch.Tensor)


def _encloses(outer: Call, inner: Call | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is outer


def _mask_note(mask: _Origin) -> str:
    source = "the batch" if mask.phase == "input" else _label(mask.call)
    return f"It was given -inf from {source}, taken to be a mask. Is a whole row masked?"


def _label(call: Call) -> str:
    return repr(call.name) if call.name else "the model"


def _largest(readings: Iterable[Reading]) -> float:
    return max((reading.largest for reading in readings), default=0.0)
