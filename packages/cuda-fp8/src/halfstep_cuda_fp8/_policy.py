"""Which layers convert, and why the others do not. One policy serves both engines."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from halfstep_cuda_fp8._engines import Engine
from halfstep_cuda_fp8._layers import Converted, plain_type
from halfstep_cuda_fp8._shards import is_sharded, local_part

logger = logging.getLogger("halfstep")

_FLOOR = 512

Predicate = Callable[[str, nn.Module], bool]
Selector = str | Iterable[str] | Predicate


@dataclass(frozen=True)
class Report:
    """What became of each layer of a model. `print` gives a table."""

    layers: Mapping[str, str | None]
    """Each layer's name, in the model's order, with the reason if it was kept."""

    @property
    def converted(self) -> list[str]:
        return [name for name, reason in self.layers.items() if reason is None]

    @property
    def kept(self) -> dict[str, str]:
        return {name: reason for name, reason in self.layers.items() if reason is not None}

    def __str__(self) -> str:
        labels = [repr(name)[1:-1] or "(the model)" for name in self.layers]
        width = max(map(len, labels), default=0)
        return "\n".join(
            f"{label:{width}}  {'converted' if reason is None else f'kept: {reason}'}"
            for label, reason in zip(labels, self.layers.values(), strict=True)
        )


class Policy:
    def __init__(
        self,
        *,
        min_features: int | None,
        keep_first_last: bool,
        include: Selector | None,
        exclude: Selector | None,
        convert_linear: bool,
        convert_layernorm: bool,
    ) -> None:
        if min_features is not None and (type(min_features) is not int or min_features < 0):
            raise ValueError(f"min_features must be a whole number from 0, not {min_features!r}.")
        self._min_features = _FLOOR if min_features is None else min_features
        self._by_thresholds = min_features is None
        self._keep_first_last = keep_first_last
        self._include = None if include is None else _parse("include", include)
        self._exclude = () if exclude is None else _parse("exclude", exclude)
        self.convert_linear = convert_linear
        self._convert_layernorm = convert_layernorm

    def decide(
        self, model: nn.Module, engine: Engine, keep_fp32: Collection[str], cuts: int
    ) -> Report:
        """Judge every module that is a Linear, a LayerNorm or has parameters of its own.

        Tensor parallelism may cut either width of a Linear into `cuts` parts.
        """
        multiple = engine.alignment * cuts
        self._log_idle_patterns(model)
        aliases: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, (nn.Linear, nn.LayerNorm)) or module._parameters:
                aliases.setdefault(module, []).append(name)
        linears = [layer for layer in aliases if isinstance(layer, nn.Linear)]

        def reason_to_keep(layer: nn.Module, names: list[str]) -> str | None:
            reason = _obstacle(layer, engine, multiple) or self._unwanted(layer, names, keep_fp32)
            if reason or not isinstance(layer, nn.Linear):
                return reason
            if engine.has_scales and len(names) > 1:
                return "it is shared, and delayed scaling tracks one use per forward"
            if min(layer.weight.shape) < self._min_features:
                return f"{_shape(layer)} is below min_features={self._min_features}"
            if self._keep_first_last and layer in (linears[0], linears[-1]):
                end = "first" if layer is linears[0] else "last"
                return f"it is the {end} Linear, and keep_first_last=True"
            return None

        reasons = {layer: reason_to_keep(layer, names) for layer, names in aliases.items()}
        chosen = [layer for layer in linears if reasons[layer] is None]
        small = [layer for layer in chosen if not pays(layer, engine)]
        # If none would be left, the model converts all the same, and the backend says it is slow.
        if self._by_thresholds and engine.has_thresholds and len(small) < len(chosen):
            for layer in small:
                reasons[layer] = f"{_shape(layer)} is too small for {engine.recipe} fp8 to pay"
        return Report({aliases[layer][0]: reason for layer, reason in reasons.items()})

    def _unwanted(
        self, layer: nn.Module, names: list[str], keep_fp32: Collection[str]
    ) -> str | None:
        if isinstance(layer, nn.Linear) and not self.convert_linear:
            return "convert_linear=False"
        if isinstance(layer, nn.LayerNorm) and not self._convert_layernorm:
            return "convert_layernorm=False"
        if any(name in keep_fp32 for name in _with_parents(names)):
            return "it is in keep_fp32"
        if _selects(self._exclude, layer, names):
            return "it matches exclude"
        if self._include is not None and not _selects(self._include, layer, names):
            return "it does not match include"
        return None

    def _log_idle_patterns(self, model: nn.Module) -> None:
        names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        for option, selector in ("include", self._include), ("exclude", self._exclude):
            for pattern in selector if isinstance(selector, tuple) else ():
                if not any(fnmatchcase(name, pattern) for name in names):
                    kind = type(model).__name__
                    logger.warning("%s=%r matches no module of this %s.", option, pattern, kind)


def pays(layer: nn.Linear, engine: Engine) -> bool:
    outputs, inputs = layer.weight.shape
    return min(inputs, outputs) >= _FLOOR and engine.pays(inputs, outputs)


def summarize(report: Report) -> str:
    """The commonest reasons, for a message that cannot list every layer."""
    examples = {reason: name for name, reason in reversed(report.kept.items())}
    counts = Counter(report.kept.values()).most_common()
    # Reasons that name an option come first, as the user can act on them.
    counts.sort(key=lambda item: "=" not in item[0])
    return "; ".join(
        f"{examples[reason]!r}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in counts[:6]
    )


def _obstacle(layer: nn.Module, engine: Engine, multiple: int) -> str | None:
    """Why a kernel could not stand in for the layer, whatever the user wishes."""
    kind = plain_type(layer)
    if isinstance(layer, Converted) and hasattr(layer, "unshard"):  # FSDP2 has wrapped it since.
        kind = nn.Linear if isinstance(layer, nn.Linear) else nn.LayerNorm
    if not isinstance(layer, (nn.Linear, nn.LayerNorm)):
        return f"{kind.__name__} has no fp8 form"
    if kind not in (nn.Linear, nn.LayerNorm):
        return f"{kind.__name__} is a subclass, whose own behaviour would be lost"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if isinstance(layer, nn.LayerNorm):
        if not engine.has_layernorm:
            return f"{engine.name} has no LayerNorm"
        if layer.weight is None or layer.bias is None:
            return f"{engine.name}'s LayerNorm always has a weight and a bias"
    if layer._parameters.keys() != {"weight", "bias"}:
        return "its parameters are not just a weight and a bias"
    held = type(local_part(layer.weight))
    if held is not (torch.Tensor if is_sharded(layer.weight) else nn.Parameter):
        return f"its weight is a {held.__name__}"
    if layer.weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {layer.weight.dtype}"
    widths = layer.weight.shape
    if isinstance(layer, nn.Linear) and any(n == 0 or n % multiple for n in widths):
        return f"{_shape(layer)} is not in multiples of {multiple}"
    return None


def _shape(layer: nn.Linear) -> str:
    outputs, inputs = layer.weight.shape
    return f"{inputs} -> {outputs}"


def _parse(option: str, selector: Selector) -> tuple[str, ...] | Predicate:
    if callable(selector) and not isinstance(selector, (type, nn.Module)):
        return selector
    single = isinstance(selector, str) or not isinstance(selector, Iterable)
    patterns: tuple[object, ...] = (selector,) if single else tuple(selector)  # type: ignore[arg-type]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"{option} takes glob patterns of module names, or a function of (name, module), "
            f"not {selector!r}."
        )
    return tuple(map(str, patterns))


def _selects(selector: tuple[str, ...] | Predicate, layer: nn.Module, names: list[str]) -> bool:
    if callable(selector):
        return any(selector(name, layer) for name in names)
    return any(fnmatchcase(name, pattern) for name in _with_parents(names) for pattern in selector)


def _with_parents(names: list[str]) -> Iterator[str]:
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[:end]) for end in range(len(parts) + 1))
