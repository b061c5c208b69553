"""How transformers' files name and arrange a model's tensors. Its own tables and code decide.

transformers is imported only for its own models. Version 5.3 is the first whose tables serve.
"""

import copy
import functools
import importlib
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._checkpoint.tensor_files import Stored
from halfstep._shards import Box, own_class
from halfstep._text import some
from halfstep._weights import writing

_Sources = dict[str, list[tuple[str, Stored]]]
"""The names and tensors that match each pattern of a conversion."""
_LAYER = re.compile(r"(.*?\.\d+\.)?")


def is_transformers_model(model: object) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def advice_on_version(model: object) -> list[str]:
    found = sys.modules["transformers"].__version__ if is_transformers_model(model) else "5.3"
    if tuple(map(int, found.split(".")[:2])) >= (5, 3):
        return []
    return [
        f"transformers {found} may rename tensors out of halfstep's sight. Upgrade to 5.3 or later."
    ]


def with_own_classes(model: nn.Module) -> Any:
    """A twin that shares the model's tensors, and has the classes that FSDP2 replaced.

    Hugging Face's libraries go by a class's name and module.
    """

    @functools.cache
    def twin(module: nn.Module) -> nn.Module:
        if all(own_class(each) is type(each) for each in module.modules()):
            return module
        other: Any = object.__new__(own_class(module))
        children = {name: c if c is None else twin(c) for name, c in module._modules.items()}
        vars(other).update(vars(module), _modules=children)
        return other

    return twin(model)


def as_in_model(
    model: Any, found: Mapping[str, Stored], outlines: Mapping[str, Tensor]
) -> dict[str, Stored]:
    """A file's tensors, renamed, fused or split as `from_pretrained` would.

    `outlines` is the model's state dict. What it has no place for keeps the file's name.
    """
    prefix = model.base_model_prefix

    def fitted(key: str) -> str:
        forms = (key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}")
        return next((form for form in forms if form in outlines), key)

    if (loading := _conversions()) is None:
        return {fitted(key): stored for key, stored in found.items()}
    table = importlib.import_module("transformers.conversion_mapping")
    rules = table.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, Stored] = {}
    groups: dict[str, _Sources] = defaultdict(lambda: defaultdict(list))
    for key in sorted(found, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters)
        if fitted(name) not in outlines:
            result[fitted(key)] = found[key]
        elif pattern is None:
            result[fitted(name)] = found[key]
        else:
            groups[fitted(name)][pattern].append((key, found[key]))
    for name, sources in groups.items():
        conversion = _Conversion(
            _Unwrapped(model, outlines), by_pattern[next(iter(sources))], name, sources
        )
        result |= {key: _Converted(conversion, key, t) for key, t in conversion.outlines().items()}
    return result


def may_lack(model: Any, key: str) -> bool:
    return _matches(getattr(model, "_keys_to_ignore_on_load_missing", None), key)


def may_pass_over(model: Any, key: str) -> bool:
    """Old files carry buffers that models now compute."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return _matches([*patterns, r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"], key)


def as_in_files(
    model: Any, outlines: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str], list[writing.Part]]:
    """Undo the conversions, as `save_pretrained` does.

    Returns the outlines of all entries, the key of each entry that is at most renamed, and the
    parts that make the others, a layer at a time.
    """
    if (loading := _conversions()) is None:
        return dict(outlines), {key: key for key in outlines}, []
    revert = functools.partial(loading.revert_weight_conversion, model)
    entries, keys = revert(dict(outlines)), {id(t): key for key, t in outlines.items()}
    renamed = {name: keys.pop(id(t)) for name, t in entries.items() if id(t) in keys}
    layers: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for key in keys.values():
        layers[_LAYER.findall(key)[0]][key] = outlines[key]
    parts = [writing.Part([*layer], [*revert(dict(layer))], revert) for layer in layers.values()]
    if sorted(entries) != sorted([*renamed, *(name for part in parts for name in part.names)]):
        raise ValueError(
            "This model's original format mixes tensors of several layers, so it cannot be "
            "streamed. Pass save_original_format=False."
        )
    return entries, renamed, parts


class _Unwrapped:
    """The model as a conversion expects it, without an adapter's names for its parameters."""

    def __init__(self, model: Any, outlines: Mapping[str, Tensor]) -> None:
        self._model, self.get_parameter = model, outlines.__getitem__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _Conversion:
    """Some tensors of a file that are fused, split or rearranged to give some of the model's."""

    def __init__(self, model: Any, rule: Any, name: str, sources: _Sources) -> None:
        self._model, self._rule, self._name, self._sources = model, rule, name, sources
        first, *others = ((type(op).__name__, getattr(op, "dim", 0)) for op in rule.operations)
        self.by_rows = first == ("MergeModulelist", 0) and all(
            kind == "Concatenate" and dim > 0 for kind, dim in others
        )
        """Whether each row comes from tensors of its own, as in a stack of experts."""

    def outlines(self) -> dict[str, Tensor]:
        try:
            return self.run(lambda s: torch.empty(s.shape, dtype=s.dtype, device="meta"))
        except Exception as error:
            names = some((key for each in self._sources.values() for key, _ in each), 3)
            raise ValueError(
                f"transformers cannot make {self._name} of {names} ({error}). Check that the "
                f"folder is this model's. {' '.join(advice_on_version(self._model._model))}"
            ) from error

    def run(self, read: Callable[[Stored], Tensor], rows: slice = slice(None)) -> dict[str, Tensor]:
        rule = copy.deepcopy(self._rule)
        for pattern, members in self._sources.items():
            for key, stored in members[rows]:
                rule.add_tensor(self._name, key, pattern, read(stored))
        made = rule.convert(self._name, model=self._model, config=self._model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


class _Converted(Stored):
    def __init__(self, conversion: _Conversion, name: str, outline: Tensor) -> None:
        self.name, self.dtype, self.shape = name, outline.dtype, outline.shape
        self._conversion = conversion

    def blocks(self, box: Box) -> Iterator[Box]:
        if not self._conversion.by_rows:
            return iter([box])
        return ((slice(row, row + 1), *box[1:]) for row in range(box[0].start, box[0].stop))

    def read(self, box: Box | None = None) -> Tensor:
        if box and self._conversion.by_rows:
            return self._conversion.run(Stored.read, box[0])[self.name][(slice(None), *box[1:])]
        return self._conversion.run(Stored.read)[self.name][box or ()]


def _conversions() -> Any:
    name = "transformers.core_model_loading"
    return importlib.util.find_spec(name) and importlib.import_module(name)


def _matches(patterns: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
