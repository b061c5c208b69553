"""A model's blocks: the parts that are compiled, recomputed and sharded one at a time."""

from collections import Counter
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

_STACKS = (nn.ModuleList, nn.Sequential)


def find_blocks(root: nn.Module, named: Any = None) -> list[nn.Module]:
    """Those that the user `named`, else those that the model declares, else its stacks' members."""
    if named is not None:
        return [m for name, m in root.named_modules() if name and _selects(named, name, m)]
    declared = list(_declared(root, ()))
    # A model may also declare parts that it has just one of, such as its embeddings.
    counts = Counter(name for name, _, _ in declared)
    blocks = [block for name, block, stacked in declared if stacked or counts[name] > 1]
    blocks = blocks or list(_stacked(root))
    return [block for block in dict.fromkeys(blocks) if next(block.parameters(), None) is not None]


def names_blocks(value: Any) -> bool:
    """Whether it is a class, a glob, a collection of those, or a function of name and module."""
    several = isinstance(value, (list, tuple, set, frozenset))
    return callable(value) or all(
        isinstance(v, (str, type)) for v in (value if several else [value])
    )


def matches(name: str, pattern: str) -> bool:
    """A star stays within one level, so that "blocks.*" means the blocks and not their layers."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _selects(named: Any, name: str, module: nn.Module) -> bool:
    if isinstance(named, type):
        return isinstance(module, named)
    if isinstance(named, str):
        return matches(name, named)
    if callable(named):
        return bool(named(name, module))
    return any(_selects(each, name, module) for each in named)


def _declared(module: nn.Module, classes: Collection[str]) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each as the class name that transformers or diffusers lists, and whether it is in a stack."""
    own = getattr(module, "_repeated_blocks", None) or getattr(module, "_no_split_modules", None)
    classes = {*classes, *(own or ())}
    for child in module.children():
        if names := [kind.__name__ for kind in type(child).__mro__ if kind.__name__ in classes]:
            yield names[0], child, isinstance(module, _STACKS)
        elif classes or not isinstance(module, nn.ModuleDict):
            yield from _declared(child, classes)


def _stacked(module: nn.Module) -> Iterator[nn.Module]:
    """A ModuleDict holds alternatives, which not every batch runs, or else a model's own lists."""
    for child in module.children():
        if isinstance(module, _STACKS) and has_forward(child):
            yield child
        elif isinstance(child, ParametrizationList):
            continue
        elif not (isinstance(module, nn.ModuleDict) and has_forward(child)):
            yield from _stacked(child)
