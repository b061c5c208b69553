"""The models that one backend has placed, with their reports and fp8 scales."""

import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from halfstep import HalfstepError
from halfstep_cuda_fp8 import _layers
from halfstep_cuda_fp8._policy import Report, pays

logger = logging.getLogger("halfstep")


@dataclasses.dataclass
class _Entry:
    number: int
    report: Report
    keep_fp32: Collection[str]
    reducer: Callable[[], Any] = lambda: None
    """A weak reference, since the reducer holds the model."""


class PlacedModels:
    """Numbers the models in the order of placing. It keeps none alive, and its copies are empty."""

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[nn.Module, _Entry]
        self._entries = weakref.WeakKeyDictionary()
        self._count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def record(self, model: nn.Module, report: Report, keep_fp32: Collection[str]) -> None:
        if entry := self._entries.get(model):
            entry.report, entry.keep_fp32 = report, keep_fp32
        else:
            self._entries[model] = _Entry(self._count, report, keep_fp32)
            self._count += 1

    def note_reducer(self, model: nn.Module, reducer: object) -> None:
        if entry := self._entries.get(model):
            entry.reducer = weakref.ref(reducer)

    def rewrapper(self, model: nn.Module) -> Callable[[], None]:
        """FSDP2 fixes for good what it gathers, so a change there means wrapping the model anew."""
        entry = None if (placed := self.find(model)) is None else self._entries[placed]
        if entry is None or (reducer := entry.reducer()) is None:
            raise HalfstepError(
                "This model gathers its weights in fp8, and can be restored only while it is "
                "prepared. Restore it before you copy or release it, or pass gather_fp8=False."
            )
        return functools.partial(reducer.refresh, entry.keep_fp32)

    def find(self, model: nn.Module) -> nn.Module | None:
        """The placed model that this is, or was prepared from: the two share their children."""
        return next((each for each in self._entries if each._modules is model._modules), None)

    def report(self, model: nn.Module) -> Report:
        if (placed := self.find(model)) is None:
            raise ValueError(
                f"This backend has not placed that {type(model).__name__}. "
                "Pass it to rt.prepare or backend.place first."
            )
        layers = self._entries[placed].report.layers
        live = {name for name, m in placed.named_modules() if isinstance(m, _layers.Converted)}
        gone = [name for name, reason in layers.items() if reason is None and name not in live]
        return Report({**layers, **dict.fromkeys(gone, "it was restored")})

    def all_too_small(self) -> bool:
        """Whether Linears have converted, and none of them is large enough to beat bf16."""
        linears = [layer for _, layer in self._converted() if isinstance(layer, nn.Linear)]
        return bool(linears) and not any(pays(layer, layer._engine) for layer in linears)

    def scales(self) -> dict[str, dict[str, Tensor]]:
        found = {key: _layers.get_scales(layer) for key, layer in self._converted()}
        return {key: scales for key, scales in found.items() if scales}

    def load_scales(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        layers = dict(self._converted())
        missed = [
            key
            for key, layer in layers.items()
            if not _layers.set_scales(layer, saved.get(key, {}))
        ]
        if unused := [key for key in saved if key in missed or key not in layers]:
            logger.warning(
                "The saved fp8 scales of %d layers, such as %r, have no use with this engine, "
                "recipe and model.",
                len(unused),
                unused[0],
            )
        if missing := [key for key in missed if _layers.get_scales(layers[key])]:
            logger.warning(
                "The state has no fp8 scales for %d layers, such as %r. They keep their own.",
                len(missing),
                missing[0],
            )

    def _converted(self) -> Iterator[tuple[str, _layers.Converted]]:
        for model, entry in list(self._entries.items()):
            for name, layer in model.named_modules():
                if isinstance(layer, _layers.Converted):
                    yield f"{entry.number}.{name}", layer
