"""`export` and `load_weights`, as steps that all ranks take, or fail, together."""

import logging
from pathlib import Path

from torch import Tensor, nn

from halfstep._checkpoint import folders, generators
from halfstep._checkpoint.all_ranks import AllRanks
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.frozen import FrozenBase
from halfstep._checkpoint.opening import with_newest
from halfstep._job import Job
from halfstep._text import printable, some
from halfstep._weights import writing
from halfstep._weights.filling import Filling
from halfstep._weights.saved import Saved, models_in

logger = logging.getLogger("halfstep")


def export(job: Job, module: nn.Module, path: Path, dtype: object) -> None:
    _check_model("export", module)
    ranks, dtype = AllRanks(job.backend.collectives), writing.parse_dtype(dtype)
    if job.backend.dry_run():
        logger.warning("Nothing is exported to %s: this is a dry run.", printable(path))
        return
    ranks.meet("export")
    with generators.preserved():
        averages = job.loop.engine.averages.applied()
        writing.write_file(ranks, f"Cannot export to {path}", module, path, dtype, averages)


def load_weights(
    job: Job, base: FrozenBase, module: nn.Module, path: Path, strict: bool
) -> list[str]:
    _check_model("load_weights", module)
    job.loop.engine.averages.require_own_weights("rt.load_weights")
    ranks, failure = AllRanks(job.backend.collectives), f"Cannot load weights from {path}"
    ranks.meet("load_weights")

    def fill(source: Path | Saved) -> Filling:
        with generators.preserved():
            filling = ranks.everywhere(failure, Filling, module, source, strict)
        ranks.everywhere(failure, filling.apply, job.backend.lazy)
        return filling

    def from_checkpoint(archive: Archive) -> Filling:
        saved = ranks.everywhere(failure, _saved_as, job, module, archive)
        own = {(0, key): p for key, p in module.state_dict(keep_vars=True).items()}
        base.require(ranks, failure, own, {(0, key): r for key, r in saved.left_out.items()})
        return fill(saved)

    # A folder that has both means its weight files, as a run folder that was exported to does.
    is_run = ranks.on_main(failure, _has_only_checkpoints, path)
    filling = (with_newest(ranks, path, from_checkpoint, set()) if is_run else None) or fill(path)
    job.backend.flush()  # or the copies would become part of the first step's graph
    base.note(filling.sources, again=True)
    for names, note in (
        (filling.unfilled, "these keep the model's own values"),
        (filling.unused, "the model has no place for these"),
    ):
        if names and ranks.rank == 0:
            logger.warning(printable(f"Loading {path}: {note}: {some(names)}."))
    return filling.unfilled


def _has_only_checkpoints(path: Path) -> bool:
    return path.is_dir() and (folders.is_checkpoint(path) or not any(path.glob("*.safetensors")))


def _saved_as(job: Job, module: nn.Module, archive: Archive) -> Saved:
    """The model that has its shapes. Among several, its place in the order of preparation."""
    saved, state = models_in(archive), module.state_dict().items()
    shapes = {
        k: list(v.shape)
        for k, v in state
        if isinstance(v, Tensor) and not k.endswith("_extra_state")
    }
    alike = [at for at, each in enumerate(saved) if each.shapes == shapes] or range(len(saved))
    if len(alike) > 1:
        alike = [at for at in alike if job.models[at : at + 1] == [module]]
    if not alike:
        raise ValueError(
            "Several of its models could be meant. Prepare the models in the saved run's order, or "
            "write the one that you want with `halfstep export --model N`."
        )
    return saved[alike[0]]


def _check_model(call: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{call} takes a model and then a path, not {type(module).__name__}.")
