"""Compiles and recomputes a model's blocks.

A block's class becomes a subclass of the same name, as under FSDP2. So its parameters, names and
hooks stay as they are, and sharding's hooks stay outside what is compiled. A copy is plain again.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from halfstep._divergence.watch import Watch
from halfstep._errors import warn
from halfstep._protocols import Backend
from halfstep._speed import caches

Forward = Callable[..., Any]

_RUNNER = "_halfstep_runner"
_VARIANTS = 64  # of all blocks together, by class, sizes, mask and mode. torch's own limit is 8.


class BlockRunner:
    """One compiled function serves all blocks, which are its argument."""

    def __init__(
        self,
        backend: Backend,
        compile_options: dict[str, Any] | None,
        recomputes: bool,
        watch: Watch,
    ) -> None:
        self._backend, self._recomputes, self._watch = backend, recomputes, watch
        self._plain, self._compiled = _Call(backend), None
        if compile_options is not None:
            self._compiled = backend.compile(self._plain, **compile_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, forward: Forward, block: nn.Module, args: Any, kwargs: Any) -> Any:
        if caches.is_given(args, kwargs):
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                warn(
                    "Blocks that fill a cache of keys and values are neither compiled nor "
                    "recomputed. Call model.train(), and leave use_cache and past_key_values out."
                )
            return forward(block, *args, **kwargs)
        recomputes = self._recomputes and torch.is_grad_enabled()
        if recomputes and list(block.buffers()):  # which a compiler would read after their change
            return torch.compiler.disable(self._with_buffers)(forward, block, args, kwargs)
        return self._run(forward, block, recomputes, args, kwargs)

    def _run(self, *given: Any) -> Any:
        if self._compiled is None or torch.compiler.is_compiling() or self._watch.active:
            return self._plain.forward(*given)
        with compiler_settings():
            return self._compiled(*given)

    def _with_buffers(self, forward: Forward, block: nn.Module, args: Any, kwargs: Any) -> Any:
        buffers = _Buffers(block)

        def run(kwargs: Any, *args: Any) -> Any:
            with buffers.noting() if buffers.changed is None else buffers.as_they_were():
                return self._run(forward, block, False, args, kwargs)

        return self._backend.checkpoint(run, kwargs, *args)


class _Call(nn.Module):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def forward(
        self, forward: Forward, block: nn.Module, recomputes: bool, args: Any, kwargs: Any
    ) -> Any:
        def run(kwargs: Any, *args: Any) -> Any:
            return forward(block, *args, **kwargs)

        return self._backend.checkpoint(run, kwargs, *args) if recomputes else run(kwargs, *args)


class _Buffers:
    """A block's second run gets copies of those that its first met, so statistics move once."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self.changed: dict[tuple[nn.Module, str], Tensor] | None = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = {place: (b, b._version, b.clone()) for place, b in self._current().items()}
        yield
        after = self._current()
        self.changed = {
            place: copy
            for place, (buffer, version, copy) in before.items()
            if after.get(place) is not buffer or buffer._version != version
        }

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        current = self._current()
        for (layer, name), buffer in (current | (self.changed or {})).items():
            layer._buffers[name] = buffer.clone()
        try:
            yield
        finally:
            for (layer, name), buffer in current.items():
                layer._buffers[name] = buffer

    def _current(self) -> dict[tuple[nn.Module, str], Tensor]:
        layers = self._block.modules()
        return {(m, name): b for m in layers for name, b in m.named_buffers(recurse=False)}


def compiler_settings() -> AbstractContextManager[Any]:
    """Dynamo gives up on a checkpoint that has side effects, unless it may run them just once."""
    from torch._dynamo import config

    wanted = {
        "recompile_limit": max(_VARIANTS, getattr(config, "recompile_limit", 0)),
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    }
    return config.patch({name: value for name, value in wanted.items() if hasattr(config, name)})


def run_block_with(runner: BlockRunner, block: nn.Module) -> None:
    if not hasattr(type(block), _RUNNER):
        block.__class__ = _as_block(cast(Any, type(block)))
    vars(block)[_RUNNER] = runner


def restore_block(block: nn.Module) -> None:
    """A class that FSDP2 has put on top stays, and runs the plain forward."""
    vars(block).pop(_RUNNER, None)
    if _RUNNER in vars(type(block)):
        (block.__class__,) = type(block).__bases__


@functools.cache
def _as_block(plain: Any) -> type:
    own = plain.forward

    @functools.wraps(own)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        runner = self._halfstep_runner
        return own(self, *args, **kwargs) if runner is None else runner(own, self, args, kwargs)

    def as_plain(self: Any, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != _RUNNER}
        return object.__new__, (plain,), state

    members = {"forward": forward, "__reduce_ex__": as_plain, _RUNNER: None}
    return type(plain.__name__, (plain,), members | {"__module__": plain.__module__})
