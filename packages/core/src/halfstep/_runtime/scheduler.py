"""The prepared scheduler: the user's scheduler, which ticks only after an applied update."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halfstep._errors import HalfstepError
from halfstep._runtime.optimizer import PreparedOptimizer

_OWN = ("scheduler", "_driver", "_ticked_at", "_held_call")


def is_scheduler(candidate: object) -> bool:
    return callable(getattr(candidate, "step", None)) and isinstance(
        getattr(candidate, "optimizer", None), Optimizer
    )


class PreparedScheduler(LRScheduler):
    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._driver: PreparedOptimizer | None = None
        self._ticked_at = 0
        self._held_call: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Tick if the optimizer has applied an update since the last tick."""
        if self._driver is None:
            raise HalfstepError("Pass this scheduler's optimizer to rt.prepare too.")
        window = self._driver._window
        if window.updates == self._ticked_at:
            self._held_call = (args, kwargs) if window.count else None
            return
        self._ticked_at, self._held_call = window.updates, None
        self.scheduler.step(*args, **kwargs)

    def _follow(self, driver: PreparedOptimizer) -> None:
        if self._driver is None:
            self._driver, self._ticked_at = driver, driver._window.updates

    def _catch_up(self) -> None:
        """Make the call that the loop made in vain, now that its window was closed for it."""
        if self._held_call is not None:
            args, kwargs = self._held_call
            self.step(*args, **kwargs)

    def get_last_lr(self) -> Any:
        return self.scheduler.get_last_lr()

    def get_lr(self) -> Any:
        return self.scheduler.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            vars(self)[name] = value
        else:
            setattr(self.scheduler, name, value)

    def __repr__(self) -> str:
        return f"Prepared({self.scheduler!r})"
