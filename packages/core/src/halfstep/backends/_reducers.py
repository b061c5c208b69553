"""The reducers that need nothing but the collectives' primitives."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from halfstep._protocols import Collectives, GradientSlot


class SoloReducer:
    """For one rank, where nothing is ever owed."""

    def during_backward(self, last: bool, alone: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def reduce(self) -> None:
        pass

    def hidden_slots(self) -> Mapping[nn.Parameter, GradientSlot]:
        return {}


class MeanReducer(SoloReducer):
    """Starts the parameters equal, and averages their gradients in one flat all-reduce."""

    def __init__(
        self, parameters: Iterable[Tensor], collectives: Collectives, device: torch.device
    ) -> None:
        self.parameters = list(parameters)
        self.collectives = collectives
        self.device = device
        self._owed = True
        copy_from_main(self.parameters, collectives, device)

    @contextmanager
    def during_backward(self, last: bool, alone: bool) -> Iterator[None]:
        self._owed = True
        yield

    @torch.no_grad()
    def reduce(self) -> None:
        if self._owed and self.parameters:
            self.average()
        self._owed = False

    def average(self) -> None:
        parameters = self.parameters
        used = torch.tensor([float(p.grad is not None) for p in parameters])
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        flat = torch.cat([part.to(self.device).flatten() for part in (*parts, used)])
        sizes = [part.numel() for part in (*parts, used)]
        *means, used_anywhere = self.collectives.all_reduce(flat, "mean").split(sizes)
        # A parameter that no rank used keeps no gradient, so that the optimizer passes over it.
        keep = (used if used.all() else used_anywhere).tolist()
        for parameter, mean, kept in zip(parameters, means, keep, strict=True):
            parameter.grad = mean.view_as(parameter).to(parameter) if kept else None


@torch.no_grad()
def copy_from_main(
    tensors: Iterable[Tensor], collectives: Collectives, device: torch.device
) -> None:
    """Overwrite the tensors with rank 0's, in one broadcast for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for group in by_dtype.values():
        flat = collectives.broadcast(torch.cat([t.to(device).flatten() for t in group]))
        for tensor, values in zip(group, flat.split([t.numel() for t in group]), strict=True):
            # Through .data, as a graph that awaits its backward may have saved a buffer.
            tensor.data.copy_(values.view_as(tensor))
