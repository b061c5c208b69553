"""Notices a loop that keeps compiling, and finds the likely cause."""

import warnings
from collections import deque

from torch_xla.debug import metrics

# Warm-up takes a handful of graphs: a window's first, middle and last micro-batch, twice over.
_RECENT, _TOO_MANY = 20, 10


def compile_count() -> int:
    return metrics.counter_value("UncachedCompile") or 0


def _read_count() -> int:
    data = metrics.metric_data("TransferFromDeviceTime")
    return data[0] if data else 0


class CompileWatch:
    def __init__(self) -> None:
        self._compiles, self._reads = compile_count(), _read_count()
        self._compiled: deque[bool] = deque(maxlen=_RECENT)
        self._shapes: deque[tuple[int, ...]] = deque(maxlen=10 * _RECENT)
        self._warned = False

    def note_shape(self, shape: tuple[int, ...]) -> None:
        self._shapes.append(tuple(shape))

    def note_flush(self) -> None:
        before, self._compiles = self._compiles, compile_count()
        self._compiled.append(self._compiles > before)
        if not self._warned and sum(self._compiled) >= _TOO_MANY:
            self._warned = True
            warnings.warn(
                f"XLA compiled in {_TOO_MANY} of the last {len(self._compiled)} steps, and each "
                f"compile can take minutes. The likely cause: {self._cause()}",
                stacklevel=2,
            )

    def _cause(self) -> str:
        shapes = list(dict.fromkeys(self._shapes.copy()))
        if len(shapes) >= _TOO_MANY:
            return f"batch shapes vary, as in {shapes[-3:]}. Pad batches to a few fixed shapes."
        if fallbacks := [op for op in metrics.executed_fallback_ops() if "local_scalar" not in op]:
            return f"{', '.join(fallbacks)} fell back to the CPU. Use ops with fixed output shapes."
        causes = "tensor shapes, or the ops that run, change from step to step. Keep them fixed."
        if _read_count() - self._reads >= _TOO_MANY:
            return f"{causes} The loop also reads tensors, as .item() does: do not branch on them."
        return causes
