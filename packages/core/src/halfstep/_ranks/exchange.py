"""Carries Python objects and tensors of any dtype, bit for bit, over a backend's primitives."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep._errors import HalfstepError
from halfstep._protocols import Collectives, optional
from halfstep._ranks import calls
from halfstep._ranks.faults import PeerError
from halfstep._tree import map_tensors

# Some devices move data by summing it in fp32, which only these dtypes survive.
PORTABLE = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_FIRST_ROUND = 512
"""Bytes. Most messages fit, with their length, and so need a single collective."""
_MARK = b"halfstep"
"""Opens each message, so that another collective's data is not taken for a length."""


def exchange(collectives: Collectives, operation: str, x: Any) -> list[Any]:
    """Every rank's `x`, with its tensors on the CPU. What fails on one rank raises on all."""
    if collectives.world_size == 1:
        return [map_tensors(lambda tensor: tensor.detach().cpu(), x)]
    try:
        # A view would take its whole storage along.
        message = pickle.dumps(
            (operation, None, map_tensors(lambda tensor: tensor.detach().cpu().clone(), x))
        )
    except Exception as error:
        message = pickle.dumps((operation, f"{type(error).__name__}: {error}", None))
    try:
        with calls.known_as(operation):
            received = _gather_bytes(collectives, message)
    except PeerError as error:
        raise PeerError(str(error).replace("all_gather", operation)) from error.__cause__
    operations, failures, values = zip(*map(pickle.loads, received), strict=True)
    if len(set(operations)) > 1:
        raise ValueError(f"The ranks are in different calls: {by_rank(operations)}.")
    for rank, failure in enumerate(failures):
        if failure:
            raise TypeError(f"{operation} cannot pickle the value of rank {rank}. {failure}")
    return list(values)


def carry(
    collectives: Collectives,
    primitive: Callable[[Tensor], Tensor],
    device: torch.device,
    tensor: Tensor,
) -> Tensor:
    """Run `all_gather` or `broadcast` on a tensor of one dimension or more, losing no bit."""
    if tensor.dtype in PORTABLE:
        return primitive(tensor.to(device))
    place = staging(collectives, device)
    raw = tensor.to(place).contiguous().view(-1).view(torch.uint8)
    result = primitive(raw.to(device)).to(place)
    return result.view(tensor.dtype).view(*result.shape[:-1], *tensor.shape)


def staging(collectives: Collectives, device: torch.device) -> torch.device:
    """Where a tensor is made ready to travel."""
    return device if optional(collectives, "views_as_bytes") else torch.device("cpu")


def by_rank(descriptions: Sequence[object]) -> str:
    """For example "a on ranks 0, 2; b on rank 1"."""
    ranks: dict[str, list[str]] = {}
    for rank, description in enumerate(descriptions):
        ranks.setdefault(str(description), []).append(str(rank))
    return "; ".join(
        f"{text} on {'ranks' if len(group) > 1 else 'rank'} {', '.join(group)}"
        for text, group in ranks.items()
    )


def _gather_bytes(collectives: Collectives, message: bytes) -> list[bytes]:
    all_gather = optional(collectives, "all_gather_on_host") or collectives.all_gather

    def gather_padded(data: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        return [row.tobytes() for row in all_gather(mine).numpy()]

    start = len(_MARK) + 8
    framed = _MARK + len(message).to_bytes(8, "little") + message
    rows = gather_padded(framed, _FIRST_ROUND)
    if not any(row.startswith(_MARK) for row in rows):  # not even this rank's own
        raise HalfstepError(
            "The device returns placeholders, as in a trial compilation, so the ranks cannot talk "
            "through it. Start the job with `halfstep run` or torchrun and leave "
            "init_process_group out, so that the backend can use gloo, or try it on one rank."
        )
    if strangers := [str(rank) for rank, row in enumerate(rows) if not row.startswith(_MARK)]:
        raise calls.different_calls(f"rank {', '.join(strangers)} sent another collective's data")
    ends = [start + int.from_bytes(row[len(_MARK) : start], "little") for row in rows]
    if max(ends) > _FIRST_ROUND:
        # Few distinct sizes, as a lazy device may compile a graph for each.
        rows = gather_padded(framed, 1 << (max(ends) - 1).bit_length())
    return [row[start:end] for row, end in zip(rows, ends, strict=True)]
