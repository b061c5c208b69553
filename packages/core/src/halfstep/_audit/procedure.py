"""The audit, from its arguments to its report."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from halfstep._audit.layers import Evidence, is_kept
from halfstep._audit.own_error import OwnErrors
from halfstep._audit.report import AuditReport
from halfstep._audit.results import Trial
from halfstep._audit.sandbox import Run, Sandbox
from halfstep._audit.search import Search, locate
from halfstep._audit.survey import Survey
from halfstep._divergence.message import describe
from halfstep._precision import parse_precision
from halfstep._runtime.keep_fp32 import HALF_DTYPES, kept_names
from halfstep._runtime.model import unwrap

_TOLERANCES = {"fp16": 0.1, "bf16": 0.1, "fp8": 0.3}


def audit(
    model: Any, run: Run, precision: object = "fp16", *, tolerance: float | None = None
) -> AuditReport:
    """Run one batch in fp32 and at `precision`, and compare them layer by layer.

    `run(model)` returns the loss of that batch, and is called several times. A run passes if its
    gradients are within `tolerance` of fp32's: by default 0.1, or 0.3 in fp8. The model's weights,
    buffers and gradients, and the random generators, are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"audit takes an nn.Module first, not a {type(model).__name__}.")
    if not callable(run):
        raise TypeError("run must be a function, such as lambda model: model(**batch).loss.")
    precision = parse_precision(precision)
    if precision == "fp32":
        raise ValueError("The audit compares with fp32. Choose from bf16, fp16, fp8.")
    tolerance = _TOLERANCES[precision] if tolerance is None else tolerance
    if not tolerance > 0:
        raise ValueError(f"tolerance must be above 0, not {tolerance!r}.")
    model = unwrap(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    sandbox = Sandbox(getattr(model, "_orig_mod", model), run, precision)

    survey = Survey(histograms=True, fp8_layers=sandbox.fp8_layers)
    reference = sandbox.step(survey, exact=True)
    if not survey.magnitudes:
        raise ValueError("run(model) must call the model that it is given, or one of its modules.")
    own, raised = _own_errors(sandbox)
    evidence = Evidence(sandbox, reference, survey, own, raised)
    search = Search(evidence, tolerance)
    plain = search.attempt([*kept_names(sandbox.model), *raised])
    proposal = search.improve(plain) if reference.finite else plain.trial
    return AuditReport(
        model=type(sandbox.model).__name__,
        precision=precision,
        tolerance=tolerance,
        fp32_loss=reference.loss,
        fp32_fault=None if reference.finite else describe(locate(sandbox, exact=True)),
        plain=Trial([], plain.trial.loss_scale, math.nan, None, False) if raised else plain.trial,
        proposal=proposal,
        layers=evidence.layers(plain.outcome, plain.comparisons, plain.trial.loss_scale),
        notes=list(_notes(evidence, raised)),
    )


def _own_errors(sandbox: Sandbox) -> tuple[OwnErrors, dict[str, str]]:
    """Also the modules that raise at this precision, as `masked_fill(mask, -1e9)` does in fp16."""
    raised: dict[str, str] = {}
    while True:
        own = OwnErrors(sandbox.device)
        try:
            sandbox.step(own, keep=raised, scale=None)
        except RuntimeError as error:
            name = own.running
            # Another round would change nothing, and memory is no matter of precision.
            if name is None or is_kept(name, raised) or "out of memory" in str(error):
                raise
            raised[name] = str(error).partition("\n")[0]
        else:
            return own, raised


def _notes(evidence: Evidence, raised: dict[str, str]) -> Iterator[str]:
    sandbox = evidence.sandbox
    for name, message in list(raised.items())[:1]:
        yield f"{name or 'The model'} raises: {message}. Such modules ran in fp32 throughout."
    if not evidence.reference.gradients:
        yield "No parameter got a gradient, so only the forward was judged."
    if sandbox.precision == "fp8":
        count = len(sandbox.fp8_layers)
        yield (
            f"Layers in emulated fp8: {count}. Those are the nn.Linear layers whose widths are "
            "multiples of 16; the rest ran in bf16."
        )
    if sandbox.casts_to_fp8_itself:
        yield "The model casts to fp8 in the reference too. Audit it before rt.prepare converts it."
    if any(weight.dtype in HALF_DTYPES for weight in sandbox.model.parameters()):
        yield "The model's 16-bit weights were read as fp32 ones."
    if sandbox.device.type != "cpu" and sandbox.model.training:
        yield "A fused attention kernel may draw other dropout than in fp32. If so, use eval()."
