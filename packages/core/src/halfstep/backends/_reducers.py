"""The reducers that need nothing but the collectives' primitives."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from halfstep._gradients import coalesced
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
    """Starts the parameters equal, and averages their dense gradients in one flat all-reduce."""

    def __init__(
        self, parameters: Iterable[Tensor], collectives: Collectives, device: torch.device
    ) -> None:
        self.parameters = list(parameters)
        self.collectives = collectives
        self.device = device
        self._owed = True
        self._sparse: set[Tensor] = set()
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
        if dense := [p for p in self.parameters if p not in self._sparse]:
            self._average_dense(dense)
        for parameter in self.parameters:
            if parameter in self._sparse:
                parameter.grad = _sparse_mean(parameter, self.collectives)

    def _average_dense(self, parameters: list[Tensor]) -> None:
        gradients = [p.grad for p in parameters]
        kinds = [
            g is not None and g.is_sparse == sparse for sparse in (False, True) for g in gradients
        ]
        all_dense = all(kinds[: len(parameters)])
        if all_dense:  # which needs neither an upload nor a read
            flags = torch.zeros(len(kinds), device=self.device)
            flags[: len(parameters)].fill_(1.0)
        else:
            flags = torch.tensor(kinds, dtype=torch.float32)
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        flat = torch.cat([part.to(self.device).flatten() for part in (*parts, flags)])
        sizes = [part.numel() for part in (*parts, flags)]
        *means, flags = self.collectives.all_reduce(flat, "mean").split(sizes)
        anywhere = kinds if all_dense else flags.tolist()
        for at, (parameter, mean) in enumerate(zip(parameters, means, strict=True)):
            if anywhere[at]:
                parameter.grad = mean.view_as(parameter).to(parameter)
            elif anywhere[len(parameters) + at]:
                self._sparse.add(parameter)
            # One that no rank used keeps no gradient, so that the optimizer passes over it.


def beside_the_model(
    parameters: Iterable[Tensor], module: nn.Module, collectives: Collectives, device: torch.device
) -> MeanReducer:
    """For those of a model's parameters that DDP or FSDP cannot take."""
    reducer = MeanReducer(parameters, collectives, device)
    reducer._sparse = sparse_weights(module)
    return reducer


def sparse_weights(module: nn.Module) -> set[Tensor]:
    tables = (
        each for each in module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))
    )
    return {table.weight for table in tables if table.sparse}


def _sparse_mean(parameter: Tensor, ranks: Collectives) -> Tensor | None:
    """Only the rows that were used travel, by gathers, which every transport has."""
    own = parameter.grad
    if own is not None and own.is_sparse:
        own = coalesced(own)
        told = [own.sparse_dim(), own._nnz()]
    else:
        told = [-1 if own is None else 0, 0]
    dimensions, counts = ranks.all_gather(torch.tensor(told)).T.tolist()
    if (depth := max(dimensions)) < 0:
        return None
    if 0 in dimensions:  # a weight that is tied to a Linear's, say
        return ranks.all_reduce(
            torch.zeros_like(parameter) if own is None else own.to_dense(), "mean"
        )
    room = max(*counts, 1)
    indices = parameter.new_zeros(room, depth, dtype=torch.int64)
    values = parameter.new_zeros(room, *parameter.shape[depth:])
    if own is not None:
        indices[: told[1]], values[: told[1]] = own.indices().T, own.values()
    indices, values = (
        torch.cat(
            [rows[:count] for rows, count in zip(ranks.all_gather(part), counts, strict=True)]
        )
        for part in (indices, values)
    )
    values /= ranks.world_size
    return coalesced(
        torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False)
    )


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
