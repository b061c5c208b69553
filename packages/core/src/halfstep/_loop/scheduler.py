"""The prepared scheduler: the user's scheduler, which ticks only after an applied update."""

import functools
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._loop.stepper import Stepper
from halfstep._typing import AnyScheduler

Call = tuple[tuple[Any, ...], dict[str, Any]]


def is_scheduler(candidate: object) -> bool:
    return callable(getattr(candidate, "step", None)) and isinstance(
        getattr(candidate, "optimizer", None), Optimizer
    )


class Ticker:
    """Makes a scheduler's calls, each once the verdict of the update before it is known."""

    def __init__(self, scheduler: Any, optimizer: Any = None) -> None:
        self.scheduler, self._optimizer = scheduler, None
        self.stepper: Stepper | None = None
        self.ticked_at = 0
        self.held_call: Call | None = None
        """The latest call, if it came while the window was open."""
        if optimizer is not None:
            self.follow(optimizer)

    def follow(self, optimizer: Any) -> None:
        """Tick after that prepared optimizer's updates."""
        if self.stepper is None:
            self.stepper, self._optimizer = optimizer._stepper, optimizer
            self.ticked_at = optimizer.updates
            optimizer._stepper.tickers.append(self.repeat_held_call)

    def leave(self) -> None:
        self.catch_up()
        if self.stepper is not None:
            self.stepper.tickers.remove(self.repeat_held_call)
        self.stepper = self._optimizer = None

    def step(self, call: Call) -> None:
        if self.stepper is None:
            raise HalfstepError(
                "Pass this scheduler's optimizer to rt.prepare too, and the scheduler again if it "
                "was released."
            )
        window = self.stepper.window
        self.held_call = call if window.ended.micro_batches else None
        window.after_verdict(functools.partial(self._tick, self.stepper, call))

    def repeat_held_call(self) -> None:
        """The loop made it in vain, and now its window was closed for it."""
        if self.held_call is not None:
            self.step(self.held_call)

    def catch_up(self) -> Any:
        if self.stepper is not None:
            self.stepper.window.catch_up()
        return self.scheduler

    def _tick(self, stepper: Stepper, call: Call) -> None:
        if stepper.window.updates != self.ticked_at:
            self.ticked_at = stepper.window.updates
            self.scheduler.step(*call[0], **call[1])
            stepper.schedulers.allow()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy follows the copy of the optimizer."""
        return Ticker, (self.catch_up(), self._optimizer)


class PreparedScheduler(AnyScheduler):
    _ticker: Ticker

    def __init__(self, scheduler: Any) -> None:
        vars(self)["_ticker"] = Ticker(scheduler)

    @property
    def scheduler(self) -> Any:
        return self._ticker.catch_up()

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Tick if the optimizer has applied an update since the last tick."""
        self._ticker.step((args, kwargs))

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
            if name in ("_ticker", "scheduler") or name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.scheduler, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "scheduler":
                self._ticker.catch_up()
                self._ticker.scheduler = value
            else:
                setattr(self.scheduler, name, value)

    def __repr__(self) -> str:
        return f"Prepared({self.scheduler!r})"
