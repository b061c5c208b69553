"""A moving average of a model's weights, in fp32 whatever their own dtype."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._errors import HalfstepError
from halfstep._gradients import Number
from halfstep._shards import local_part, placed_like, plain_part
from halfstep._step.numbers import Numbers, Truth, where
from halfstep._step.window import Window


class Average:
    """What `rt.average` returns. `decay` may be set at any time."""

    def __init__(self, model: nn.Module, decay: float, means: "Means") -> None:
        self.decay = decay
        self._model, self._means = model, means

    def state_dict(self) -> dict[str, Any]:
        """Under the model's keys. Buffers, and parameters that never trained, are the model's."""
        own, means = self._model.state_dict(keep_vars=True), self._means.of
        for key, value in own.items():
            if isinstance(value, Tensor):
                mean = means.get(value, value)
                own[key] = _mean_from(mean) if mean.requires_grad else mean.detach()
        return own

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the average. Afterwards it has its own weights again."""
        means = self._means
        with torch.inference_mode(False):
            means.drop_copies()
            own = {parameter: _values(parameter).clone() for parameter in means.of}
        means.applied += 1
        try:
            means.put({parameter: local_part(mean) for parameter, mean in means.of.items()})
            yield
        finally:
            means.applied -= 1
            means.put(own)


class Means:
    """The engine's side of an average.

    A parameter's mean begins at its value just before its first update. So weights may be loaded
    after the average is made, and what stays frozen takes no memory.
    """

    def __init__(self, model: nn.Module, decay: float, drop_copies: Callable[[], None]) -> None:
        self.model, self.drop_copies = model, drop_copies
        self.of: dict[Tensor, Tensor] = {}
        self.applied = 0
        self.public = Average(model, decay, self)
        self._elsewhere: set[int] = set()
        """The ids of the optimizers' parameters that this model lacks."""

    def begin(self, parameters: Iterable[Tensor]) -> None:
        new = [p for p in parameters if p.requires_grad and p not in self.of]
        if not self._elsewhere.issuperset(map(id, new)):
            self.drop_copies()
            own = set(self.model.parameters())
            self.of |= {p: _mean_from(p) for p in new if p in own}
            self._elsewhere.update(id(p) for p in new if p not in own)

    def move(self, parameters: Iterable[Tensor], rate: Number) -> None:
        for parameter in parameters:
            if (mean := self.of.get(parameter)) is not None:
                own_rate: Any = rate.to(mean) if isinstance(rate, Tensor) else rate
                local_part(mean).lerp_(_values(parameter).to(mean.dtype), own_rate)

    def by_name(self) -> dict[str, Tensor]:
        return {key: self.of[p] for key, p in self.model.named_parameters() if p in self.of}

    def load(self, saved: Mapping[str, Any], read: Callable[..., Tensor]) -> Callable[[], None]:
        """`read(mean, parameter)` gives a saved one as a tensor. Returns the way back."""
        undo = functools.partial(setattr, self, "of", self.of)
        named = self.model.named_parameters()
        self.of = {p: read(saved[key], p) for key, p in named if key in saved}
        return undo

    def put(self, values: Mapping[Tensor, Tensor]) -> None:
        self.drop_copies()
        for parameter, value in values.items():
            _values(parameter).copy_(value)

    def rebind(self, successors: Mapping[Tensor, Tensor], follow: Callable[..., Tensor]) -> None:
        """Keep up with parameters that have been replaced, removed or resized."""
        own = set(self.model.parameters())
        pairs = ((successors.get(old, old), mean) for old, mean in self.of.items())
        self.of = {p: follow(mean, p) for p, mean in pairs if p in own and p.shape == mean.shape}
        self._elsewhere = set()


class Averages(list[Means]):
    """All those of a job."""

    def begin(self, window: Window) -> None:
        self.require_own_weights("An update")
        for means in self:
            means.begin(window.parameters())

    def move(self, window: Window, applies: Truth, numbers: Numbers) -> None:
        for means in self:
            rate = where(applies, numbers.operand(1 - means.public.decay), 0.0)
            means.move(window.parameters(), rate)

    def applied(self) -> dict[Tensor, Tensor]:
        """The parameters that hold an average for now, and its values before any rounding."""
        return {p: mean for each in self if each.applied for p, mean in each.of.items()}

    def require_own_weights(self, action: str) -> None:
        if any(means.applied for means in self):
            raise HalfstepError(
                f"{action} cannot happen inside average.applied(), where the model lacks its own "
                "weights. Move it out of that block. To write the average, use rt.export."
            )


def _values(parameter: Tensor) -> Tensor:
    return plain_part(parameter).detach()


def _mean_from(parameter: Tensor) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return placed_like(_values(parameter).to(dtype, copy=True), parameter)
