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

from halfstep._checkpoint.files import MAX_HEADER_BYTES, damaged, parse_object, size_of
from halfstep._errors import CheckpointError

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


def serialize(
    tensors: Mapping[str, Tensor], codes: Mapping[torch.dtype, str] = DTYPE_CODES
) -> Iterator[bytes | memoryview]:
    """The pieces of a safetensors file. Tensors leave their device one at a time."""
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
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield _bytes_of(tensors[name].detach().cpu().resolve_conj().resolve_neg().contiguous())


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

    def read_into(self, buffer: memoryview, name: str, skip: int) -> None:
        with self.path.open("rb") as file:
            file.seek(self._spans[name].start + skip)
            if file.readinto(buffer) != len(buffer):
                raise damaged(self.path, "it shrank while it was read")


class Stored:
    """A tensor that is still on the disk: the entries `name` of `files`, joined row after row."""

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
    ) -> None:
        self.name, self.dtype, self.on_device = name, dtype, on_device
        self.shape = checked_shape(shape)
        if str(dtype).startswith(("torch.qint", "torch.quint")):
            raise damaged(files[0].path, f"the tensor {name!r} claims to be quantized")
        self._files = [file for file in files if file.size(name)]
        if sum(file.size(name) for file in self._files) != math.prod(shape) * dtype.itemsize:
            raise damaged(files[0].path, f"the tensor {name!r} has the wrong size")

    def read(self, rows: range | None = None) -> Tensor:
        shape, skip = self.shape, 0
        if rows is not None:
            shape = torch.Size([len(rows), *shape[1:]])
            skip = rows.start * shape[1:].numel() * self.dtype.itemsize
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        unfilled = _bytes_of(tensor)
        for file in self._files:
            count = min(file.size(self.name) - skip, len(unfilled))
            if count > 0:
                file.read_into(unfilled[:count], self.name, skip)
                unfilled = unfilled[count:]
            skip = max(skip - file.size(self.name), 0)
        return tensor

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


def _bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy of it.

    `Tensor.numpy` would forbid the tensor ever to be resized, which observers and sparse gradients
    rely on.
    """
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B") if tensor.nbytes else memoryview(b"")
