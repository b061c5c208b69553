"""`save`, `load`, `export` and `load_weights`, as steps that all ranks take, or fail, together."""

import logging
import numbers
import os
import warnings
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep._checkpoint import export, folders, frozen, generators, models, state
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.background import BackgroundSave
from halfstep._checkpoint.files import DamagedError
from halfstep._checkpoint.filling import Filling
from halfstep._checkpoint.job import Job
from halfstep._checkpoint.manifest import Manifest
from halfstep._checkpoint.together import Together, attempt
from halfstep._checkpoint.undo import Undo
from halfstep._errors import CheckpointError, warn
from halfstep._text import printable

PathLike = str | os.PathLike[str]
logger = logging.getLogger("halfstep")


class Checkpointer:
    def __init__(self, job: Job, take_in_changes: Callable[[], None]) -> None:
        """`take_in_changes` tells the job of parameters that have begun to train."""
        self._job, self._backend, self._take_in_changes = job, job.backend, take_in_changes
        self._rank = job.backend.collectives.rank
        self._world_size = job.backend.collectives.world_size
        self._ranks = Together(job.backend.collectives)
        self._pending: BackgroundSave | None = None
        self._damaged: set[Path] = set()
        self._told_of_frozen = False

    def save(
        self,
        directory: PathLike,
        keep: int | None = None,
        extra: Any = None,
        background: bool = False,
        with_frozen: bool = True,
    ) -> Path:
        self._job.loop.engine.require_own_weights("rt.save")
        _check_keep(keep)
        _check_flag("frozen", with_frozen)
        run = Path(directory).resolve()
        if self._backend.dry_run():
            logger.warning("Nothing is saved to %s: this is a dry run.", printable(directory))
            return Path(directory)
        failure = f"Cannot save to {directory}"
        self._ranks.meet("save")
        self.wait()
        self._flush_backward()
        left_out = {} if with_frozen else self._choose_left_out(failure)
        snapshot = self._ranks.everywhere(failure, state.capture, self._job, extra, left_out)
        about = state.describe(self._job)
        about["saved"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
        if background:
            self._ranks.everywhere(failure, snapshot.detach)
        draft_name, name = self._ranks.on_main(failure, folders.begin, run, about["step"])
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
            self._ranks.everywhere(failure, write)
            self._ranks.everywhere(failure, publish)
        return Path(directory) / name

    def wait(self) -> None:
        """Block until a background save is on the disk, and raise its error on every rank."""
        if (pending := self._pending) is not None:
            outcome = attempt(pending.join)
            self._pending = None
            self._ranks.agree(pending.failure, outcome)

    def load(self, directory: PathLike, missing_ok: bool = False) -> Any:
        self._job.loop.engine.require_own_weights("rt.load")
        path = Path(directory).resolve()
        self._ranks.meet("load")
        self.wait()
        found = self._ranks.on_main(f"Cannot read {directory}", folders.find, path)
        if not found and missing_ok:
            return None
        if not found:
            raise CheckpointError(
                f"There is no checkpoint in {printable(directory)}. "
                "Pass missing_ok=True to start afresh in that case."
            )
        restoration = self._open_newest(found)
        failure = f"{restoration.archive.folder} does not fit this job"
        seeds = self._ranks.gather(torch.initial_seed())
        with Undo() as undo:
            self._ranks.everywhere(failure, restoration.repeat_changes, undo)
            self._take_in_changes()
            self._ranks.everywhere(failure, restoration.check)
            self._check_base(failure, restoration.left_out)
            outcome = attempt(restoration.apply, undo, seeds[self._rank] == seeds[0])
            extra = self._ranks.agree(failure, outcome)
            differences = self._ranks.everywhere(failure, restoration.unrestored_settings)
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

    def export(self, module: nn.Module, path: PathLike, dtype: object = None) -> None:
        _check_model("export", module)
        target, dtype = Path(path), export.parse_dtype(dtype)
        if self._backend.dry_run():
            logger.warning("Nothing is exported to %s: this is a dry run.", printable(path))
            return
        self._ranks.meet("export")
        with generators.preserved():
            averages = self._job.loop.engine.applied_averages()
            export.write_file(
                self._ranks, f"Cannot export to {path}", module, target, dtype, averages
            )

    def load_weights(self, module: nn.Module, path: PathLike, strict: bool) -> list[str]:
        _check_model("load_weights", module)
        _check_flag("strict", strict)
        self._job.loop.engine.require_own_weights("rt.load_weights")
        source, failure = Path(path), f"Cannot load weights from {path}"
        self._ranks.meet("load_weights")
        with generators.preserved():
            filling = self._ranks.everywhere(failure, Filling, module, source, strict)
        self._ranks.everywhere(failure, filling.apply, self._backend.lazy)
        self._backend.flush()  # or the copies would become part of the first step's graph
        self._job.base.note(filling.sources, again=True)
        for names, note in (
            (filling.unfilled, "these keep the model's own values"),
            (filling.unused, "the model has no place for these"),
        ):
            if names and self._rank == 0:
                logger.warning(printable(f"Loading {path}: {note}: {models.some(names)}."))
        return filling.unfilled

    def _choose_left_out(self, failure: str) -> dict[frozen.Place, Any]:
        candidates = self._ranks.everywhere(failure, frozen.candidates, self._job.models)
        terms = self._ranks.everywhere(failure, self._job.base.unchanged_terms, candidates)
        left_out = frozen.records(candidates, self._ranks.gather(terms), self._rank)
        kept = [f"{key} of model {at}" for at, key in candidates if (at, key) not in left_out]
        if kept and self._rank == 0 and not self._told_of_frozen:
            self._told_of_frozen = True
            note = "These frozen parameters are saved all the same, as the run has given them"
            logger.warning(printable(f"{note} their values: {models.some(kept, 5)}."))
        return left_out

    def _check_base(self, failure: str, saved: dict[frozen.Place, Any]) -> None:
        if saved:
            live = {
                at: p for at, p in frozen.parameters_of(self._job.models).items() if at in saved
            }
            terms = self._ranks.everywhere(failure, self._job.base.terms, live)
            records = frozen.records(live, self._ranks.gather(terms), self._rank)
            self._ranks.everywhere(failure, frozen.check, saved, records)

    def _open_newest(self, found: list[Path]) -> state.Restoration:
        def open_whole(folder: Path) -> state.Restoration:
            manifest = Manifest.read(folder)
            manifest.verify(folder, self._rank, self._world_size)
            return state.Restoration(self._job, Archive(folder, manifest))

        problems = []
        for folder in reversed(found):
            try:
                restoration = self._ranks.everywhere(
                    f"Cannot load {folder.name}", open_whole, folder
                )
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


def _check_model(call: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{call} takes a model and then a path, not {type(module).__name__}.")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def _check_keep(keep: object) -> None:
    if keep is None:
        return
    if isinstance(keep, bool) or not isinstance(keep, numbers.Integral):
        raise TypeError(f"keep must be a whole number, or None to keep all, not {keep!r}.")
    if keep < 1:
        raise ValueError(f"keep must be at least 1, or None to keep all, not {keep!r}.")
