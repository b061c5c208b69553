"""Two digests of a parameter's values. Like a checkpoint's hashes, they detect accidents.

A lazy device has no bytes to view and would compile each slice, so its values go to the CPU first.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep._checkpoint import boxes
from halfstep._checkpoint.archive import unstorable
from halfstep._checkpoint.subclasses import flatten, is_wrapper
from halfstep._shards import Box, is_sharded, own_slices, plain_part

_LANES = 61
"""A prime number of separate sums, so that values which trade places change them too."""


def checksum(parameter: Tensor, lazy: bool) -> Tensor | None:
    """Tells whether this rank's bytes have changed. It is one sum, which stays on the device.

    A version counter would not do, since writes through `.data` pass it by. None stands
    for a parameter whose bytes cannot be read.
    """
    try:
        leaves = _leaves(plain_part(parameter), lazy)
        return None if any(map(unstorable, leaves)) else torch.cat([*map(_sums, leaves)])
    except RuntimeError:  # such as from a class that does not flatten after all
        return None


def term(parameter: Tensor, lazy: bool) -> int:
    """This rank's part of the fingerprint: those of all boxes add up to it, modulo 2**64.

    Each element's bits are multiplied by a number for each of its indices. Narrower floats count as
    the fp32 values that they equal.
    """
    local = plain_part(parameter)
    if is_sharded(parameter):
        return _term(local, own_slices(parameter))
    terms = (_term(leaf, boxes.whole(leaf.shape)) for leaf in _leaves(local, lazy))
    return sum((2 * index + 1) * each for index, each in enumerate(terms))


def _sums(tensor: Tensor) -> Tensor:
    raw = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    end = len(raw) - len(raw) % (8 * _LANES)
    lanes = raw[:end].view(torch.int64).view(-1, _LANES).sum(0)
    return torch.cat([lanes.view(torch.uint8), raw[end:]])


def _term(local: Tensor, own: Box) -> int:
    local, total = local.detach(), 0
    for box in boxes.blocks(own):
        block = local[boxes.within(box, own)].cpu()
        if block.is_floating_point() and block.itemsize <= 4:
            bits: Any = block.float().numpy(force=True).view(np.uint32)
        else:
            bits = block.contiguous().view(-1).view(torch.uint8).view(*block.shape, -1).numpy()
            box = (*box, slice(0, block.itemsize))
        for dim in reversed(range(len(box))):
            bits = np.einsum("...i,i", bits, _factors(dim, box[dim]))
        total += int(bits)
    return total


def _factors(dim: int, span: slice) -> Any:
    """Odd numbers that look random, by splitmix64."""
    x = np.arange(span.start + 1, span.stop + 1, dtype=np.uint64) + np.uint64(dim << 48)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31) | np.uint64(1)


def _leaves(tensor: Tensor, lazy: bool) -> list[Tensor]:
    if not is_wrapper(tensor):
        return [tensor.cpu() if lazy else tensor]
    inner = flatten(tensor)[0]
    return [leaf for name in sorted(inner) for leaf in _leaves(inner[name], lazy)]
