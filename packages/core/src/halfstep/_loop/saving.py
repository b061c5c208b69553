"""Where the loop stands on one rank, and the engine's state under it."""

from collections.abc import Callable, Mapping
from typing import Any

from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.clips import Clip
from halfstep._step import saving
from halfstep._step.saving import Saved


def capture(loop: LoopAdapter) -> dict[str, Any]:
    unstepped = any(s.window.reached and not s.awaits_zero_grad for s in loop.steppers)
    if loop.engine.torn or (loop.cut_short and unstepped):
        raise ValueError(
            "The run was interrupted in the middle of an update, which no checkpoint can go on "
            "from. Resume from the last one. To stop at any time, note the signal in a handler, "
            "and save at the end of the loop's body."
        )
    places = {
        parameter: [index, at]
        for index, stepper in enumerate(loop.steppers)
        for at, parameter in enumerate(stepper.window.parameters())
    }

    def listed(clips: list[Clip]) -> list[dict[str, Any]]:
        return [
            clip._asdict() | {"parameters": sorted(places[p] for p in clip.parameters & {*places})}
            for clip in clips
        ]

    return {
        "accumulate": loop.accumulate,
        "first_accumulate": loop.first_accumulate,
        "optimizers": [
            stepper.state_dict()
            | {"clips": listed(stepper.clips), "usual_clips": listed(stepper.usual_clips)}
            for stepper in loop.steppers
        ],
        "trains_on": [[each.trains, each.ahead, each.skips] for each in loop.draws.sources],
    }


def restore(loop: LoopAdapter, own_state: Mapping[str, Any], saved: Saved) -> list[str]:
    """`own_state` is this stream's, or the first if their number changed. Returns what was lost."""
    steppers, same_streams = loop.steppers, saved.streams == loop.engine.streams.world_size
    state = saved.read(own_state, loop.engine.backend.device)
    # What the run set on its way holds, unless this job was made with another value.
    set_on_its_way = state["accumulate"] != state["first_accumulate"]
    if state["first_accumulate"] == loop.first_accumulate and (
        set_on_its_way or any(stepper.steps for stepper in steppers)
    ):
        loop.resize(state["accumulate"])
    was_manual = state["accumulate"] == "manual"
    notes = saving.restore(loop.engine, saved, ends_micro_batches=was_manual and not loop.manual)
    parameters = [stepper.window.parameters() for stepper in steppers]

    def clip_from(clip: Mapping[str, Any]) -> Clip:
        own = (parameters[index][at] for index, at in clip["parameters"] if index < len(steppers))
        return Clip(clip["limit"], clip["order"], frozenset(own))

    for stepper, own in zip(steppers, state["optimizers"], strict=False):
        if not stepper.window.current.micro_batches:
            own = own | {"backwards": 0}
        if own["weight"] is not None and not same_streams:
            own = own | {"weight": stepper.window.current.weight}
        stepper.load_state_dict(own)
        stepper.clips = list(map(clip_from, own["clips"]))
        stepper.usual_clips = list(map(clip_from, own["usual_clips"]))
    for source, flags in zip(loop.draws.sources, state["trains_on"], strict=False):
        source.trains, source.ahead, source.skips = map(bool, flags)
    loop.after_load()
    if not loop.manual and any(s.window.reached and not s.awaits_zero_grad for s in steppers):
        notes.append("it was saved after a backward, so optimizer.step() is still to be called")
    return notes


def way_back(loop: LoopAdapter) -> Callable[[], None]:
    owners = [loop, *loop.steppers, *(stepper.follower for stepper in loop.steppers)]
    owners += [loop.draws, *loop.draws.sources]
    fields = [(owner, dict(vars(owner))) for owner in owners]
    undo_engine = saving.way_back(loop.engine)

    def undo() -> None:
        undo_engine()
        for owner, values in fields:
            vars(owner).update(values)

    return undo
