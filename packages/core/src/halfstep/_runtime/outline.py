"""The one cheap check for whether a model has changed."""

from collections.abc import Collection
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

_needs_gradient, _dtype = attrgetter("requires_grad"), attrgetter("dtype")


class Outline:
    """What some parameters and layers were, in a form that is quick to compare on every forward."""

    def __init__(
        self, lists: list[list[Tensor]], modules: Collection[nn.Module], with_shapes: bool
    ) -> None:
        self._with_shapes = with_shapes
        children = (layer._modules for module in modules for layer in module.modules())
        self._children = [each for each in children if isinstance(each, dict)]  # not TorchScript's
        known = chain(*lists, *(module.parameters() for module in modules))
        # Held, so that no new object takes one of their ids.
        self._held = [*chain(*lists), *chain.from_iterable(map(dict.values, self._children))]
        self._frozen = list({p: None for p in known if not p.requires_grad})
        self._taken = self._take(lists)

    def differs(self, lists: list[list[Tensor]]) -> bool:
        return self._take(lists) != self._taken or any(map(_needs_gradient, self._frozen))

    def allow_for(self, trained: set[Tensor]) -> None:
        """A GAN freezes and unfreezes its critic all the time, and only the first time matters."""
        self._frozen = [p for p in self._frozen if p not in trained]

    def _take(self, lists: list[list[Tensor]]) -> list[Any]:
        parameters = [*chain.from_iterable(lists)]
        layers = chain.from_iterable(map(dict.values, self._children))
        taken = [*map(id, layers), *map(id, parameters), *map(_dtype, parameters)]
        return [*taken, *map(Tensor.size, parameters)] if self._with_shapes else taken
