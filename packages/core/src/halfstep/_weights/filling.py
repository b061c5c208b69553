"""Fills a model in place from files of weights. Each rank reads the boxes that it holds."""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from halfstep._checkpoint import boxes
from halfstep._checkpoint.archive import unstorable
from halfstep._checkpoint.models import is_same
from halfstep._checkpoint.tensor_files import Stored
from halfstep._shards import Box, own_slices, plain_part
from halfstep._text import some
from halfstep._weights import locating, peft_names, transformers_names
from halfstep._weights.drafts import locked
from halfstep._weights.saved import Saved
from halfstep._weights.writing import outline

_MISSING, _MISSHAPEN = "Missing from the file", "Shapes differ"


class Filling:
    """Making one raises ValueError if the file does not fit, and changes nothing."""

    def __init__(self, model: nn.Module, source: Path | Saved, strict: bool) -> None:
        state = model.state_dict(keep_vars=True).items()
        self._live = {k: v for k, v in state if not k.endswith("_extra_state")}
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._own = {*map(id, model.parameters()), *map(id, model.buffers())}
        self._model = transformers_names.with_own_classes(model)
        self._base = peft_names.base_of(self._model)
        self.sources: dict[Tensor, Stored] = {}
        self.unfilled: list[str] = []
        """The keys that the file should have had, and that keep their values."""
        self.unused: list[str] = []
        if isinstance(source, Saved):
            self._match(
                {key: key for key in self._live if key not in source.left_out}, source.tensors
            )
        else:
            with (
                locked(source if source.is_dir() else source.parent)
                if source.exists()
                else nullcontext()
            ):
                found = locating.read(path := locating.locate(source))
            self._match(*self._find(path, found))
        if not strict:
            self._problems[_MISSING] = self._problems[_MISSHAPEN] = []
        self._raise_problems()

    @torch.no_grad()
    def apply(self, lazy: bool) -> None:
        for tensor, stored in self.sources.items():
            local, own = plain_part(tensor), own_slices(tensor)
            if lazy:  # which would compile each slice
                local.copy_(stored.read(own).to(local.dtype))
                continue
            for box in stored.blocks(own):
                local[boxes.within(box, own)] = stored.read(box)

    def _find(
        self, path: Path, found: dict[str, Stored]
    ) -> tuple[dict[str, str], dict[str, Stored]]:
        """The name of each key that this kind of file holds, and its tensors by those names."""
        live = self._live
        outlines = {key: outline(tensor) for key, tensor in live.items()}
        in_base = peft_names.base_names(self._model, live)
        in_adapter = peft_names.adapter_names(self._model, outlines)
        if any(name in found and name not in live for name in in_adapter.values()):
            names = in_adapter | {key: key for key in found if key in live}  # such as embeddings
            self._problems["Only in the file"] += sorted(found.keys() - names.values())
            self._problems["Settings differ"] += peft_names.scale_differences(
                self._model, path.parent
            )
            return names, found
        if path.name == "adapter_model.safetensors" and found.keys().isdisjoint(live):
            raise ValueError(
                "It holds an adapter that this model does not have. Wrap the model in a matching "
                "one before rt.prepare. Adapters that learn prompts load only through PEFT."
            )
        if any(key in found and in_base.get(key) != key for key in live):  # wrapped, as exported
            return {key: key for key in live}, found
        peft_names.check_base_can_change(self._model)
        exported = found.keys() == live.keys() and not path.with_name("config.json").exists()
        if transformers_names.is_transformers_model(self._base) and not exported:
            unwrapped = {name: outlines[key] for key, name in in_base.items()}
            found = transformers_names.as_in_model(self._base, found, unwrapped)
        return in_base, found

    def _match(self, names: dict[str, str], found: dict[str, Stored]) -> None:
        tied: dict[Tensor, list[str]] = defaultdict(list)
        for key, name in names.items():
            tied[self._live[key]].append(name)
        keys = {self._live[key]: key for key in reversed(names)}
        for tensor, key in keys.items():
            if id(tensor) not in self._own:
                _require_as_stored(key, tensor, found.get(tied.pop(tensor)[0]))
            elif not hasattr(tensor, "__tensor_flatten__") and (problem := unstorable(tensor)):
                raise ValueError(f"{key} cannot be filled: {problem}.")
        # A file has a tied weight under one name, and an adapter may copy it under the other.
        for own in tied.values():
            if stored := next((found[name] for name in own if name in found), None):
                found = dict.fromkeys(own, stored) | found
        for tensor, own in tied.items():
            present = {name: found[name] for name in own if name in found}
            if present and self._fits(tensor, present):
                self.sources[tensor] = next(iter(present.values()))
                continue
            self.unfilled.append(keys[tensor])
            if not present and not all(transformers_names.may_lack(self._base, n) for n in own):
                self._problems[_MISSING].append(own[0])
        known = {*names.values(), *(name for name, _ in self._base.named_buffers())}
        self.unused = [
            name
            for name in found
            if name not in known and not transformers_names.may_pass_over(self._base, name)
        ]

    def _fits(self, tensor: Tensor, present: dict[str, Stored]) -> bool:
        (first_name, first), local = next(iter(present.items())), plain_part(tensor)
        for name, stored in present.items():
            if stored.shape != tensor.shape:
                title = _MISSHAPEN
                problem = f"{name} is {list(stored.shape)} there and {list(tensor.shape)} here"
            elif unstorable(local):
                title = "Not plain tensors, so load them before you quantize"
                problem = f"{name} is a {type(local).__name__}"
            elif _kind(stored.dtype) != _kind(tensor.dtype):
                title = "Dtypes that do not convert, as in a quantized file"
                problem = f"{name} is {stored.dtype} there and {tensor.dtype} here"
            elif stored is not first and not _equal(stored, first, own_slices(tensor)):
                title = "Tied here, but different in the file, so untie them before rt.prepare"
                problem = f"{name} and {first_name}"
            else:
                continue
            self._problems[title].append(problem)
            return False
        return True

    def _raise_problems(self) -> None:
        problems = [f"{title}: {some(items)}." for title, items in self._problems.items() if items]
        if not self.sources and not problems:
            problems.append("It has none of the model's tensors.")
        if problems and self.unused and not self._problems["Only in the file"]:
            problems.append(f"Only in the file: {some(self.unused)}.")
        if self.sources and (self._problems[_MISSING] or self._problems[_MISSHAPEN]):
            problems.append("To keep the model's own values there, pass strict=False.")
        if problems:
            raise ValueError(" ".join(problems + transformers_names.advice_on_version(self._base)))


def _require_as_stored(key: str, tensor: Tensor, stored: Stored | None) -> None:
    if stored is None or not is_same(tensor, stored.read()):
        raise ValueError(
            f"The model's state_dict makes {key} anew, as a quantized layer does, so it cannot be "
            "filled in place, and the file has other values. Build and quantize the same base, or "
            "use from_pretrained or load_state_dict."
        )


def _equal(one: Stored, other: Stored, own: Box) -> bool:
    pairs = ((one.read(box), other.read(box)) for box in one.blocks(own))
    return all(torch.equal(a, b.to(a.dtype)) for a, b in pairs)


def _kind(dtype: torch.dtype) -> object:
    """Values convert only within a kind. fp8 ones mean nothing without their scales."""
    if dtype.is_floating_point:
        return float if dtype.itemsize > 1 else dtype
    return complex if dtype.is_complex else int
