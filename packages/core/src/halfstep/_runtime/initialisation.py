"""Gives values to the tensors of a model that was built on the meta device.

What the constructor wrote is written again. Where that cannot be, the model's own rules run. They
are written for whole tensors, so they run once for each group of layers, with that group whole and
all others on the meta device, and each rank keeps its part of the result.
"""

import contextlib
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep._errors import HalfstepError
from halfstep._runtime.init_rules import is_from_transformers, rules_of_layers, rules_of_models
from halfstep._runtime.writes import AS_BUILT, Write, noting_writes, writes_of
from halfstep._shards import is_sharded, local_part
from halfstep._text import some
from halfstep.backends._filling import fill, meta_like

_GROUPS = 64
_UNSET = 0xFF
"""In every byte. As a float, that is NaN."""


class AsBuilt(NamedTuple):
    dtype: torch.dtype
    writes: list[Write] | None
    """What gives it the constructor's values. None leaves that to the rules, and none to a file."""


def empty_tensors(module: nn.Module) -> dict[str, AsBuilt]:
    empty = {name: tensor for name, tensor in _tensors(module).items() if tensor.is_meta}
    for prefix, layer in module.named_modules():
        for key, as_built in vars(layer).pop(AS_BUILT, {}).items():
            now = empty.get(name := f"{prefix}.{key}".lstrip("."))
            if (
                now is not None
                and is_sharded(now)
                and not now._version
                and now.shape == as_built.shape
            ):
                empty[name] = as_built
    if not empty:
        return {}
    by_layers, by_all, counts = _rehearse(module)
    built = {name: _looks(tensor) for name, tensor in empty.items()}
    # If the constructor never called the model's rules, they are meant to run after it.
    were_called = any(built[name] == by_all[name] != by_layers[name] for name in empty)

    def writes(name: str, tensor: Tensor) -> list[Write] | None:
        own, by_rules = writes_of(tensor), by_all[name]
        if own is None:  # built with torch.device("meta"), which leaves only a count of writes
            is_theirs = any(is_from_transformers(module.get_submodule(o)) for o in _owners(name))
            return None if is_theirs or tensor._version <= counts[name] else []
        if not own or (by_rules != by_layers[name] and not were_called):
            return None
        if all(each.operation for each in own):
            return own
        return None if by_rules and built[name][-len(by_rules) :] == by_rules else []

    return {name: AsBuilt(tensor.dtype, writes(name, tensor)) for name, tensor in empty.items()}


def _rehearse(
    module: nn.Module,
) -> tuple[dict[str, list[object]], dict[str, list[object]], dict[str, int]]:
    """What the layers' rules write to each tensor, what all rules do, and how often."""
    found = []
    with _on_meta(module), torch.no_grad(), torch.random.fork_rng([]):
        for rules in rules_of_layers(module), rules_of_models(module):
            with contextlib.suppress(Exception), noting_writes():  # `initialise` reports it
                for _, rule in rules:
                    rule()
            found.append({name: _looks(tensor) for name, tensor in _tensors(module).items()})
        return found[0], found[1], {name: t._version for name, t in _tensors(module).items()}


def _looks(tensor: Tensor) -> list[object]:
    return [each.looks() for each in writes_of(tensor) or ()]


