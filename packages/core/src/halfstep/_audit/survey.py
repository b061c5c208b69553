"""Sketches every module's outputs, and their gradients, during one pass."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from halfstep._audit.summaries import Histogram, Sketch, floats_in, relative_error
from halfstep._divergence.trace import hookable_modules, recomputing


@dataclass
class Magnitudes:
    """One module's, over all its calls."""

    calls: int = 0
    activations: Histogram = field(default_factory=Histogram)
    gradients: Histogram = field(default_factory=Histogram)
    passed_back: Histogram = field(default_factory=Histogram)
    """The gradients of its inputs. Only for modules without children."""


@dataclass(frozen=True)
class Comparison:
    name: str
    backward: bool
    pair: tuple[Sketch, Sketch]
    error: float | None


class Survey:
    """With `histograms` it also fills `magnitudes`, from the inputs for `fp8_layers`."""

    def __init__(
        self, scale: float = 1.0, histograms: bool = False, fp8_layers: Collection[str] = ()
    ) -> None:
        self.magnitudes: dict[str, Magnitudes] = defaultdict(Magnitudes)
        """In the order in which the modules first finished."""
        self._scale = scale
        self._histograms = histograms
        self._fp8_layers = fp8_layers
        self._sketches: list[tuple[str, bool, Sketch]] = []
        self._handles: list[RemovableHandle] = []
        self._latest: tuple[Tensor, int, Sketch] | None = None

    def add(self, model: nn.Module) -> None:
        for name, module in hookable_modules(model):
            leave = functools.partial(self._leave, name)
            self._handles.append(module.register_forward_hook(leave, prepend=True))
            if self._histograms and not list(module.children()):
                enter = functools.partial(self._enter, name)
                self._handles.append(module.register_forward_pre_hook(enter))

    def loss(self, loss: Tensor) -> None:
        self._latest = None

    def close(self) -> None:
        self._latest = None
        while self._handles:
            self._handles.pop().remove()

    def compare(self, reference: "Survey") -> Iterator[Comparison]:
        """Each tensor against its counterpart, in the order of forward and then backward."""
        waiting: dict[tuple[str, bool], list[Sketch]] = defaultdict(list)
        for name, backward, sketch in reversed(reference._sketches):
            waiting[name, backward].append(sketch)
        for name, backward, sketch in self._sketches:
            if waiting[name, backward]:
                pair = sketch, waiting[name, backward].pop()
                yield Comparison(name, backward, pair, relative_error([pair]))

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        for tensor in floats_in(args):
            if name in self._fp8_layers and not recomputing():
                self.magnitudes[name].activations.add(tensor, self._sketch(tensor, False))
            if tensor.requires_grad:
                hook = functools.partial(self._passed_back, name)
                self._handles.append(tensor.register_hook(hook))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        magnitudes = self.magnitudes[name]
        magnitudes.calls += not recomputing()
        for tensor in floats_in(output):
            if tensor.requires_grad:
                self._handles.append(tensor.register_hook(functools.partial(self._gradient, name)))
            if not recomputing():
                sketch = self._sketch(tensor, False)
                self._sketches.append((name, False, sketch))
                if self._histograms and name not in self._fp8_layers:
                    magnitudes.activations.add(tensor, sketch)

    def _gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            sketch = self._sketch(gradient, True)
            self._sketches.append((name, True, sketch))
            if self._histograms:
                self.magnitudes[name].gradients.add(gradient, sketch)

    def _passed_back(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.magnitudes[name].passed_back.add(gradient, self._sketch(gradient, True))

    def _sketch(self, tensor: Tensor, backward: bool) -> Sketch:
        # Nested modules often hand on the same tensor.
        version = 0 if tensor.is_inference() else tensor._version
        if not (self._latest and self._latest[0] is tensor and self._latest[1] == version):
            sketch = Sketch(tensor, self._scale if backward else 1.0, masks=not backward)
            self._latest = tensor, version, sketch
        return self._latest[2]
