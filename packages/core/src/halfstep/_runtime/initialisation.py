"""Gives values to the tensors of a model that was built on the meta device.

The model's rules are written for whole tensors. So they run once for each group of layers, with
that group whole and all others on the meta device, and each rank keeps its part of the result.
"""

import contextlib
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep._checkpoint.models import some
from halfstep._errors import HalfstepError, warn
from halfstep._runtime.init_rules import is_from_transformers, rules_of
from halfstep._shards import local_part
from halfstep.backends._filling import fill, meta_like

_GROUPS = 64
_UNSET = 0xFF
"""In every byte. As a float, that is NaN."""


class AsBuilt(NamedTuple):
    dtype: torch.dtype
    writes: int
    """How often the constructor wrote to it."""


def empty_tensors(module: nn.Module) -> dict[str, AsBuilt]:
    return {n: AsBuilt(t.dtype, t._version) for n, t in _tensors(module).items() if t.is_meta}


def initialise(
    module: nn.Module, empty: Mapping[str, AsBuilt], seed: int, device: torch.device
) -> None:
    """The values depend on the seed and the kind of device, but not on how the model is sharded."""
    live, rules = _tensors(module), rules_of(module)
    names_of: dict[Tensor, list[str]] = {}
    for name, tensor in live.items():
        names_of.setdefault(tensor, []).append(name)
    unfilled, overwritten, failure = [], [], ""
    with _on_meta(module), torch.no_grad():
        for index, group in enumerate(_groups({live[n]: n for n in empty})):
            affected = {owner for t in group for name in names_of[t] for owner in _owners(name)}
            for tensor, name in group.items():
                _place(module, names_of[tensor], _unset(tensor, empty[name].dtype, device))
            try:
                with _seeded(seed + index, device):
                    for owner, rule in rules:
                        if owner in affected:
                            rule()
            except Exception as error:  # It matters only if no file is loaded.
                failure = f" Its rules raised {type(error).__name__}: {error}."
                for tensor, name in group.items():
                    _place(module, names_of[tensor], _unset(tensor, empty[name].dtype, device))
            for tensor, name in group.items():
                whole = _find(module, name)
                if _is_unset(whole):
                    unfilled.append(name)
                elif whole._version < empty[name].writes:
                    owners = map(module.get_submodule, _owners(name))
                    overwritten += [] if any(map(is_from_transformers, owners)) else [name]
                fill(tensor, whole)
                _place(module, names_of[tensor], _stand_in(tensor))
                del whole
    if unfilled:
        _Refusal(module, unfilled, failure)
    if overwritten:
        warn(
            f"The constructor writes to {some(overwritten, 5)} more often than the model's rules "
            "for initialising do, and those writes were lost on the meta device. Unless you load "
            "weights next, move them to a reset_parameters or init_weights method."
        )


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
                f"{self._failure} Call rt.load_weights(model, path) after rt.prepare, or give the "
                "module that owns them a reset_parameters method."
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
        for name, tensor in live.items():
            _place(module, [name], _stand_in(tensor))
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
    # Through .data, so that only the rules' writes are counted.
    return _alike(raw.fill_(_UNSET).view(dtype).view(like.shape).data, like)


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
