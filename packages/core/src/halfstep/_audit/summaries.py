"""What the audit keeps of a tensor: a few kilobytes, whatever its size."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from halfstep._tree import tensors_in

# A prime width, so that a tensor's own rows do not line up with the sketch's.
_WIDTH, _DEPTH = 1021, 8
_CHUNK = _WIDTH * 256
_SAMPLES = 2**16
_FP16_MAX = torch.finfo(torch.float16).max


def floats_in(tree: Any) -> list[Tensor]:
    return [t for t in tensors_in(tree) if t.is_floating_point() and t.numel() and not t.is_nested]


class Sketch:
    """A random projection, from which the distance between two tensors can be estimated.

    It is exact for small tensors. With `masks`, the hugely negative entries that mask attention
    count as zero, since each precision has its own.
    """

    @_disable_current_modes()
    def __init__(self, tensor: Tensor, divisor: float = 1.0, masks: bool = False) -> None:
        self.shape = tensor.shape
        values = _flat(tensor)
        lowest, highest = map(float, torch.aminmax(values))
        self.cutoff = _mask_cutoff(lowest, highest, values.dtype) if masks else None
        self.minus_inf = lowest == -math.inf
        if self.cutoff is not None:
            values = values.masked_fill(values <= self.cutoff, 0)
            lowest, highest = map(float, torch.aminmax(values))
        peak = max(-lowest, highest)
        self.finite = math.isfinite(lowest) and math.isfinite(highest)
        self.peak = peak / divisor if self.finite else math.inf
        self.norm = math.inf
        if self.finite:
            # Squares of values far from one would leave fp32's range.
            unit = 1.0 if peak == 0 or 1e-12 < peak < 1e12 else max(peak, 1e-37)
            with torch.autocast(values.device.type, enabled=False):
                self._projection, norm = _project(values, unit)
            self._unit = unit / divisor
            self.norm = norm * self._unit

    def distance(self, reference: "Sketch") -> float | None:
        """The norm of the difference: inf after an overflow, None if there is no telling."""
        if self.shape != reference.shape or not reference.finite:
            return None
        if not self.finite or (self.minus_inf and reference.cutoff is None):
            return math.inf
        own, other = (sketch._projection.double() * sketch._unit for sketch in (self, reference))
        estimate = float((own - other).norm())
        return min(max(estimate, abs(self.norm - reference.norm)), self.norm + reference.norm)


def relative_error(pairs: Iterable[tuple[Sketch, Sketch]]) -> float | None:
    """|value - reference| / |reference|, over all the pairs as one vector."""
    distance, _, norm = _joint_norms(pairs)
    if distance == math.inf:
        return distance
    return distance / norm if norm else None


def cosine(pairs: Iterable[tuple[Sketch, Sketch]]) -> float | None:
    distance, own, norm = _joint_norms(pairs)
    if not norm or distance == math.inf:
        return None
    if not own:
        return 0.0
    return max(-1.0, min(1.0, (own**2 + norm**2 - distance**2) / (2 * own * norm)))


def worst(errors: Iterable[float | None]) -> float | None:
    return max((error for error in errors if error is not None), default=None)


class Histogram:
    """How many non-zero values lie in each binade, from a sample. The peak is exact."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._counts: dict[int, float] = defaultdict(float)

    @_disable_current_modes()
    def add(self, tensor: Tensor, sketch: Sketch) -> None:
        if not sketch.finite or not sketch.peak:
            return
        self.peak = max(self.peak, sketch.peak)
        values = _flat(tensor)
        stride = len(values) // _SAMPLES + 1
        # A stride that shared a factor with the shape would see only some of the columns.
        while math.gcd(stride, len(values)) > 1:
            stride += 1
        sample = values[::stride].cpu().float()
        sample = sample[(sample != 0) & (sample > (sketch.cutoff or -math.inf))]
        counts = torch.bincount(torch.frexp(sample).exponent + 149).tolist()
        for index, count in enumerate(counts):
            if count:
                self._counts[index - 150] += count * stride
        top = math.frexp(sketch.peak)[1] - 1
        self._counts[top] = max(self._counts[top], 1)

    def share_below(self, bound: float) -> float:
        if bound >= self.peak:
            return 1.0
        edge = math.log2(bound)
        below = sum(n * min(max(edge - binade, 0), 1) for binade, n in self._counts.items())
        return below / sum(self._counts.values())

    def quantile(self, share: float) -> float:
        wanted = share * sum(self._counts.values())
        for binade, count in sorted(self._counts.items()):
            if count >= wanted:
                return min(2 ** (binade + wanted / count), self.peak)
            wanted -= count
        return self.peak

    def error_from_steps(self, step: float) -> float:
        """The relative error of rounding every value to a multiple of `step`."""
        sizes = [(2 ** (binade + 0.5), count) for binade, count in self._counts.items()]
        lost = sum(count * min(size, step / math.sqrt(12)) ** 2 for size, count in sizes)
        return math.sqrt(lost / sum(count * size**2 for size, count in sizes)) if sizes else 0.0


def _flat(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    values = values if values.layout == torch.strided else values.to_dense()
    return (values.float() if values.element_size() == 1 else values).reshape(-1)


def _mask_cutoff(lowest: float, highest: float, dtype: torch.dtype) -> float | None:
    if lowest == -_FP16_MAX or (lowest == -math.inf and dtype == torch.float16):
        return -0.99 * _FP16_MAX
    return -1e8 if lowest <= -1e8 and highest < 1e6 else None


def _project(values: Tensor, unit: float) -> tuple[Tensor, float]:
    """Sum the rows of `values` with random signs, several times over. Also return its norm."""
    if len(values) <= _WIDTH * _DEPTH:
        exact = values.cpu().double() / unit
        return exact.float(), float(exact.norm())
    signs = _signs(math.ceil(len(values) / _CHUNK), values.device)
    projection = torch.zeros(_DEPTH, _WIDTH, dtype=torch.float32, device=values.device)
    norms = []
    for chunk, chunk_signs in zip(values.split(_CHUNK), signs, strict=True):
        chunk = chunk.float() if unit == 1 else chunk.float() / unit
        if len(chunk) % _WIDTH:
            chunk = functional.pad(chunk, (0, -len(chunk) % _WIDTH))
        rows = chunk.view(-1, _WIDTH)
        projection.addmm_(chunk_signs[:, : len(rows)], rows)
        # By rows, as one long fp32 sum drifts.
        norms.append(torch.linalg.vector_norm(rows, dim=1))
    return projection.cpu() / math.sqrt(_DEPTH), float(torch.cat(norms).cpu().double().norm())


@functools.lru_cache(maxsize=16)
def _signs(chunks: int, device: torch.device) -> Tensor:
    shape = (chunks, _DEPTH, _CHUNK // _WIDTH)
    bits = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * 2 - 1).to(device, torch.float32)


def _joint_norms(pairs: Iterable[tuple[Sketch, Sketch]]) -> tuple[float, float, float]:
    """The norms of the difference, the value and the reference."""
    rows = [(own.distance(reference), own.norm, reference.norm) for own, reference in pairs]
    known = [(distance, own, norm) for distance, own, norm in rows if distance is not None]
    distance, own, norm = (math.hypot(*(row[i] for row in known)) for i in range(3))
    return distance, own, norm