def initialise(
    module: nn.Module, empty: Mapping[str, AsBuilt], seed: int, device: torch.device
) -> None:
    """The values depend on the seed and the kind of device, but not on how the model is sharded."""
    live, rules = _tensors(module), rules_of_layers(module) + rules_of_models(module)
    names_of: dict[Tensor, list[str]] = {}
    for name, tensor in live.items():
        names_of.setdefault(tensor, []).append(name)
    # Tensors that were copied from each other share their writes, and so come out equal.
    seeds = {
        write: seed - 1 - at
        for at, write in enumerate(w for e in empty.values() for w in e.writes or ())
    }
    unfilled, failure = [], ""
    with _on_meta(module), torch.no_grad():
        for index, group in enumerate(_groups({live[n]: n for n in empty})):
            ruled = {tensor: name for tensor, name in group.items() if empty[name].writes is None}
            affected = {owner for t in ruled for name in names_of[t] for owner in _owners(name)}
            for tensor, name in ruled.items():
                _place(module, names_of[tensor], _unset(tensor, empty[name].dtype, device))
            try:
                with _seeded(seed + index, device):
                    for owner, rule in rules:
                        if owner in affected:
                            rule()
            except Exception as error:  # It matters only if no file is loaded.
                failure, ruled = f" Its rules raised {type(error).__name__}: {error}.", {}
            for tensor, name in group.items():
                whole = (
                    _find(module, name)
                    if tensor in ruled
                    else _unset(tensor, empty[name].dtype, device)
                )
                for write in empty[name].writes or ():
                    with _seeded(seeds[write], device):
                        write.repeat_on(whole)
                if _is_unset(whole):
                    unfilled.append(name)
                fill(tensor, whole)
                _place(module, names_of[tensor], _stand_in(tensor))
                del whole
    if unfilled:
        _Refusal(module, unfilled, failure)


class _Refusal:
    """A hook that stops a forward until the tensors have been filled, in whichever way."""

    def __init__(self, root: nn.Module, names: list[str], failure: str) -> None:
        self._root, self._names, self._failure = root, names, failure
        layers = {root.get_submodule(owner) for name in names for owner in _owners(name)}
        self._hooks = [layer.register_forward_pre_hook(self) for layer in layers]

    def __call__(self, *_: Any) -> None:
        live = _tensors(self._root)
        if left := [n for n in self._names if n in live and _is_unset(local_part(live[n]))]:
            raise HalfstepError(
                f"This model was built on the meta device, and nothing has filled {some(left, 8)}."
                f"{self._failure} Call rt.load_weights(model, path) after rt.prepare, or set their "
                "values in a reset_parameters method that the constructor calls."
            )
        for hook in self._hooks:
            hook.remove()


def _groups(names: dict[Tensor, str]) -> Iterator[dict[Tensor, str]]:
    """The largest layers come first, while most shards take no memory yet."""
    layers: dict[str, dict[Tensor, str]] = {}
    for tensor, name in names.items():
        layers.setdefault(name.rpartition(".")[0], {})[tensor] = name
    room, group = _size(names) / _GROUPS, dict[Tensor, str]()
    for layer in sorted(layers.values(), key=_size, reverse=True):
        group |= layer
        if _size(group) >= room:
            yield group
            group = {}
    if group:
        yield group


def _size(tensors: Mapping[Tensor, str]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _owners(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _table(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    owner, _, key = name.rpartition(".")
    layer = module.get_submodule(owner)
    return layer._parameters if key in layer._parameters else layer._buffers, key


def _find(module: nn.Module, name: str) -> Tensor:
    table, key = _table(module, name)
    return table[key]


def _place(module: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        table, key = _table(module, name)
        table[key] = tensor


@contextlib.contextmanager
def _on_meta(module: nn.Module) -> Iterator[None]:
    """Out of the rules' reach, which would overwrite a pretrained part too."""
    live = _tensors(module)
    try:
        stand_ins = {tensor: _stand_in(tensor) for tensor in live.values()}
        for name, tensor in live.items():
            _place(module, [name], stand_ins[tensor])
        yield
    finally:
        for name, tensor in live.items():
            _place(module, [name], tensor)


def _stand_in(tensor: Tensor) -> Tensor:
    return _alike(meta_like(tensor), tensor)


def _alike(values: Tensor, like: Tensor) -> Tensor:
    return nn.Parameter(values, like.requires_grad) if isinstance(like, nn.Parameter) else values


def _unset(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = like.numel() * dtype.itemsize
    if device.type == "cpu" and size:  # pages of its own, which an allocator cannot hold on to
        raw = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    else:
        raw = torch.empty(size, dtype=torch.uint8, device=device)
    return _alike(raw.fill_(_UNSET).view(dtype).view(like.shape), like)


def _is_unset(tensor: Tensor) -> bool:
    if not tensor.numel():
        return False
    if tensor.is_floating_point():
        return bool(tensor.max().isnan())
    return bool(tensor.flatten().view(torch.uint8).min() == _UNSET)


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if others:
            torch.get_device_module(device).manual_seed(seed)
        yield
