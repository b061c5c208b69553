"""How transformers' files name and arrange a model's tensors. Its own tables and code decide.

transformers is imported only for its own models. Before version 5 it had no conversions.
"""

import copy
import functools
import importlib
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._checkpoint import export
from halfstep._checkpoint.tensor_files import Stored
from halfstep._shards import Box

_LAYER = re.compile(r"(.*?\.\d+\.)?")


def is_transformers_model(model: object) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def with_own_classes(model: nn.Module) -> Any:
    """A twin that shares the model's tensors, and has the classes that FSDP2 replaced.

    Hugging Face's libraries go by a class's name and module.
    """
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())

    @functools.cache
    def twin(module: nn.Module) -> nn.Module:
        if not any(isinstance(each, fsdp) for each in module.modules()):
            return module
        kind = next(each for each in type(module).__mro__ if not issubclass(each, fsdp))
        other: Any = object.__new__(kind)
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
    groups: dict[str, list[tuple[str, str, Stored]]] = defaultdict(list)
    for key in sorted(found, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters)
        if fitted(name) not in outlines:
            result[fitted(key)] = found[key]
        elif pattern is None:
            result[fitted(name)] = found[key]
        else:
            groups[fitted(name)].append((key, pattern, found[key]))
    for name, members in groups.items():
        conversion = _Conversion(model, by_pattern[members[0][1]], name, members)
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
) -> tuple[dict[str, Tensor], dict[str, str], list[export.Part]]:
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
    parts = [export.Part([*layer], [*revert(dict(layer))], revert) for layer in layers.values()]
    if sorted(entries) != sorted([*renamed, *(name for part in parts for name in part.names)]):
        raise ValueError(
            "This model's original format mixes tensors of several layers, so it cannot be "
            "streamed. Pass save_original_format=False."
        )
    return entries, renamed, parts


class _Conversion:
    """Some tensors of a file that are fused, split or rearranged to give some of the model's."""

    def __init__(
        self, model: Any, rule: Any, name: str, members: list[tuple[str, str, Stored]]
    ) -> None:
        self._model, self._rule, self._name, self._members = model, rule, name, members

    def outlines(self) -> dict[str, Tensor]:
        sources = [stored for _, _, stored in self._members]
        try:
            return self._run([torch.empty(s.shape, dtype=s.dtype, device="meta") for s in sources])
        except Exception as error:
            raise ValueError(
                f"transformers cannot make {self._name} of {sources[0].name} and "
                f"{len(sources) - 1} more ({error}). Check that the folder is this model's."
            ) from error

    def read(self) -> dict[str, Tensor]:
        return self._run([stored.read() for _, _, stored in self._members])

    def _run(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self._rule)
        for key, pattern, _ in self._members:
            rule.add_tensor(self._name, key, pattern, tensors.pop(0))
        made = rule.convert(self._name, model=self._model, config=self._model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


class _Converted(Stored):
    is_plain = False

    def __init__(self, conversion: _Conversion, name: str, outline: Tensor) -> None:
        self.name, self.dtype, self.shape = name, outline.dtype, outline.shape
        self._conversion = conversion

    def read(self, box: Box | None = None) -> Tensor:
        return self._conversion.read()[self.name][box or ()]


def _conversions() -> Any:
    name = "transformers.core_model_loading"
    return importlib.util.find_spec(name) and importlib.import_module(name)


def _matches(patterns: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
