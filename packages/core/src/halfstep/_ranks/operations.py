"""The runtime's collectives over nested values, built on a backend's few primitives.

Each one first tells all ranks what each holds, so that a mismatch raises everywhere and never
reaches the transport.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep._protocols import Collectives, ReduceOp
from halfstep._ranks.exchange import PORTABLE, by_rank, carry, exchange
from halfstep._ranks.faults import PeerError
from halfstep._ranks.leaves import (
    Layout,
    Samples,
    is_samples,
    kind,
    named_leaves,
    outline,
    with_leaves,
)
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
    outlines = _compare(collectives, operation, leaves)
    for name, column in outlines.items():
        _require_alike(operation, name, column, [kind(entry) for entry in column])
    for name, column in outlines.items():
        leaf = leaves[name]
        if isinstance(leaf, Tensor):
            leaves[name] = _reduce_tensor(collectives, device, leaf, op)
        elif leaf is not None:
            leaves[name] = _ON_NUMBERS[op](column)
    return with_leaves(x, _never, leaves)


def gather(collectives: Collectives, device: torch.device, x: Any) -> Any:
    """Concatenate each leaf over the ranks, in rank order. A scalar counts as one row."""
    return gather_with(collectives, device, "gather", x, lambda name, parts: concatenate(parts))


def gather_with(
    collectives: Collectives,
    device: torch.device,
    operation: str,
    x: Any,
    join: Callable[[str, list[Any]], Any],
) -> Any:
    """Replace each leaf by `join(name, parts)`, where `parts` has a tensor or list per rank."""
    leaves = named_leaves(x, is_samples)
    outlines = _compare(collectives, operation, leaves)
    for name, column in outlines.items():
        _require_alike(operation, name, column, [_row_kind(e) for e in column if not _blank(e)])
    for name, column in outlines.items():
        leaf = leaves[name]
        if isinstance(leaf, Tensor):
            leaves[name] = join(name, _gather_rows(collectives, device, leaf, column))
        elif isinstance(leaf, Samples):
            leaves[name] = join(name, [samples.items for samples in column])
        elif leaf is not None:
            whole = all(isinstance(number, numbers.Integral) for number in column)
            values = torch.tensor(column, dtype=None if whole else torch.float64)
            leaves[name] = join(name, list(values))
    return with_leaves(x, is_samples, leaves)


def concatenate(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    return [item for part in parts for item in part]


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
        tensor = next(sent).detach() if sending else torch.zeros(slot.shape, dtype=slot.dtype)
        if tensor.numel():
            send = functools.partial(collectives.broadcast, source=source)
            tensor = carry(send, device, tensor.reshape(-1)).reshape(slot.shape)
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


def _never(tree: Any) -> bool:
    return False


def _compare(
    collectives: Collectives, operation: str, leaves: dict[str, Any]
) -> dict[str, list[Any]]:
    """Every rank's outline of each leaf, in one order that all ranks share."""
    mine = {name: outline(leaf) for name, leaf in leaves.items()}
    ranks = exchange(collectives, operation, mine)
    names = sorted(set().union(*ranks))
    return {name: [rank.get(name, "nothing") for rank in ranks] for name in names}


def _require_alike(operation: str, name: str, column: list[Any], kinds: list[str]) -> None:
    tensors = sum(isinstance(entry, Layout) for entry in column)
    if len(set(kinds)) > 1 or 0 < tensors < len(column):
        found = by_rank([kind(entry) for entry in column])
        raise ValueError(f"{operation} cannot join {name}, which is {found}.")
    if isinstance(column[0], str):
        raise TypeError(
            f"{operation} cannot join {name}, which is {column[0]}. Use gather_objects for it."
        )


def _blank(outlined: Any) -> bool:
    """`torch.tensor([])`, which says "no rows" without knowing their shape."""
    return isinstance(outlined, Layout) and outlined.shape == (0,)


def _row_kind(outlined: Any) -> str:
    if isinstance(outlined, Layout):
        return str(Layout(outlined.dtype, outlined.shape[1:]))
    return kind(outlined)


def _reduce_tensor(
    collectives: Collectives, device: torch.device, tensor: Tensor, op: ReduceOp
) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype in PORTABLE and op in ("sum", "mean"):
        total = collectives.all_reduce(tensor.to(device, torch.float32), op)
        return total.to(tensor.device, tensor.dtype)
    # Done here, integers stay exact on any device, and a NaN survives min and max.
    rows = tensor.unsqueeze(0)
    layouts = [outline(rows)] * collectives.world_size
    return _ON_STACKS[op](torch.cat(_gather_rows(collectives, device, rows, layouts)))


def _gather_rows(
    collectives: Collectives, device: torch.device, tensor: Tensor, layouts: list[Layout]
) -> list[Tensor]:
    if collectives.world_size == 1:
        return [tensor]
    dtype, shape = next((layout for layout in layouts if not _blank(layout)), layouts[0])
    lengths = [layout.shape[0] if layout.shape else 1 for layout in layouts]
    mine = lengths[collectives.rank]
    rows = tensor.to(dtype).reshape(mine, *shape[1:])
    padded = torch.cat([rows, rows.new_zeros(max(lengths) - mine, *shape[1:])])
    if not padded.numel():
        return [padded[:length] for length in lengths]
    stack = carry(collectives.all_gather, device, padded).to(tensor.device)
    return [
        part[:length] if layout.shape else part[0]
        for part, length, layout in zip(stack, lengths, layouts, strict=True)
    ]
