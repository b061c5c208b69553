"""The runtime's collectives over nested values, built on a backend's few primitives.

Each one first tells all ranks what each holds, so that a mismatch raises everywhere and never
reaches the transport.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep._protocols import Collectives, ReduceOp
from halfstep._ranks.exchange import PORTABLE, carry, exchange, staging
from halfstep._ranks.faults import PeerError
from halfstep._ranks.gather import Gather
from halfstep._ranks.leaves import compare, kind, named_leaves, outline, require_alike, with_leaves
from halfstep._tree import map_leaves, map_tensors, tensors_in

_ON_NUMBERS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    # A NaN wins, whichever rank holds it.
    "min": functools.partial(min, key=lambda value: (value == value, value)),
    "max": functools.partial(max, key=lambda value: (value != value, value)),
}
_ON_STACKS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda stack: stack.sum(0),
    "mean": lambda stack: stack.sum(0) / len(stack),
    "min": lambda stack: stack.amin(0),
    "max": lambda stack: stack.amax(0),
}


def reduce(collectives: Collectives, device: torch.device, x: Any, op: ReduceOp = "mean") -> Any:
    """Reduce each tensor and number over the ranks. Numbers stay Python numbers."""
    if op not in _ON_NUMBERS:
        raise ValueError(f"Unknown reduction {op!r}. Choose from {', '.join(_ON_NUMBERS)}.")
    operation = f"reduce({op})"
    leaves = named_leaves(x, _never)
    outlines = compare(collectives, operation, leaves)
    for name, column in outlines.items():
        require_alike(operation, name, column, set(map(kind, column)))
    for name, column in outlines.items():
        leaf = leaves[name]
        if isinstance(leaf, Tensor):
            leaves[name] = _reduce_tensor(collectives, device, leaf.detach(), op)
        elif leaf is not None:
            leaves[name] = _ON_NUMBERS[op](column)
    return with_leaves(x, _never, leaves)


def gather_objects(collectives: Collectives, x: Any) -> list[Any]:
    """A list of every rank's `x`, which must pickle. Tensors in it arrive on the CPU."""
    return exchange(collectives, "gather_objects", x)


def broadcast(collectives: Collectives, device: torch.device, x: Any, source: int = 0) -> Any:
    """The `x` of rank `source`. What the other ranks pass is ignored."""
    if not 0 <= source < collectives.world_size:
        raise ValueError(f"source must be a rank from 0 to {collectives.world_size - 1}: {source}.")
    if collectives.world_size == 1:
        return map_tensors(lambda tensor: tensor.detach().clone(), x)
    sending = collectives.rank == source
    sent = iter(tensors_in(x) if sending else ())
    skeleton = map_tensors(_Slot, x) if sending else None

    def receive(slot: Any) -> Any:
        if not isinstance(slot, _Slot):
            return slot
        # Zeros, as some devices broadcast by summing.
        place = staging(collectives, device)
        tensor = (
            next(sent).detach()
            if sending
            else torch.zeros(slot.shape, dtype=slot.dtype, device=place)
        )
        if tensor.numel():
            send = functools.partial(collectives.broadcast, source=source)
            tensor = carry(collectives, send, device, tensor.reshape(-1)).reshape(slot.shape)
        return tensor.to("cpu" if slot.on_cpu else device)

    operation = f"broadcast(source={source})"
    return map_leaves(receive, exchange(collectives, operation, skeleton)[source])


@contextlib.contextmanager
def main_first(collectives: Collectives) -> Iterator[None]:
    """Rank 0 runs the block, and then the others do. If it fails on rank 0, they raise too."""
    tell = functools.partial(exchange, collectives, "main_first")
    if collectives.rank:
        if failure := tell(None)[0]:
            raise PeerError(f"Rank 0 failed inside main_first. {failure}")
        yield
        return
    try:
        yield
    except Exception as error:
        with contextlib.suppress(PeerError):
            tell(f"{type(error).__name__}: {error}")
        raise
    tell(None)


class _Slot:
    """Stands for a tensor in a broadcast value."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.shape, self.on_cpu = tensor.dtype, tensor.shape, tensor.is_cpu


def _never(name: str, tree: Any) -> bool:
    return False


def _reduce_tensor(
    collectives: Collectives, device: torch.device, tensor: Tensor, op: ReduceOp
) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype in PORTABLE and op in ("sum", "mean"):
        total = collectives.all_reduce(tensor.to(device, torch.float32), op)
        return total.to(tensor.device, tensor.dtype)
    # Done here, integers stay exact on any device, and a NaN survives min and max.
    rows = tensor.unsqueeze(0)
    parts = Gather(collectives, device).parts_of(rows, [outline(rows)] * collectives.world_size)
    return _ON_STACKS[op](torch.cat(parts))
