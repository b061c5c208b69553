"""The manifest: what a checkpoint is, and the size and hash of each of its files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from halfstep._checkpoint import files
from halfstep._checkpoint.files import Fingerprint, damaged
from halfstep._errors import CheckpointError
from halfstep._text import printable

NAME = "manifest.json"
FORMAT = "halfstep-checkpoint"
VERSION = 2
_BLANK = "0" * 32


def files_of(rank: int) -> tuple[str, str]:
    """The names of a rank's state file and tensor file."""
    return f"rank-{rank}.json", f"rank-{rank}.safetensors"


@dataclass(frozen=True)
class Manifest:
    world_size: int
    about: dict[str, Any]
    """For people to read: the step, the time, the backend. `run` and `resumes` serve `keep`."""
    files: Mapping[str, Fingerprint]
    version: int = VERSION

    @property
    def run(self) -> str:
        """Equal for the checkpoints that one job has saved."""
        return str(self.about.get("run", self.about.get("models")))

    @property
    def lineage(self) -> set[str]:
        """Its run, and those that led to it through resumes."""
        earlier = self.about.get("resumes")
        return {self.run, *map(str, earlier if isinstance(earlier, list) else ())}

    def write(self, folder: Path) -> None:
        head = {"format": FORMAT, "version": VERSION, "xxh128": _BLANK}
        text = json.dumps(head | vars(self), indent=1) + "\n"
        sealed = text.replace(_BLANK, xxhash.xxh3_128_hexdigest(text.encode()), 1)
        files.write_file(folder / NAME, [sealed.encode()])

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        text = files.OpenFile(path).read_all(files.MAX_MANIFEST_BYTES)
        document = files.parse_object(text, path)
        if document.get("format") != FORMAT:
            raise damaged(path, "it is not the manifest of a halfstep checkpoint")
        seal, version = ascii(document.get("xxh128"))[1:-1], document.get("version")
        is_sealed = seal == xxhash.xxh3_128_hexdigest(
            text.replace(seal.encode(), _BLANK.encode(), 1)
        )
        # A later version may seal itself under another name.
        if type(version) is int and version > VERSION and (is_sealed or "xxh128" not in document):
            raise CheckpointError(
                f"{printable(path)} has format version {version}, which is newer than this "
                f"halfstep can read (version {VERSION}). Upgrade halfstep."
            )
        if not is_sealed:
            raise damaged(path, "its hash differs from the one it states")
        match document:
            case {
                "version": 1 | 2 as known,
                "world_size": int(size),
                "about": dict(),
                "files": dict(listed),
            }:
                manifest = cls(size, document["about"], listed, known)
            case _:
                raise damaged(path, "a field is missing or has the wrong type")
        # The names follow from the world size, so none can point outside the folder.
        expected = (name for rank in range(size) for name in files_of(rank))
        if size < 1 or len(listed) != 2 * size or set(listed) != set(expected):
            raise damaged(path, "it must list each rank's two files, and nothing else")
        for name, entry in listed.items():
            if not isinstance(entry, dict) or not {"bytes", "xxh128"} <= entry.keys():
                raise damaged(path, f"it lacks the size or hash of {name}")
        return manifest

    def check_sizes(self, folder: Path) -> None:
        for name, expected in self.files.items():
            files.check_size(folder / name, files.size_of(folder / name), expected)
