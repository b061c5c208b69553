"""Compiles and recomputes a model's blocks.

A block's class becomes a subclass of the same name, as under FSDP2. So its parameters, names and
hooks stay as they are, and sharding's hooks stay outside what is compiled. A copy is plain again.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import nn

from halfstep._divergence.watch import Watch
from halfstep._errors import warn
from halfstep._protocols import Backend
from halfstep._speed import caches
from halfstep._speed.recomputing import recompute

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
        self._plain = _Call(backend)
        self._compiled: Any = None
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
        if not (self._recomputes and torch.is_grad_enabled()):
            return self._run(forward, block, False, args, kwargs)
        # A compiler recomputes best, but would read a buffer after the block has changed it.
        if (torch.compiler.is_compiling() or self._compiles()) and not list(block.buffers()):
            return self._run(forward, block, True, args, kwargs)
        once = functools.partial(self._run, forward, block, False)
        return torch.compiler.disable(recompute)(self._backend, block, once, args, kwargs)

    def _compiles(self) -> bool:
        return self._compiled is not None and not self._watch.active

    def _run(self, *given: Any) -> Any:
        if torch.compiler.is_compiling() or not self._compiles():
            return self._plain.forward(*given)
        with compiler_settings():
            return self._compiled(*given)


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


def compiler_settings() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    wanted = {
        "recompile_limit": max(_VARIANTS, getattr(config, "recompile_limit", 0)),
        # Or a block with a hook on one of its layers would run another block's code, without it.
        "skip_nnmodule_hook_guards": False,
        # Or Dynamo gives up on a checkpoint that has any side effect.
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
