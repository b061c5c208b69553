"""Finds the newest checkpoint that is whole, while its run may be saving and deleting others."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from halfstep._checkpoint import folders
from halfstep._checkpoint.all_ranks import AllRanks
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.files import DamagedError
from halfstep._errors import CheckpointError, warn
from halfstep._text import printable

T = TypeVar("T")


def with_newest(
    ranks: AllRanks, path: Path, use: Callable[[Archive], T], damaged: set[Path]
) -> T | None:
    """None if there is no checkpoint. `damaged` gains those that were passed over."""

    def verified(folder: Path) -> Archive:
        archive = Archive(folder)
        archive.verify(ranks.rank, ranks.world_size)
        return archive

    problems: dict[Path, str] = {}
    while found := ranks.on_main(f"Cannot read {path}", folders.find, path):
        if not (left := [folder for folder in found if folder not in problems]):
            raise CheckpointError(f"No whole checkpoint is left. {' '.join(problems.values())}")
        try:
            result = use(ranks.everywhere(f"Cannot load {left[-1].name}", verified, left[-1]))
        except CheckpointError as error:
            if left[-1] not in ranks.on_main(f"Cannot read {path}", folders.find, path):
                continue  # It was deleted meanwhile, so there is a newer one.
            if not isinstance(error, DamagedError):
                raise
            problems[left[-1]] = str(error)
            damaged.add(left[-1])
            continue
        if problems:
            warn(f"{' '.join(problems.values())} Falling back to {printable(left[-1])}.")
        return result
    return None
