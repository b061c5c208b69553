"""The prepared scheduler: the user's scheduler, which ticks only after an applied update."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._loop.stepper import Stepper
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import exchange
from halfstep._step.window import Window
from halfstep._typing import AnyScheduler

Call = tuple[tuple[Any, ...], dict[str, Any]]


def is_scheduler(candidate: object) -> bool:
    return callable(getattr(candidate, "step", None)) and isinstance(
        getattr(candidate, "optimizer", None), Optimizer
    )


class ScheduleKeeper:
    """Makes a scheduler's calls, each once the verdict of the update before it is known."""

    def __init__(self, scheduler: Any, optimizer: Any = None) -> None:
        self.scheduler, self._optimizer = scheduler, None
        self.stepper: Stepper | None = None
        self.ticked_at = self._called_at = 0
        """The count of updates at the latest tick, and of steps at the latest call."""
        self._called_during: int | None = None
        """The pass in whose loop the latest call came."""
        self.held_call: Call | None = None
        """The latest call, if the loop makes one after every step or every update."""
        if optimizer is not None:
            self.follow(optimizer)

    def follow(self, optimizer: Any) -> None:
        """Tick after that prepared optimizer's updates."""
        if self.stepper is None:
            self.stepper, self._optimizer = optimizer._stepper, optimizer
            self.ticked_at = optimizer.updates
            optimizer._stepper.schedulers.append(self)

    def leave(self) -> None:
        self.catch_up()
        if self.stepper is not None:
            self.stepper.schedulers.remove(self)
        self.stepper = self._optimizer = None

    def step(self, call: Call) -> None:
        if self.stepper is None:
            raise HalfstepError(
                "Pass this scheduler's optimizer to rt.prepare too, and the scheduler again if it "
                "was released."
            )
        stepper, window = self.stepper, self.stepper.window
        if any(call):
            call = _agreed(stepper.engine.backend.collectives, call)
        # Arguments such as a metric are good for one update only.
        lasts = window.ended.micro_batches or not any(call)
        each_step, latest = self._called_at == stepper.steps - 1, stepper.follower.latest
        during = latest.of.serial if latest else None
        is_over = latest is not None and not (latest.of.running or latest.of.source.ahead)
        per_epoch = is_over and not (each_step and during == self._called_during)
        self.held_call = call if each_step and lasts and not per_epoch else None
        self._called_at, self._called_during = stepper.steps, None if per_epoch else during
        window.after_verdict(functools.partial(self._tick, window, call, not per_epoch))

    def repeat_call(self) -> None:
        """The loop will not get to make its usual call for this update."""
        if self.stepper and self.held_call:
            window, call = self.stepper.window, self.held_call
            window.after_verdict(
                lambda: self._tick(window, call) if window.updates == self.ticked_at + 1 else None
            )

    def resume(self, ticked_at: int, held_call: Call | None) -> Callable[[], None]:
        """Returns the way back."""
        undo = functools.partial(vars(self).update, dict(vars(self)))
        self.ticked_at, self.held_call = ticked_at, held_call
        self._called_at = self.stepper.steps if self.stepper and held_call else 0
        return undo

    def catch_up(self) -> Any:
        if self.stepper is not None:
            self.stepper.window.catch_up()
        return self.scheduler

    def _tick(self, window: Window, call: Call, in_body: bool = False) -> None:
        if in_body and window.updates == self.ticked_at + 1 and not any(call):
            self.held_call = call
        if window.updates != self.ticked_at:
            self.ticked_at = window.updates
            # After a load, torch would warn that the optimizer has not stepped yet.
            vars(window.optimizer)["_opt_called"] = True
            self.scheduler.step(*call[0], **call[1])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy follows the copy of the optimizer."""
        return ScheduleKeeper, (self.catch_up(), self._optimizer)


def _agreed(ranks: Collectives, call: Call) -> Call:
    """Each rank may pass its own metric, and all must act on the mean."""
    if ranks.world_size == 1:
        return call
    calls = exchange(ranks, "scheduler.step", call)

    def mean(own: Any, values: list[Any]) -> Any:
        if all(value == values[0] for value in values):
            return own
        return sum(map(float, values)) / len(values)

    args = tuple(mean(own, [each[0][at] for each in calls]) for at, own in enumerate(call[0]))
    return args, {key: mean(own, [each[1][key] for each in calls]) for key, own in call[1].items()}


class PreparedScheduler(AnyScheduler):
    _keeper: ScheduleKeeper

    def __init__(self, scheduler: Any) -> None:
        vars(self)["_keeper"] = ScheduleKeeper(scheduler)

    @property
    def scheduler(self) -> Any:
        return self._keeper.catch_up()

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Tick if the optimizer has applied an update since the last tick."""
        self._keeper.step((args, kwargs))

    def get_last_lr(self) -> Any:
        return self.scheduler.get_last_lr()

    def get_lr(self) -> Any:
        return self.scheduler.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

        def __getattr__(self, name: str) -> Any:
            if name in ("_keeper", "scheduler") or name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.scheduler, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "scheduler":
                self._keeper.catch_up()
                self._keeper.scheduler = value
            else:
                setattr(self.scheduler, name, value)

    def __repr__(self) -> str:
        return f"Prepared({self.scheduler!r})"
