"""Streams tensors to and from safetensors files.

The safetensors library wants every tensor on the CPU at once to write, and maps the whole file to
read. Going tensor by tensor needs no such memory, and lets the bytes be hashed as they pass.
"""

import ctypes
import itertools
import json
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep._checkpoint import boxes
from halfstep._checkpoint.files import MAX_HEADER_BYTES, damaged, parse_object, size_of
from halfstep._errors import CheckpointError
from halfstep._shards import Box, Grid

MAX_DIMENSIONS = 64
DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""What every supported release of safetensors reads. Other dtypes are written as bytes."""
WEIGHT_CODES = DTYPE_CODES | {
    torch.complex64: "C64",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
}
"""For files that others read, where bytes would not do. Later releases added these."""


def serialize(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The pieces of a safetensors file. Tensors leave their device one at a time."""
    header, starts = lay_out(tensors, DTYPE_CODES)
    yield header
    for name in starts:
        yield bytes_of(dense_on_cpu(tensors[name]))


def lay_out(
    tensors: Mapping[str, Tensor], codes: Mapping[torch.dtype, str]
) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where each tensor starts, in their order. It reads no values."""
    # The widest first, which keeps every tensor aligned without padding.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        size = tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": codes.get(tensor.dtype, "U8"),
            "shape": list(tensor.shape) if tensor.dtype in codes else [size],
            "data_offsets": [end, end + size],
        }
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(names)} tensors are too many for a file. Stack small ones.")
    starts = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in names}
    return len(text).to_bytes(8, "little") + text, starts


def dense_on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


class TensorFile:
    """A safetensors file whose header has been checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = size_of(path)
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, MAX_HEADER_BYTES):
                raise damaged(path, "its header is too long")
            header = parse_object(file.read(length), path)
        header.pop("__metadata__", None)
        self.entries: dict[str, Any] = header
        self._spans: dict[str, range] = {}
        for name, entry in header.items():
            match entry:
                case {"data_offsets": [int(a), int(b)]} if 0 <= a <= b <= size - 8 - length:
                    self._spans[name] = range(8 + length + a, 8 + length + b)
                case _:
                    raise damaged(path, f"the tensor {name!r} lies outside it")
        filled = sorted((span.start, span.stop) for span in self._spans.values() if span)
        if any(start < stop for (_, stop), (start, _) in itertools.pairwise(filled)):
            raise damaged(path, "its tensors overlap")

    def __contains__(self, name: str) -> bool:
        return name in self._spans

    def size(self, name: str) -> int:
        if name not in self._spans:
            raise damaged(self.path, f"it lacks the tensor {name!r}")
        return len(self._spans[name])

    def read_into(self, target: Tensor, name: str, shape: Sequence[int], box: Box) -> None:
        """Fill a contiguous tensor with a box of the entry `name`, whose own shape is `shape`."""
        unfilled, width = bytes_of(target), target.element_size()
        starts, length = boxes.runs(box, shape)
        # A buffer would fetch other ranks' columns between the runs.
        with self.path.open("rb", buffering=0) as file:
            for start in starts:
                file.seek(self._spans[name].start + start * width)
                run, unfilled = unfilled[: length * width], unfilled[length * width :]
                while run:
                    if not (count := file.readinto(run)):
                        raise damaged(self.path, "it shrank while it was read")
                    run = run[count:]


class Stored:
    """A tensor that is still on the disk: the entries `name` of `files`.

    They are the boxes of `grid`, or without one they are joined row after row.
    """

    is_plain = True
    """Whether its bytes hold every element, so that its shape can be trusted."""
    _taken = False
    _shared: "weakref.ref[Tensor] | None" = None

    def __init__(
        self,
        files: Sequence[TensorFile],
        name: str,
        dtype: torch.dtype,
        shape: list[int],
        on_device: bool,
        grid: Grid | None = None,
    ) -> None:
        self.name, self.dtype, self.on_device = name, dtype, on_device
        self.shape = checked_shape(shape)
        if str(dtype).startswith(("torch.qint", "torch.quint")):
            raise damaged(files[0].path, f"the tensor {name!r} claims to be quantized")
        sizes = [file.size(name) for file in files]
        places = grid.boxes() if grid else _rows_of(self.shape, dtype, sizes)
        needed = [boxes.count(place) * dtype.itemsize for place in places]
        if sizes != needed or sum(sizes) != math.prod(shape) * dtype.itemsize:
            raise damaged(files[0].path, f"the tensor {name!r} has the wrong size")
        self._pieces = list(zip(files, places, strict=True))

    def read(self, box: Box | None = None) -> Tensor:
        box = boxes.whole(self.shape) if box is None else box
        tensor = torch.empty(boxes.shape(box), dtype=self.dtype, device="cpu")
        for file, place in self._pieces:
            if boxes.count(common := boxes.overlap(box, place)):
                target = tensor[boxes.within(common, box)]
                dense = target if target.is_contiguous() else target.new_empty(target.shape)
                file.read_into(dense, self.name, boxes.shape(place), boxes.within(common, place))
                if dense is not target:
                    target.copy_(dense)
        return tensor

    def blocks(self, box: Box) -> Iterator[Box]:
        """The parts in which to read a box with little memory."""
        return boxes.blocks(box)

    def read_shared(self) -> Tensor:
        """The tensor that an earlier call read, for as long as someone holds it."""
        if self._shared is None or (tensor := self._shared()) is None:
            tensor = self.read()
            self._shared = weakref.ref(tensor)
        return tensor

    def take(self) -> Tensor:
        """Read the data of a value that copies it, which therefore no other value may name."""
        if self._taken or not self.is_plain:
            raise ValueError(f"{self.name} is not the data of exactly one value")
        self._taken = True
        return self.read()


def checked_shape(shape: Any) -> torch.Size:
    if not isinstance(shape, list) or len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise ValueError(f"a shape must be a list of at most {MAX_DIMENSIONS} sizes")
    return torch.Size(shape)


def _rows_of(shape: torch.Size, dtype: torch.dtype, sizes: list[int]) -> list[Box]:
    """Where entries of so many bytes lie in a tensor."""
    if not shape:
        return [()]
    row = max(math.prod(shape[1:]) * dtype.itemsize, 1)
    edges = [0, *itertools.accumulate(size // row for size in sizes)]
    return [(slice(*pair), *boxes.whole(shape[1:])) for pair in itertools.pairwise(edges)]


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy of it.

    `Tensor.numpy` would forbid the tensor ever to be resized, which observers and sparse gradients
    rely on.
    """
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B") if tensor.nbytes else memoryview(b"")
