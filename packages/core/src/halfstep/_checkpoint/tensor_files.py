"""Tensors in safetensors files.

The library parses and checks a file, and reads its whole entries. It reads a part of one only by
way of all of it, or of a map that counts as memory, and it writes only what is all on the host at
once. So parts are read here, and files are written here, a tensor at a time.
"""

import ctypes
import functools
import itertools
import json
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from halfstep._checkpoint import boxes
from halfstep._checkpoint.files import MAX_HEADER_BYTES, OpenFile, damaged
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


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


class TensorFile:
    def __init__(self, file: OpenFile) -> None:
        self.path, self._file = file.path, file
        self.entries: dict[str, Entry] = {}
        dtypes, opened = {code: dtype for dtype, code in WEIGHT_CODES.items()}, self._open()
        start = 8 + int.from_bytes(file.read(0, 8), "little")
        for name in opened.offset_keys():  # The format allows no gaps.
            code, shape = (part := opened.get_slice(name)).get_dtype(), part.get_shape()
            if code not in dtypes:
                raise ValueError(f"{name} has the dtype {code}, which halfstep cannot read.")
            size = math.prod(shape) * dtypes[code].itemsize
            self.entries[name], start = Entry(dtypes[code], shape, start, size), start + size

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise damaged(self.path, f"it lacks the tensor {name!r}")
        return self.entries[name]

    def read(self, name: str, dtype: torch.dtype, shape: list[int], box: Box) -> Tensor:
        """A box of an entry, taken to have that dtype and shape."""
        entry, sizes = self.entries[name], boxes.shape(box)
        if (entry.dtype, entry.shape) == (dtype, sizes):
            return self._library.get_tensor(name)
        tensor = torch.empty(sizes, dtype=dtype, device="cpu")
        memory, (starts, length) = bytes_of(tensor), boxes.runs(box, shape)
        for at, start in enumerate(starts):
            run = memory[at * length * dtype.itemsize : (at + 1) * length * dtype.itemsize]
            self._file.read_into(run, entry.start + start * dtype.itemsize)
        return tensor

    @functools.cached_property
    def _library(self) -> Any:
        return self._open()

    def _open(self) -> Any:
        try:
            return safetensors.safe_open(self._file.alias, "pt", backend="pread")
        except safetensors.SafetensorError as error:
            raise damaged(self.path, str(error)) from error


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
        sizes = [file.entry(name).size for file in files]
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
                part = file.read(
                    self.name, self.dtype, boxes.shape(place), boxes.within(common, place)
                )
                if common == box:
                    return part
                tensor[boxes.within(common, box)] = part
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
