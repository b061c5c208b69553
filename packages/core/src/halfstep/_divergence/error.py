"""The error that gives a divergence its address."""

from collections.abc import Sequence
from typing import Literal

import torch

from halfstep._errors import HalfstepError

Phase = Literal["input", "forward", "loss", "backward"]


class DivergenceError(HalfstepError):
    """Updates keep being skipped, and a lower loss scale cannot help.

    `module` is the full name of the module in which the non-finite values began: "" for the model
    itself, None for a place outside it. `magnitude` is the largest finite one seen there, and
    `scales` holds the loss scales of the last skipped updates. What is unknown is None.
    """

    def __init__(
        self,
        message: str,
        *,
        module: str | None = None,
        phase: Phase | None = None,
        dtype: torch.dtype | None = None,
        magnitude: float | None = None,
        rank: int | None = None,
        scales: Sequence[float] = (),
    ) -> None:
        super().__init__(message)
        self.module = module
        self.phase = phase
        self.dtype = dtype
        self.magnitude = magnitude
        self.rank = rank
        self.scales = tuple(scales)
