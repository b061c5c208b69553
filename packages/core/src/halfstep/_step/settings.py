"""What the engine is told once, and not at each step."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int
    """How many micro-batches a window is expected to have. Any other number is as exact."""
    weighted: bool
    """Whether an update can have several parts. If not, a weight matters only if it is 0."""
    max_grad_norm: float | None
    guard: bool
    bf16_weights: bool = False
    """Whether bf16 parameters, their gradients and their state are rounded stochastically."""
