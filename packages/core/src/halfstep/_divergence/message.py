"""Words a divergence for the person who has to fix it."""

from collections.abc import Sequence

import torch

from halfstep._divergence.blame import Fault
from halfstep._divergence.error import DivergenceError
from halfstep._text import printable

_PHASES = {"input": "input batch", "forward": "forward", "loss": "loss", "backward": "backward"}


def divergence_error(
    fault: Fault | None, rank: int, skips: int, scales: Sequence[float], caveats: Sequence[str]
) -> DivergenceError:
    lines = [f"Training diverged: {skips} updates in a row had non-finite gradients."]
    if fault is None:
        lines += [
            "No module made non-finite values. They arose after backward: in a gradient hook, in "
            "summing the gradients or in their norm."
        ]
    else:
        dtype = str(fault.dtype).removeprefix("torch.")
        lines += [
            f"  where: {_place(fault)}",
            f"  phase: {_PHASES[fault.phase]}",
            f"  dtype: {dtype}, which ends at {torch.finfo(fault.dtype).max:.5g}",
            f"  largest finite magnitude: {fault.magnitude:.5g}",
            f"  rank: {rank}",
        ]
    lines.append(f"  recent loss scales: {', '.join(f'{scale:g}' for scale in scales)}")
    if fault is not None:
        lines += [*fault.notes, _advice(fault)]
        if fault.module and fault.dtype is torch.float32 and any(scale != 1 for scale in scales):
            lines.append(
                "An fp16 value may also have overflowed inside it, before it was widened. Then "
                f"Runtime(keep_fp32=[{fault.module!r}]) helps."
            )
    lines += [*caveats, "Those updates were skipped, so the weights are the last good ones."]
    message = "\n".join(map(printable, lines))
    if fault is None:
        return DivergenceError(message, scales=scales)
    return DivergenceError(
        message,
        module=fault.module,
        phase=fault.phase,
        dtype=fault.dtype,
        magnitude=fault.magnitude,
        rank=rank,
        scales=scales,
    )


def describe(fault: Fault | None) -> str:
    """The address and the advice, in one line."""
    if fault is None:
        return "A gradient is not finite, though every module's is."
    start = f"Non-finite values begin in {_place(fault)}, in the {_PHASES[fault.phase]}."
    return " ".join([start, *fault.notes, _advice(fault)])


def _place(fault: Fault) -> str:
    if fault.module is None:
        return "the computation of the loss"
    name = f"{fault.module!r} ({fault.kind})" if fault.module else f"the model ({fault.kind})"
    return f"the arguments of {name}" if fault.phase == "input" else name


def _advice(fault: Fault) -> str:
    if fault.phase == "input":
        return "Try: check the data and its preprocessing for NaN and inf."
    if fault.module is None:
        return (
            "Try: check the targets for NaN, and the loss for a division by zero or the log or "
            "root of zero. Compute it in fp32."
        )
    if fault.dtype != torch.float16:
        return (
            "Try: look there for a division by zero, the log or root of zero, or exp of a large "
            "value. If values grew over time, lower the learning rate or set max_grad_norm."
        )
    keep = f"Runtime(keep_fp32=[{fault.module!r}]), " if fault.module else ""
    return (
        f"Try: {keep}precision='bf16', or halfstep.audit(model, run, precision='fp16'), which "
        "finds and checks a whole keep_fp32 list."
    )
