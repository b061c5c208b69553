"""Runs a block again in the backward, in the very state in which it first ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from halfstep._checkpoint import generators
from halfstep._protocols import Backend
from halfstep._tree import with_new_containers

Buffers = dict[tuple[nn.Module, str], Tensor]


def recompute(
    backend: Backend, block: nn.Module, run: Callable[[Any, Any], Any], args: Any, kwargs: Any
) -> Any:
    """torch's checkpoint repeats its own generators, but not Python's, nor buffers or lists."""
    changed: Buffers | None = None
    drawn = generators.capture()

    def first_or_again(own_kwargs: Any, *own_args: Any) -> Any:
        nonlocal changed
        if changed is None:
            with _noting_changes(block, changed := {}):
                return run(args, kwargs)
        with generators.preserved(), _on_copies(block, changed):
            generators.restore(drawn)
            return run(*with_new_containers((own_args, own_kwargs)))

    return backend.checkpoint(first_or_again, *with_new_containers((kwargs, *args)))


@contextmanager
def _noting_changes(block: nn.Module, changed: Buffers) -> Iterator[None]:
    before = {place: (b, b._version, b.clone()) for place, b in _buffers(block).items()}
    yield
    after = _buffers(block) if before else {}
    for place, (buffer, version, copy) in before.items():
        if after.get(place) is not buffer or buffer._version != version:
            changed[place] = copy


@contextmanager
def _on_copies(block: nn.Module, earlier: Buffers) -> Iterator[None]:
    """Of all buffers, since BatchNorm's statistics change without a new version."""
    current = _buffers(block)
    for (layer, name), buffer in (current | earlier).items():
        layer._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for (layer, name), buffer in current.items():
            layer._buffers[name] = buffer


def _buffers(block: nn.Module) -> Buffers:
    return {(m, name): b for m in block.modules() for name, b in m.named_buffers(recurse=False)}
