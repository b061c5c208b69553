"""A run folder. A checkpoint is written aside, and appears or goes by one atomic rename."""

import contextlib
import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halfstep._checkpoint import manifest
from halfstep._checkpoint.files import Fingerprint, sync_folder, write_file
from halfstep._checkpoint.manifest import Manifest
from halfstep._errors import CheckpointError
from halfstep._text import printable

logger = logging.getLogger("halfstep")

_CHECKPOINT = re.compile(r"checkpoint-([0-9]{6,})-step-[0-9]+")
_LEFTOVER = re.compile(r"\.halfstep-(draft|trash)-[0-9a-f]{16}")
_PATIENCE = 1800
"""How many seconds rank 0 waits for the other ranks' files."""


def checkpoints_in(run: Path) -> list[Path]:
    """The checkpoints of a run folder, in the order of saving, whatever their steps or dates."""
    try:
        found = [path for path in run.iterdir() if _CHECKPOINT.fullmatch(path.name)]
    except FileNotFoundError:
        return []
    return sorted(found, key=lambda path: (_serial(path), path.name))


def find(path: Path) -> list[Path]:
    """What a user means by `path`: a run folder's checkpoints, or that one checkpoint."""
    if found := checkpoints_in(path):
        return found
    return [path] if is_checkpoint(path) else []


def is_checkpoint(path: Path) -> bool:
    """Whether a folder, under any name, holds a checkpoint or the remains of one."""
    present = [os.path.lexists(path / name) for name in (manifest.NAME, *manifest.files_of(0))]
    return sum(present) >= (1 if _CHECKPOINT.fullmatch(path.name) else 2)


def begin(run: Path, step: int) -> tuple[str, str]:
    """Clear what crashed saves left, and open a draft. Returns its name and its final name."""
    if is_checkpoint(run):
        raise CheckpointError(f"{printable(run)} is a checkpoint. Save to the folder above it.")
    created = [folder for folder in (run, *run.parents) if not folder.exists()]
    run.mkdir(parents=True, exist_ok=True)
    for folder in created:
        sync_folder(folder.parent)
    for path in list(run.iterdir()):
        if _LEFTOVER.fullmatch(path.name):
            discard(path)
    serial = max(map(_serial, checkpoints_in(run)), default=0) + 1
    draft = run / f".halfstep-draft-{secrets.token_hex(8)}"
    draft.mkdir()
    return draft.name, f"checkpoint-{serial:06}-step-{step}"


def contribute(
    draft: Path, rank: int, contents: Mapping[str, Iterable[bytes | memoryview]]
) -> None:
    """Write one rank's files, then a receipt for them.

    Ranks report through the folder, because a background thread may not use collectives.
    """
    fingerprints = {name: write_file(draft / name, pieces) for name, pieces in contents.items()}
    unfinished = draft / f"receipt-{rank}.part"
    unfinished.write_text(json.dumps(fingerprints))
    unfinished.rename(draft / f"receipt-{rank}")


def publish(draft: Path, target: Path, world_size: int, about: dict[str, Any]) -> None:
    """Wait for every rank's receipt, seal the draft, and give it its name."""
    fingerprints: dict[str, Fingerprint] = {}
    deadline = time.monotonic() + _PATIENCE
    for rank in range(world_size):
        receipt = draft / f"receipt-{rank}"
        while not receipt.exists():
            # A rank that fails discards the draft, which needs no room on a full disk.
            if not draft.exists() or time.monotonic() > deadline:
                raise CheckpointError(f"Rank {rank} did not finish its files.")
            time.sleep(0.02)
        fingerprints |= json.loads(receipt.read_text())
        receipt.unlink()
    Manifest(world_size, about, fingerprints).write(draft)
    sync_folder(draft)
    draft.rename(target)
    sync_folder(target.parent)


def prune(folder: Path, runs: Collection[str], keep: int, damaged: Collection[Path] = ()) -> None:
    """Delete what is older than those runs' newest `keep` checkpoints, which are not damaged."""
    for path in reversed(checkpoints_in(folder)):
        with contextlib.suppress(CheckpointError, OSError):
            # Only a manifest proves that a folder is ours to delete.
            if (described := Manifest.read(path)).run not in runs:
                continue
            if keep:
                described.check_sizes(path)
                keep -= path not in damaged
            elif path.is_symlink() or set(os.listdir(path)) - {manifest.NAME, *described.files}:
                logger.info("Keeping %s: halfstep did not write all of it.", printable(path))
            else:
                discard(path)


@contextlib.contextmanager
def discarded_on_error(draft: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        vanished = isinstance(error, FileNotFoundError) and not draft.exists()
        discard(draft)
        if vanished:
            raise CheckpointError(
                "The draft is gone: another rank failed, another job saves to this folder, or the "
                "ranks do not share it."
            ) from error
        raise


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash leaves no half checkpoint."""
    trash = folder.with_name(f".halfstep-trash-{secrets.token_hex(8)}")
    try:
        # On a full disk even a rename may fail, and deleting a leftover is what helps.
        with contextlib.suppress(*[OSError] if _LEFTOVER.fullmatch(folder.name) else []):
            folder = folder.rename(trash)
        shutil.rmtree(folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        logger.warning("Could not delete %s: %s", printable(folder), printable(error))


def _serial(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])
