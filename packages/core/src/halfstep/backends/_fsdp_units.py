"""Chooses the modules that FSDP gathers apart, which it calls units."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from halfstep.backends._shard_options import ShardOptions


def choose_units(
    root: nn.Module, options: ShardOptions, keep_fp32: Collection[str]
) -> dict[nn.Module, bool]:
    """The modules to shard, children first, and whether each gathers its weights in 16 bits."""
    named = dict(root.named_modules())
    if options.wrap is None:
        chosen = set(_blocks(root))
    else:
        selects = options.selector()
        chosen = {module for name, module in named.items() if name and selects(name, module)}
        if not chosen:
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
    # A wide module that stays with its parent keeps the parent's weights wide too.
    stranded = {m for m in wide & chosen if m not in units and list(m.parameters())}
    return {
        unit: options.cast_parameters and unit not in wide and stranded.isdisjoint(unit.modules())
        for unit in [*units, root]
    }


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers: a transformer's blocks, a ResNet's stages."""
    for child in module.children():
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and has_forward(child):
            yield child
        else:
            yield from _blocks(child)


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
