"""Keeps NaN out of the running statistics of BatchNorm and its kin.

Forward writes them, so skipping an update does not protect them. A copy of the last finite ones
does, and the device chooses between the two, so that nothing is read.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Statistics:
    def __init__(self) -> None:
        self._layers: list[nn.Module] = []
        self._finite: list[Tensor] = []
        """The last finite values, as one vector for each dtype and device."""
        self._due = True
        """Whether the user has had a chance to load other values since the copy was taken."""

    def track(self, models: Iterable[nn.Module]) -> None:
        layers = dict.fromkeys(layer for model in models for layer in model.modules())
        tracked = [
            layer for layer in layers if "running_var" in dict(layer.named_buffers(recurse=False))
        ]
        if tracked != self._layers:
            self._layers, self._finite = tracked, []
            self._remember()

    def state(self) -> list[Tensor]:
        return [] if self._due else self._finite

    def load(self, state: list[Tensor]) -> None:
        """Call it once the buffers have been loaded."""
        self._finite, self._due = state, not state
        if not state:
            self._remember()

    def before_forward(self) -> None:
        if self._due and self._layers:
            self._remember()
        self._due = False

    def mend(self) -> None:
        """If any is not finite, put all of them back to where they were as the window opened."""
        if not self._layers:
            return
        for group, vector in zip(self._remember(), self._finite, strict=True):
            for_each = vector.split([buffer.numel() for buffer in group])
            torch._foreach_copy_(group, list(map(Tensor.view_as, for_each, group)))
        self._due = True

    def _remember(self) -> list[list[Tensor]]:
        groups: dict[object, list[Tensor]] = {}
        for layer in self._layers:
            for _, buffer in layer._buffers.items():
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    # Through .data, as a graph that awaits its backward may have saved a buffer.
                    groups.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
        now = [torch.cat([buffer.flatten() for buffer in group]) for group in groups.values()]
        if now and list(map(_kind, now)) == list(map(_kind, self._finite)):
            checks = [vector.isfinite().all().to(now[0].device) for vector in now]
            sound = torch.stack(checks).all()
            pairs = zip(now, self._finite, strict=True)
            now = [torch.where(sound.to(new.device), new, old) for new, old in pairs]
        self._finite = now
        return list(groups.values())


def _kind(vector: Tensor) -> tuple[object, ...]:
    return vector.dtype, vector.device, vector.shape
