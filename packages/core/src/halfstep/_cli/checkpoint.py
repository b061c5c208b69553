"""List, describe and verify checkpoints."""

import argparse

from halfstep._arguments import local_path
from halfstep._checkpoint import folders
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.files import DamagedError
from halfstep._checkpoint.manifest import Manifest
from halfstep._errors import CheckpointError
from halfstep._text import printable, table

_COLUMNS = ("step", "saved", "backend", "precision")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a run folder, or one checkpoint in it")
    parser.add_argument(
        "--quick", action="store_true", help="check the sizes of files, but not their hashes"
    )


def run(args: argparse.Namespace) -> int:
    found = folders.find(local_path(args.directory))
    if not found:
        raise CheckpointError(f"There is no checkpoint in {printable(args.directory)}.")
    rows: list[list[object]] = [["checkpoint", *_COLUMNS, "ranks", "size", "status"]]
    problems = []
    newest = None
    for folder in found:
        details: list[object] = ["?"] * (len(_COLUMNS) + 2)
        try:
            manifest = Manifest.read(folder)
            details = [_brief(manifest.about.get(column, "?"), 60) for column in _COLUMNS]
            details += [manifest.world_size, "?"]
            manifest.check_sizes(folder)
            details[-1] = f"{sum(file['bytes'] for file in manifest.files.values()) / 1e6:,.2f} MB"
            status = "sizes ok"
            if not args.quick:
                (archive := Archive(folder)).verify()
                archive.shared()
                for rank in range(manifest.world_size):
                    archive.local(rank)
                status = "ok"
            newest = folder, manifest
        except (CheckpointError, OSError) as error:
            if not folder.exists():  # its run has deleted it meanwhile
                continue
            problems.append(error)
            status = "damaged" if isinstance(error, DamagedError) else "unreadable"
        rows.append([folder.resolve().name, *details, status])
    print(table(rows))
    if newest:
        folder, manifest = newest
        print(f"\n{printable(folder.resolve().name)} holds:")
        about = [item for item in manifest.about.items() if item[0] not in _COLUMNS]
        print(table(("", _brief(key, 60), _brief(text, 2000)) for key, text in about[:100]))
    for problem in problems:
        print(f"\n{printable(problem)}")
    return 1 if problems else 0


def _brief(value: object, limit: int) -> str:
    """A table pads every row to its widest cell."""
    text = str(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
