"""Applies the options to a model, after it is placed and before it is sharded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from halfstep._blocks import find_blocks, has_forward
from halfstep._divergence.watch import Watch
from halfstep._protocols import Backend, optional
from halfstep._speed import caches
from halfstep._speed.blocks import BlockRunner, restore_block, run_block_with
from halfstep._speed.channels_last import use_channels_last
from halfstep._speed.options import Speed
from halfstep.backends._shard_options import parse_shard


class SpeedPasses:
    def __init__(self, speed: Speed, backend: Backend, shard: Any, watch: Watch) -> None:
        if speed.graphs:
            if (make_recorder := optional(backend, "graph_recorder")) is None:
                raise ValueError(f"graphs=True is for GPUs. The {backend.name} backend has none.")
            make_recorder()  # which may refuse too
        if speed.graphs and shard:
            raise ValueError(
                "graphs=True replays the model on weights that stay where they are, and shard= "
                "gathers them anew each time. Drop one. compile='blocks' does go with sharding."
            )
        self.speed, self._backend, self._watch = speed, backend, watch
        self._wrap = parse_shard(shard).wrap
        self._shards = bool(shard) and backend.collectives.world_size > 1
        self._hooks: dict[nn.Module, list[Any]] = {}
        self._runners: dict[tuple[bool, bool], BlockRunner] = {}

    def check(self, modules: Sequence[nn.Module]) -> None:
        """Raise for an option that would do nothing to any of a job's first models."""
        speed, names = self.speed, " or ".join(type(module).__name__ for module in modules)
        together = "If it is meant for another model, prepare the two in one call."
        for name, asked, example in (
            ("compile", speed.compile_blocks, "compile={'blocks': MyBlock}"),
            ("recompute", speed.recompute, "recompute='layers.*'"),
        ):
            if asked and not any(self._blocks(module, asked) for module in modules):
                raise ValueError(
                    f"{name}= finds no blocks in {names}"
                    + ("" if asked is True else f" by {asked!r}")
                    + f". Name them by class or by glob, as in {example}. {together}"
                )
        if speed.fuse_loss:
            from halfstep._loss.fusion import language_models

            if not any(list(language_models(module)) for module in modules):
                raise ValueError(
                    f"fuse_loss=True cannot serve {names}, which is no language model of "
                    "transformers with a head. Leave it out, or call halfstep.linear_cross_entropy "
                    f"in the model's forward. {together}"
                )

    def apply(self, module: nn.Module) -> None:
        """Call it again when the model has changed."""
        speed, hooks = self.speed, self._hooks.setdefault(module, [])
        if speed.channels_last and not self._backend.lazy:  # whose compiler chooses layouts
            hooks += use_channels_last(module, weights=not self._shards)
        if speed.compile_blocks or speed.recompute or speed.graphs:
            hooks += caches.skip_in_training(module)
        compiled = self._blocks(module, speed.compile_blocks)
        recomputed = self._blocks(module, speed.recompute)
        for block in {*compiled, *recomputed}:
            run_block_with(self._runner(block in compiled, block in recomputed), block)
        if speed.fuse_loss:
            from halfstep._loss.fusion import fuse_loss, language_models

            hooks += [hook for model in language_models(module) for hook in fuse_loss(model)]

    def undo(self, module: nn.Module) -> None:
        for hook in self._hooks.pop(module, ()):
            hook.remove()
        for layer in module.modules() if self._runners else ():
            restore_block(layer)

    def graphs(self, module: nn.Module) -> Callable[..., Any] | None:
        """What replays the model, given the function that runs it and that one's arguments."""
        if not self.speed.graphs:
            return None
        from halfstep._graphs.replay import Graphs

        blocks = functools.partial(self._blocks, module, self.speed.compile_blocks)
        return Graphs(module, self._backend, self.speed.graphs, blocks)

    def _blocks(self, module: nn.Module, asked: Any) -> list[nn.Module]:
        blocks = find_blocks(module, self._wrap if asked is True else asked) if asked else []
        return [b for b in blocks if not isinstance(b, torch.jit.ScriptModule) and has_forward(b)]

    def _runner(self, compiles: bool, recomputes: bool) -> BlockRunner:
        if (compiles, recomputes) not in self._runners:
            options = self.speed.compile if compiles else None
            runner = BlockRunner(self._backend, options, recomputes, self._watch)
            self._runners[compiles, recomputes] = runner
        return self._runners[compiles, recomputes]
