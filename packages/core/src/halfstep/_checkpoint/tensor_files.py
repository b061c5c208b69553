"""Streams tensors to and from safetensors files.

The safetensors library wants every tensor on the CPU at once to write, and maps the whole file to
read. Going tensor by tensor needs no such memory, and lets the bytes be hashed as they pass.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep._checkpoint.files import MAX_HEADER_BYTES, damaged, parse_object, size_of
from halfstep._errors import CheckpointError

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

    def __init__(
        self,
        files: Sequence[TensorFile],
        name: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        on_device: bool,
    ) -> None:
        self._files, self.name, self.dtype, self.on_device = files, name, dtype, on_device
        self.shape = torch.Size(shape)
        if str(dtype).startswith(("torch.qint", "torch.quint")):
            raise damaged(files[0].path, f"the tensor {name!r} claims to be quantized")
        held = sum(file.size(name) for file in files)
        if min(shape, default=0) < 0 or held != math.prod(shape) * dtype.itemsize:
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


def _bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy of it."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
