"""Arithmetic on boxes, the blocks of a tensor that ranks and files hold."""

import itertools
import math
from collections.abc import Iterator, Sequence

from halfstep._shards import Box

BLOCK = 1 << 20
"""How many elements are read, sent or converted at a time."""


def whole(sizes: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in sizes)


def shape(box: Box) -> list[int]:
    return [max(each.stop - each.start, 0) for each in box]


def count(box: Box) -> int:
    return math.prod(shape(box))


def overlap(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def within(inner: Box, outer: Box) -> Box:
    """Where `inner` lies in a tensor that holds only `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def blocks(box: Box) -> Iterator[Box]:
    """Boxes of at most BLOCK elements, which go through `box` in the order of its elements."""
    if count(box) <= BLOCK:
        yield from [box] * bool(count(box))
        return
    rows, rest = box[0], box[1:]
    step = max(BLOCK // count(rest), 1)
    for start in range(rows.start, rows.stop, step):
        for part in blocks(rest):
            yield (slice(start, min(start + step, rows.stop)), *part)


def runs(box: Box, sizes: Sequence[int]) -> tuple[Iterator[int], int]:
    """Where a box's unbroken runs of elements start in a contiguous tensor, and their length."""
    cut = max((dim for dim, size in enumerate(shape(box)) if size != sizes[dim]), default=0)
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    offsets = [range(s.start * k, s.stop * k, k) for s, k in zip(box, strides, strict=True)]
    starts = itertools.product(*offsets[:cut], *(each[:1] for each in offsets[cut:]))
    return map(sum, starts), count(box[cut:])
