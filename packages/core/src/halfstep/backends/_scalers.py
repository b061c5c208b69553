"""Loss scaling for fp16, and its stand-in for the precisions that need none."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._gradients import Gradients, norm
from halfstep._protocols import Collectives
from halfstep._text import suggest
from halfstep._tree import map_tensors

T = TypeVar("T")

_DEFAULTS = {
    "init_scale": 2.0**16,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "min_scale": 1.0,
    "max_scale": 2.0**24,
}


class NullScaler:
    """Leaves losses and gradients as they are."""

    def scale(self, outputs: T) -> T:
        return outputs

    def unscale_(self, optimizer: Optimizer) -> None:
        _refuse_prepared(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        pass

    def advance(self, overflowed: bool) -> None:
        pass

    def at_floor(self) -> bool:
        return True

    def get_scale(self) -> float:
        return 1.0

    def is_enabled(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        pass


class DynamicScaler:
    """Backs off on overflow and grows after a clean run, between a floor and a ceiling.

    The scale is a host number: a skip has to reach the host anyway, to hold the scheduler.
    """

    def __init__(self, collectives: Collectives, **settings: float) -> None:
        self._collectives = collectives
        self._settings = _checked(settings)
        self._scale = float(self._settings["init_scale"])
        self._clean_steps = 0
        self._norms: dict[int, Tensor] = {}
        self._verdicts: dict[int, bool] = {}

    def scale(self, outputs: T) -> T:
        def scaled(loss: Tensor) -> Tensor:
            return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale

        return map_tensors(scaled, outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        _refuse_prepared(optimizer)
        if id(optimizer) in self._norms:
            raise HalfstepError("These gradients are already unscaled. Call update() first.")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(p.grad is not None and p.dtype == torch.float16 for p in parameters):
            raise ValueError("fp16 gradients cannot be unscaled. Call model.float() first.")
        gradients = Gradients(parameters)
        gradients.multiply(1.0 / self._scale)
        self._norms[id(optimizer)] = norm(gradients.local, parameters[0].device)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if "closure" in kwargs or any(map(callable, args)):
            raise ValueError("A scaler alone cannot run a closure. Use halfstep.Runtime.")
        if id(optimizer) in self._verdicts:
            raise HalfstepError("This optimizer has already stepped. Call update() first.")
        if id(optimizer) not in self._norms:
            self.unscale_(optimizer)
        return optimizer.step(*args, **kwargs) if self._is_finite(id(optimizer)) else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if new_scale is not None:
            self._scale = float(_checked({"init_scale": float(new_scale)})["init_scale"])
        elif self._norms:
            verdicts = [self._is_finite(key) for key in self._norms]
            self.advance(overflowed=not all(verdicts))
        else:
            raise HalfstepError(
                "update() follows scaler.step(optimizer). Under a Runtime, call neither."
            )
        self._norms.clear()
        self._verdicts.clear()

    def advance(self, overflowed: bool) -> None:
        settings, scale = self._settings, self._scale
        self._clean_steps += 1
        if overflowed:
            self._scale = min(scale, max(scale * settings["backoff_factor"], settings["min_scale"]))
            self._clean_steps = 0
        elif self._clean_steps >= settings["growth_interval"]:
            self._scale = max(scale, min(scale * settings["growth_factor"], settings["max_scale"]))
            self._clean_steps = 0

    def at_floor(self) -> bool:
        return self._scale <= self._settings["min_scale"]

    def get_scale(self) -> float:
        return self._scale

    def is_enabled(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """GradScaler's keys, so that either loads the other's state, and the two limits."""
        settings = {key: value for key, value in self._settings.items() if key != "init_scale"}
        return {"scale": self._scale, **settings, "_growth_tracker": self._clean_steps}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not state_dict:  # from a run without scaling
            return
        settings = {**self._settings, **{k: v for k, v in state_dict.items() if k in _DEFAULTS}}
        scale = _checked({"init_scale": state_dict["scale"]})["init_scale"]
        clean_steps = int(state_dict["_growth_tracker"])
        self._settings = _checked({**settings, "init_scale": settings["min_scale"]})
        self._scale, self._clean_steps = float(scale), clean_steps

    def _is_finite(self, key: int) -> bool:
        if key not in self._verdicts:
            self._verdicts[key] = math.isfinite(self._collectives.all_reduce(self._norms[key]))
        return self._verdicts[key]


def _refuse_prepared(optimizer: Optimizer) -> None:
    if hasattr(optimizer, "last_step"):
        raise HalfstepError(
            "A prepared optimizer unscales by itself. Use rt.backward(loss) and optimizer.step(), "
            "with rt.unscale_gradients() between them to see the true gradients."
        )


def _checked(given: Mapping[str, float]) -> dict[str, float]:
    for key, value in given.items():
        if key not in _DEFAULTS:
            raise ValueError(
                f"Unknown scaler setting {key!r}.{suggest(key, _DEFAULTS)} "
                f"Choose from {', '.join(_DEFAULTS)}."
            )
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise TypeError(f"The scaler's {key} must be a number, not {value!r}.")
        if not 0 < value < math.inf:
            raise ValueError(f"The scaler's {key} must be positive and finite, not {value!r}.")
    settings = {**_DEFAULTS, **{key: float(value) for key, value in given.items()}}
    # A default gives way to what the user chose.
    chosen = [settings[key] for key in ("init_scale", "min_scale", "max_scale") if key in given]
    if "min_scale" not in given:
        settings["min_scale"] = min([settings["min_scale"], *chosen])
    if "max_scale" not in given:
        settings["max_scale"] = max([settings["max_scale"], *chosen])
    low, high = settings["min_scale"], settings["max_scale"]
    if "init_scale" not in given:
        settings["init_scale"] = min(max(settings["init_scale"], low), high)
    if not low <= settings["init_scale"] <= high:
        raise ValueError("The scaler needs min_scale <= init_scale <= max_scale.")
    if settings["growth_factor"] <= 1 or settings["backoff_factor"] >= 1:
        raise ValueError("The scaler needs a growth_factor above 1 and a backoff_factor below 1.")
    if settings["growth_interval"] % 1:
        raise ValueError("The scaler's growth_interval must be a whole number of updates.")
    settings["growth_interval"] = int(settings["growth_interval"])
    return settings
