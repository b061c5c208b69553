"""Chooses the modules that FSDP gathers apart, which it calls units."""

import logging
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor, nn

from halfstep._blocks import find_blocks, has_forward
from halfstep.backends._reducers import sparse_weights
from halfstep.backends._shard_options import ShardOptions

_LARGE = 10**8


def choose_units(
    root: nn.Module, options: ShardOptions, keep_fp32: Collection[str]
) -> dict[nn.Module, bool]:
    """The modules to shard, children first, and whether each gathers its weights in 16 bits."""
    named = dict(root.named_modules())
    chosen = set(find_blocks(root, options.wrap))
    if options.wrap is None:  # LayerDrop passes over other blocks on each rank
        chosen -= {b for m in named.values() if _drops_layers(m) for b in _own_blocks(m)}
    elif not chosen and options.wrap:
        raise ValueError(f"shard's wrap={options.wrap!r} selects no module of this model.")
    wide: set[nn.Module] = set()
    if options.cast_parameters:
        wide = {module for name in keep_fp32 for module in root.get_submodule(name).modules()}
        wide |= {m for m in named.values() if isinstance(m, nn.modules.batchnorm._NormBase)}
        chosen |= {
            c
            for m in named.values()
            if m not in wide or not has_forward(m)
            for c in m.children()
            if c in wide
        }

    uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False))

    def can_stand_alone(module: nn.Module) -> bool:
        """Tied weights must share a unit, so a module that lends one out stays with its parent."""
        own = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        return has_forward(module) and bool(own) and all(uses[p] == n for p, n in own.items())

    units = [m for m in reversed(named.values()) if m in chosen and can_stand_alone(m)]
    outside = _size(root) - sum(map(_size, units))
    if options.wrap is None and outside > max(_LARGE, _size(root) // 2):
        logging.getLogger("halfstep").warning(
            f"{outside:,} of this model's parameters are in no block, so they are gathered all at "
            "once. Name its blocks in shard={'wrap': ...}."
        )
    # A wide module that stays with its parent keeps the parent's weights wide too.
    stranded = {m for m in wide & chosen if m not in units and list(m.parameters())}
    return {
        unit: options.cast_parameters and unit not in wide and stranded.isdisjoint(unit.modules())
        for unit in [*units, root]
    }


def left_whole(root: nn.Module, units: Collection[nn.Module]) -> set[Tensor]:
    """FSDP can neither split a scalar, nor reduce a sparse gradient or two dtypes in one unit."""
    taken: set[Tensor] = set()
    whole = sparse_weights(root) | {p for p in root.parameters() if not p.ndim}
    for unit in units:
        own = {p for p in unit.parameters() if p.requires_grad} - taken
        taken |= own
        if any(p.dtype.itemsize == 2 for p in own):
            whole |= {p for p in own if p.dtype is torch.float32}
    return whole


def _own_blocks(module: nn.Module) -> list[nn.Module]:
    return [block for stack in module.children() for block in stack.children()]


def _drops_layers(module: nn.Module) -> bool:
    owners = module, getattr(module, "config", None)
    return any(getattr(owner, "layerdrop", 0) for owner in owners)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
