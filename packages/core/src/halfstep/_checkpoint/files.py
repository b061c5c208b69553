"""Durable, hashed files, and JSON within the format's limits."""

import json
import os
import stat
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


def check_size(path: Path, expected: Fingerprint) -> None:
    if (size := size_of(path)) != expected["bytes"]:
        raise damaged(path, f"it has {size} bytes, not {expected['bytes']}")


def check_file(path: Path, expected: Fingerprint) -> None:
    check_size(path, expected)
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        try:
            while block := file.read(_BLOCK):
                digest.update(block)
        except OSError as error:
            raise damaged(path, f"it cannot be read ({error})") from error
    if digest.hexdigest() != expected["xxh128"]:
        raise damaged(path, "its hash differs from the manifest's")


def read_limited(path: Path, limit: int) -> bytes:
    if size_of(path) > limit:
        raise damaged(path, f"it is over the limit of {limit} bytes")
    return path.read_bytes()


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
