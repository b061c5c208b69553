"""`rt.scaler` on a device whose verdicts come late."""

from collections.abc import Callable
from typing import Any

from halfstep._step.engine import Engine


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._current(), name)(*args, **kwargs)


class CurrentScaler:
    """The engine's scaler, as it stands once the last update has moved it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    # Spelled out, since isinstance with a protocol does not ask `__getattr__`.
    scale = _forwarded("scale")
    unscale_ = _forwarded("unscale_")
    step = _forwarded("step")
    update = _forwarded("update")
    advance = _forwarded("advance")
    at_floor = _forwarded("at_floor")
    get_scale = _forwarded("get_scale")
    is_enabled = _forwarded("is_enabled")
    state_dict = _forwarded("state_dict")
    load_state_dict = _forwarded("load_state_dict")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._current(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._current().__reduce_ex__(protocol)

    def _current(self) -> Any:
        self._engine.catch_up()
        return self._engine.scaler
