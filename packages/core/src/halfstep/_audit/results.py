"""The values in an audit's report. Errors are relative: |value - fp32| / |fp32|."""

from dataclasses import dataclass
from typing import Literal

from halfstep._precision import Precision

Problem = Literal[
    "raises an error", "forward overflow", "gradient overflow", "gradient underflow", "large error"
]


@dataclass(frozen=True)
class Spread:
    """The magnitudes of the non-zero values in fp32, against the format that has to hold them."""

    largest: float
    median: float
    first_percentile: float
    floor: float
    """What is smaller becomes zero."""
    ceiling: float
    overflowed: float
    """The share above the ceiling."""
    flushed: float
    """The share below the floor."""
    headroom: float | None
    """Bits from the largest value up to the ceiling. None in fp8, whose scale follows the data."""


@dataclass(frozen=True)
class Layer:
    """One module, over all its calls, in the plain run. What could not be measured is None."""

    name: str
    kind: str
    dtype: str
    """Of its outputs, or of an fp8 layer's inputs, once earlier overflows are mended.

    `activations` describes the same tensors.
    """
    calls: int
    own_error: float | None
    """What its own arithmetic adds, apart from its inputs' and its children's errors."""
    total_error: float | None
    activations: Spread | None
    gradients: Spread | None
    """Of its outputs, times the plain run's loss scale."""
    unscaled_gradients: Spread | None
    gradient_error: float | None
    """For its own parameters, or for its outputs if it has none that train."""
    gradient_cosine: float | None
    problem: Problem | None


@dataclass(frozen=True)
class Trial:
    """One forward and backward at the lower precision."""

    keep_fp32: list[str]
    loss_scale: float
    loss: float
    gradient_error: float | None
    """Over all parameters as one vector; inf if a gradient is not finite."""
    passed: bool


@dataclass(frozen=True)
class Verdict:
    """All that an audit found. `AuditReport` adds the ways to show it."""

    model: str
    precision: Precision
    tolerance: float
    fp32_loss: float
    fp32_fault: str | None
    """Where the batch turns non-finite in fp32 too, if it does. No precision is then judged."""
    plain: Trial
    """The run of the model as it is, which `layers` describes."""
    proposal: Trial
    """The run that checked `keep_fp32` and `loss_scale`."""
    layers: list[Layer]
    """The modules that were called, in the order in which they finished."""
    notes: list[str]

    @property
    def keep_fp32(self) -> list[str]:
        """Module names for `Runtime(keep_fp32=...)`."""
        return list(self.proposal.keep_fp32)

    @property
    def loss_scale(self) -> float:
        """A value for `Runtime(scaler={"init_scale": ...})`. It is 1 except in fp16."""
        return self.proposal.loss_scale

    @property
    def verified(self) -> bool:
        """Whether the batch ran within the tolerance with `keep_fp32` and `loss_scale`."""
        return self.proposal.passed

    def layer(self, name: str) -> Layer:
        return {layer.name: layer for layer in self.layers}[name]
