"""What `shard=` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from halfstep._ranks.layout import Layout
from halfstep._text import suggest

SHARDING = "_halfstep_sharding"
"""The attribute in which a sharded model keeps its `Sharding`."""


@dataclass(frozen=True)
class ShardOptions:
    wrap: Any = None
    """The modules that gather their weights separately: classes, name globs or a predicate."""
    cast_parameters: bool = False
    reshard_after_forward: bool = True
    accumulate_sharded: bool = False
    replicate: int = 1
    tensor: int = 1
    plan: Mapping[str, Any] | None = None
    """For tensor parallelism: torch's styles, by name glob."""

    def __post_init__(self) -> None:
        for name in ("cast_parameters", "accumulate_sharded"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"shard's {name} must be a bool, not {getattr(self, name)!r}.")
        if not isinstance(self.reshard_after_forward, int):
            raise TypeError(
                f"shard's reshard_after_forward must be a bool, not {self.reshard_after_forward!r}."
            )
        for name in ("replicate", "tensor"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise ValueError(f"shard's {name} must be a whole number from 1 up, not {size!r}.")
        if self.plan is not None and not isinstance(self.plan, Mapping):
            raise TypeError(f"shard's plan must map names of modules to styles: {self.plan!r}.")
        if self.plan is not None and self.tensor == 1:
            raise ValueError("shard's plan is for tensor parallelism. Set 'tensor' to 2 or more.")

    def layout(self, world_size: int) -> Layout:
        return Layout.of(world_size, self.replicate, self.tensor)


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
