"""A model's forward and backward, recorded for one shape of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep._tree import tensors_in


@dataclass
class Recording:
    """Its tensors are the memory that a replay reads and writes."""

    inputs: list[Tensor]
    replay_forward: Callable[[], None]
    outputs: Any
    reach: dict[int, set[int]]
    """For each output that has a gradient, the leaves that it depends on: inputs, then weights."""
    output_gradients: dict[int, Tensor]
    replay_backward: Callable[[], None]
    gradients: list[Tensor | None]

    def forward(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        for own, given in zip(self.inputs, leaves, strict=False):
            own.copy_(given)
        self.replay_forward()
        return [output.clone() for output in tensors_in(self.outputs)]

    def backward(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A leaf that only unused outputs depend on gets no gradient, as without a recording."""
        reached: set[int] = set()
        for at, own in self.output_gradients.items():
            if (gradient := given[at]) is None:
                own.zero_()
            else:
                own.copy_(gradient)
                reached |= self.reach[at]
        self.replay_backward()
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
        for at in sorted(reached):
            if (gradient := self.gradients[at]) is not None:
                by_dtype.setdefault(gradient.dtype, {})[at] = gradient
        copies: dict[int, Tensor] = {}
        for alike in by_dtype.values():
            copies.update(zip(alike, torch._foreach_mul([*alike.values()], 1.0), strict=True))
        return [copies.get(at) for at in range(len(self.gradients))]
