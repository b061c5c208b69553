"""Durable, hashed files, and JSON within the format's limits."""

import json
import os
import stat
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from halfstep._errors import CheckpointError
from halfstep._text import printable

MAX_MANIFEST_BYTES = 16 << 20
MAX_STATE_BYTES = 256 << 20
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_NESTING = 100
_BLOCK = 1 << 20  # still in the CPU's cache when it is hashed


class DamagedError(CheckpointError):
    """A file is not what was written. An older checkpoint may still serve."""


def damaged(path: Path, problem: str) -> DamagedError:
    return DamagedError(printable(f"{path} is damaged: {problem}."))


class Fingerprint(TypedDict):
    bytes: int
    xxh128: str


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> Fingerprint:
    """Create a file, and return once it is on the disk."""
    digest = xxhash.xxh3_128()
    # Unbuffered, or a loader's worker that forks meanwhile could write the buffer a second time.
    with path.open("xb", buffering=0) as file:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                count = file.write(rest[:_BLOCK])
                digest.update(rest[:count])
                rest = rest[count:]
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "xxh128": digest.hexdigest()}


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on the disk. Windows has no way to ask for that."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def size_of(path: Path) -> int:
    """The size of a regular file. A link could lead outside, and a pipe could block for ever."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        raise damaged(path, "it is missing") from None
    if not stat.S_ISREG(status.st_mode):
        raise damaged(path, "it is not a regular file")
    return status.st_size


def check_size(path: Path, size: int, expected: Fingerprint) -> None:
    if size != expected["bytes"]:
        raise damaged(path, f"it has {size} bytes, not {expected['bytes']}")


class OpenFile:
    """It keeps its contents, even if another process deletes or replaces the file."""

    def __init__(self, path: Path) -> None:
        size_of(path)
        self.path, self._file = path, path.open("rb", buffering=0)
        self.close = weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size
        self.alias = f"/dev/fd/{self._file.fileno()}" if os.name == "posix" else str(path)
        """A path that leads to these same contents."""

    def read_into(self, memory: memoryview, start: int) -> None:
        self._file.seek(start)
        while memory:
            if not (count := self._file.readinto(memory)):
                raise damaged(self.path, "it is shorter than it should be")
            memory = memory[count:]

    def read(self, start: int, count: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(count)), start)
        return data

    def read_all(self, limit: int) -> bytes:
        if self.size > limit:
            raise damaged(self.path, f"it is over the limit of {limit} bytes")
        return bytes(self.read(0, self.size))

    def check(self, expected: Fingerprint) -> None:
        check_size(self.path, self.size, expected)
        digest = xxhash.xxh3_128()
        try:
            for start in range(0, self.size, _BLOCK):
                digest.update(self.read(start, min(_BLOCK, self.size - start)))
        except OSError as error:
            raise damaged(self.path, f"it cannot be read ({error})") from error
        if digest.hexdigest() != expected["xxh128"]:
            raise damaged(self.path, "its hash differs from the manifest's")


def parse_object(text: bytes, path: Path) -> dict[str, Any]:
    try:
        document = json.loads(text.decode())
    except ValueError as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    except RecursionError:
        raise damaged(path, f"it nests deeper than {MAX_NESTING} levels") from None
    if not isinstance(document, dict):
        raise damaged(path, "it is not a JSON object")
    if too_deep(document):
        raise damaged(path, f"it nests deeper than {MAX_NESTING} levels")
    return document


def too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for some in children for child in some if isinstance(child, (dict, list))]
    return bool(level)
