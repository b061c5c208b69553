"""`save`, `load` and `export`, as steps that all ranks take, or fail, together."""

import logging
import numbers
import os
import warnings
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from halfstep._checkpoint import export, folders, generators, models, state
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.background import BackgroundSave
from halfstep._checkpoint.files import DamagedError
from halfstep._checkpoint.job import Job
from halfstep._checkpoint.manifest import Manifest
from halfstep._checkpoint.undo import Undo
from halfstep._errors import CheckpointError, warn
from halfstep._ranks.exchange import exchange
from halfstep._ranks.operations import gather_objects
from halfstep._text import printable

T = TypeVar("T")
PathLike = str | os.PathLike[str]
logger = logging.getLogger("halfstep")


class Checkpointer:
    def __init__(self, job: Job, take_in_changes: Callable[[], None]) -> None:
        """`take_in_changes` tells the job of parameters that have begun to train."""
        self._job, self._backend, self._take_in_changes = job, job.backend, take_in_changes
        self._rank = job.backend.collectives.rank
        self._world_size = job.backend.collectives.world_size
        self._pending: BackgroundSave | None = None
        self._damaged: set[Path] = set()

    def save(
        self,
        directory: PathLike,
        keep: int | None = None,
        extra: Any = None,
        background: bool = False,
    ) -> Path:
        _check_keep(keep)
        run = Path(directory).resolve()
        if self._backend.dry_run():
            logger.warning("Nothing is saved to %s: this is a dry run.", printable(directory))
            return Path(directory)
        failure = f"Cannot save to {directory}"
        self._meet("save")
        self.wait()
        self._flush_backward()
        snapshot = self._everywhere(failure, state.capture, self._job, extra)
        about = state.describe(self._job)
        about["saved"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
        if background:
            self._everywhere(failure, snapshot.detach)
        draft_name, name = self._on_main(failure, folders.begin, run, about["step"])
        draft = run / draft_name

        def write() -> None:
            with folders.discarded_on_error(draft):
                folders.contribute(draft, self._rank, snapshot.contents())

        def publish() -> None:
            if self._rank == 0:
                with folders.discarded_on_error(draft):
                    folders.publish(draft, run / name, self._world_size, about)
                if keep is not None:
                    folders.prune(run, keep, self._damaged)

        if background:
            failure = f"The background save to {directory} failed"
            self._pending = BackgroundSave([write, publish], failure)
        else:
            self._everywhere(failure, write)
            self._everywhere(failure, publish)
        return Path(directory) / name

    def wait(self) -> None:
        """Block until a background save is on the disk, and raise its error on every rank."""
        if (pending := self._pending) is not None:
            outcome = _attempt(pending.join)
            self._pending = None
            self._agree(pending.failure, outcome)

    def load(self, directory: PathLike, missing_ok: bool = False) -> Any:
        path = Path(directory).resolve()
        self._meet("load")
        self.wait()
        found = self._on_main(f"Cannot read {directory}", folders.find, path)
        if not found and missing_ok:
            return None
        if not found:
            raise CheckpointError(
                f"There is no checkpoint in {printable(directory)}. "
                "Pass missing_ok=True to start afresh in that case."
            )
        restoration = self._open_newest(found)
        failure = f"{restoration.archive.folder} does not fit this job"
        seeds = self._gather(torch.initial_seed())
        with Undo() as undo:
            self._everywhere(failure, restoration.repeat_changes, undo)
            self._take_in_changes()
            self._everywhere(failure, restoration.check)
            outcome = _attempt(restoration.apply, undo, seeds[self._rank] == seeds[0])
            extra = self._agree(failure, outcome)
            differences = self._everywhere(failure, restoration.unrestored_settings)
        if self._rank == 0:
            for note in restoration.notes:
                logger.warning(printable(f"Loading {restoration.archive.folder.name}: {note}."))
        if differences:
            message = (
                f"This job is set otherwise than the saved run was: {models.some(differences, 5)}. "
                "To go on as that run would have, make the same settings before rt.load."
            )
            warn(printable(message))
        return extra

    def export(self, module: nn.Module, path: PathLike) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"export takes a model and then a path, not {type(module).__name__}.")
        target, failure = Path(path), f"Cannot export to {path}"
        if self._backend.dry_run():
            logger.warning("Nothing is exported to %s: this is a dry run.", printable(path))
            return
        self._meet("export")
        with generators.preserved():
            weights = self._everywhere(failure, export.gather_weights, module, self._rank == 0)
        self._on_main(failure, export.write_weights, weights, target)

    def _open_newest(self, found: list[Path]) -> state.Restoration:
        def open_whole(folder: Path) -> state.Restoration:
            manifest = Manifest.read(folder)
            manifest.verify(folder, self._rank, self._world_size)
            return state.Restoration(self._job, Archive(folder, manifest))

        problems = []
        for folder in reversed(found):
            try:
                restoration = self._everywhere(f"Cannot load {folder.name}", open_whole, folder)
            except DamagedError as error:
                problems.append(str(error))
                self._damaged.add(folder)
                continue
            if problems:
                message = f"{' '.join(problems)} Falling back to {printable(folder)}."
                warnings.warn(message, stacklevel=4)
            return restoration
        raise CheckpointError(f"No whole checkpoint is left. {' '.join(problems)}")

    def _flush_backward(self) -> None:
        """A step leaves nothing queued, and to cut a graph of the user's would compile anew."""
        if any(s.window.reached and not s.awaits_zero_grad for s in self._job.loop.steppers):
            self._backend.flush()

    def _meet(self, call: str) -> None:
        """Raise if some rank is in another call."""
        exchange(self._backend.collectives, call, None)

    def _everywhere(self, failure: str, action: Callable[..., T], *args: Any) -> T:
        """Run `action` on every rank. If it fails on one, raise on all."""
        return self._agree(failure, _attempt(action, *args))

    def _on_main(self, failure: str, action: Callable[..., T], *args: Any) -> T:
        """Run `action` on rank 0, and give its result or its error to all."""
        result = self._everywhere(failure, lambda: action(*args) if self._rank == 0 else None)
        return self._gather(result)[0]

    def _agree(self, failure: str, outcome: tuple[Any, Exception | None]) -> Any:
        result, error = outcome
        reports = self._gather(error and (isinstance(error, DamagedError), _explain(error)))
        failed = {rank: report for rank, report in enumerate(reports) if report}
        if not failed:
            return result
        reasons: dict[str, int] = {}
        for rank, (_, reason) in failed.items():
            reasons.setdefault(reason, rank)
        common = len(failed) == len(reports) and len(reasons) == 1
        text = " ".join(why + f" (rank {rank})" * (not common) for why, rank in reasons.items())
        kind = DamagedError if all(damage for damage, _ in failed.values()) else CheckpointError
        raise kind(printable(f"{failure}: {text}")) from error

    def _gather(self, value: Any) -> list[Any]:
        return gather_objects(self._backend.collectives, value)


def _attempt(action: Callable[..., Any], *args: Any) -> tuple[Any, Exception | None]:
    try:
        return action(*args), None
    except Exception as error:
        return None, error


def _explain(error: Exception) -> str:
    spoken = isinstance(error, (CheckpointError, OSError, ValueError))
    return str(error) if spoken else f"{type(error).__name__}: {error}"


def _check_keep(keep: object) -> None:
    if keep is None:
        return
    if isinstance(keep, bool) or not isinstance(keep, numbers.Integral):
        raise TypeError(f"keep must be a whole number, or None to keep all, not {keep!r}.")
    if keep < 1:
        raise ValueError(f"keep must be at least 1, or None to keep all, not {keep!r}.")
