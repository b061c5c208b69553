"""What `shard=` may say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from halfstep._text import suggest


@dataclass(frozen=True)
class ShardOptions:
    wrap: Any = None
    """The modules that gather their weights separately: classes, name globs or a predicate."""
    cast_parameters: bool = False
    reshard_after_forward: bool = True

    def selector(self) -> Callable[[str, nn.Module], bool]:
        if callable(self.wrap) and not isinstance(self.wrap, type):
            return self.wrap
        wanted = [self.wrap] if isinstance(self.wrap, (str, type)) else list(self.wrap)
        return lambda name, module: any(
            isinstance(module, each) if isinstance(each, type) else _matches(name, each)
            for each in wanted
        )


def parse_shard(shard: Any) -> ShardOptions:
    if isinstance(shard, bool):
        return ShardOptions()
    known = [field.name for field in fields(ShardOptions)]
    if not isinstance(shard, Mapping) or not shard:
        raise TypeError(f"shard must be a bool, or a mapping of {', '.join(known)}; not {shard!r}.")
    for name in shard.keys() - set(known):
        raise ValueError(
            f"Unknown shard option {name!r}.{suggest(name, known)} Choose from {', '.join(known)}."
        )
    return ShardOptions(**shard)


def _matches(name: str, pattern: str) -> bool:
    """A star stays within one level, so that "blocks.*" means the blocks and not their layers."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)
