"""Objects that join a job only after the load that had their state, and so would start afresh."""

from typing import Any

from halfstep._checkpoint import generators, optimizers
from halfstep._checkpoint.state import parameter_names
from halfstep._errors import CheckpointError
from halfstep._job import Job
from halfstep._text import printable, some


def saved_kinds(shared: dict[str, Any], local: dict[str, Any]) -> dict[str, object]:
    """By label, enough of each saved object to tell whether a live one is the same."""
    left_out = shared["left_out"]
    loaders = local["loaders"]
    trained = [at for at, flags in enumerate(local["loop"]["trains_on"]) if flags[0]]
    return _labelled(
        model=[
            {*each, *(k for at, k, _ in left_out if at == i)}
            for i, each in enumerate(shared["models"])
        ],
        optimizer=[optimizers.kind_of(each) for each in shared["optimizers"]],
        scheduler=[each["type"] for each in local["schedulers"]],
        average=[True for _ in shared["averages"]],
        loader=[True if trained == [at] else None for at in range(len(loaders))],
    ) | dict.fromkeys(map(repr, local["registered"]), True)


def live_kinds(job: Job) -> dict[str, object]:
    with generators.preserved():  # someone's state_dict may draw
        names, keys = parameter_names(job), [set(model.state_dict()) for model in job.models]
    return _labelled(
        model=keys,
        optimizer=[optimizers.kind_of(optimizers.describe(each, names)) for each in job.optimizers],
        scheduler=[type(each.scheduler).__name__ for each in job.schedulers],
        average=[True for _ in job.loop.engine.averages],
        loader=[True for _ in job.loaders],
    ) | dict.fromkeys(map(repr, job.registered), True)


def refuse(job: Job, unrestored: dict[str, object]) -> None:
    if late := [label for label, kind in live_kinds(job).items() if unrestored.get(label) == kind]:
        raise CheckpointError(
            printable(
                f"The checkpoint has the state of {some(late)}, which came only after rt.load and "
                "would start afresh. Call rt.load after preparing and registering everything. To "
                "take only the weights, call rt.load_weights(model, path) instead."
            )
        )


def _labelled(**lists: list[Any]) -> dict[str, object]:
    pairs = ((f"{name} {at}", kind) for name in lists for at, kind in enumerate(lists[name]))
    return {label: kind for label, kind in pairs if kind is not None}
