"""`save` and `load`, as steps that all ranks take, or fail, together."""

import logging
import secrets
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from halfstep._checkpoint import folders, frozen, latecomers, state
from halfstep._checkpoint.all_ranks import AllRanks, attempt
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.as_prepared import AsPrepared
from halfstep._checkpoint.background import BackgroundSave
from halfstep._checkpoint.opening import with_newest
from halfstep._checkpoint.undo import Undo
from halfstep._errors import CheckpointError, warn
from halfstep._job import Job
from halfstep._text import printable, some

logger = logging.getLogger("halfstep")


class Checkpointer:
    def __init__(
        self, job: Job, as_prepared: AsPrepared, take_in_changes: Callable[[], None]
    ) -> None:
        """`take_in_changes` tells the job of parameters that have begun to train."""
        self._job, self._backend, self._take_in_changes = job, job.backend, take_in_changes
        self.base, self._settings = as_prepared.base, as_prepared.settings
        self._unrestored: dict[str, object] = {}
        """What the latest load had no object for, until the run goes on."""
        self._rank = job.backend.collectives.rank
        self._world_size = job.backend.collectives.world_size
        self._ranks = AllRanks(job.backend.collectives)
        self._pending: BackgroundSave | None = None
        self._damaged: set[Path] = set()
        self._run = secrets.token_hex(8)
        self._resumed: set[str] = set()
        """The runs that this one goes on from, whose checkpoints it may delete like its own."""
        self._told_of_frozen = False

    def save(
        self, directory: Path, keep: int | None, extra: Any, background: bool, with_frozen: bool
    ) -> Path:
        self._job.loop.engine.averages.require_own_weights("rt.save")
        self.refuse_latecomers()
        run = directory.resolve()
        if self._backend.dry_run():
            logger.warning("Nothing is saved to %s: this is a dry run.", printable(directory))
            return directory
        failure = f"Cannot save to {directory}"
        self._ranks.meet("save")
        self.wait()
        self._flush_backward()
        left_out = {} if with_frozen else self._choose_left_out(failure)
        snapshot = self._ranks.everywhere(
            failure, state.capture, self._job, self._settings, extra, left_out
        )
        about = state.describe(self._job)
        about["saved"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
        about["run"], about["resumes"] = self._run, sorted(self._resumed)
        own = {self._run, *self._resumed}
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
                    folders.prune(run, own, keep, self._damaged)

        if background:
            failure = f"The background save to {directory} failed"
            self._pending = BackgroundSave([write, publish], failure)
        else:
            self._ranks.everywhere(failure, write)
            self._ranks.everywhere(failure, publish)
        return directory / name

    def refuse_latecomers(self) -> None:
        """Call it before the run goes on."""
        if self._unrestored:
            latecomers.refuse(self._job, self._unrestored)
            self._unrestored = {}

    def wait(self) -> None:
        """Block until a background save is on the disk, and raise its error on every rank."""
        if (pending := self._pending) is not None:
            outcome = attempt(pending.join)
            self._pending = None
            self._ranks.agree(pending.failure, outcome)

    def load(self, directory: Path, missing_ok: bool) -> Any:
        self._job.loop.engine.averages.require_own_weights("rt.load")
        self._ranks.meet("load")
        self.wait()
        extra = with_newest(self._ranks, directory.resolve(), self._restore, self._damaged)
        if extra is None and not missing_ok:
            raise CheckpointError(
                f"There is no checkpoint in {printable(directory)}. "
                "Pass missing_ok=True to start afresh in that case."
            )
        return extra

    def _restore(self, archive: Archive) -> Any:
        job, name = self._job, archive.folder.name
        restoration = self._ranks.everywhere(f"Cannot load {name}", state.Restoration, job, archive)
        failure = f"{archive.folder} does not fit this job"
        seeds = self._ranks.gather(torch.initial_seed())
        with Undo() as undo:
            self._ranks.everywhere(failure, restoration.repeat_changes, undo)
            self._take_in_changes()
            self._ranks.everywhere(failure, restoration.check)
            self.base.require(
                self._ranks, failure, frozen.parameters_of(job.models), restoration.left_out
            )
            saved = self._ranks.everywhere(
                failure, latecomers.saved_kinds, restoration.shared, restoration.local
            )
            outcome = attempt(restoration.apply, undo, seeds[self._rank] == seeds[0])
            extra = self._ranks.agree(failure, outcome)
            differences = self._ranks.everywhere(failure, restoration.unrestored_settings)
        live = latecomers.live_kinds(job)
        self._unrestored = {label: kind for label, kind in saved.items() if label not in live}
        if self._unrestored:  # It holds more than this job has taken over, and so must stay.
            self._run, self._resumed = secrets.token_hex(8), set()
        else:
            self._resumed |= archive.manifest.lineage
        if self._rank == 0:
            for note in restoration.notes:
                logger.warning(printable(f"Loading {name}: {note}."))
        if differences:
            message = (
                f"This job is set otherwise than the saved run was: {some(differences, 5)}. "
                "To go on as that run would have, make the same settings before rt.load."
            )
            warn(printable(message))
        return extra

    def _choose_left_out(self, failure: str) -> dict[frozen.ModelKey, Any]:
        candidates = self._ranks.everywhere(failure, frozen.candidates, self._job.models)
        terms = self._ranks.everywhere(failure, self.base.unchanged_terms, candidates)
        left_out = frozen.records(candidates, self._ranks.gather(terms), self._rank)
        kept = [f"{key} of model {at}" for at, key in candidates if (at, key) not in left_out]
        if kept and self._rank == 0 and not self._told_of_frozen:
            self._told_of_frozen = True
            note = "These frozen parameters are saved all the same, as the run has given them"
            logger.warning(printable(f"{note} their values: {some(kept, 5)}."))
        return left_out

    def _flush_backward(self) -> None:
        """A step leaves nothing queued, and to cut a graph of the user's would compile anew."""
        if any(s.window.reached and not s.awaits_zero_grad for s in self._job.loop.steppers):
            self._backend.flush()
