"""What the options for speed and memory may say."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from halfstep._arguments import flag
from halfstep._blocks import names_blocks

GRAPHS = 8
"""How many input shapes `graphs=True` records."""
_BLOCKS = "True, False, or the blocks as classes, name globs or a function (name, module)"


@dataclass(frozen=True)
class Speed:
    compile: dict[str, Any] | None = None
    """torch.compile's options."""
    compile_blocks: Any = False
    """Like `recompute`: False, True for the model's own blocks, or whatever names others."""
    recompute: Any = False
    fuse_loss: bool = False
    channels_last: bool = False
    graphs: int = 0

    @property
    def compile_whole(self) -> dict[str, Any] | None:
        return None if self.compile_blocks else self.compile


def parse_speed(
    compile: Any, recompute: Any, fuse_loss: Any, channels_last: Any, graphs: Any
) -> Speed:
    if isinstance(compile, str) and compile == "blocks":
        compile = {"blocks": True}
    if not isinstance(compile, (bool, Mapping)):
        raise TypeError(
            "compile must be a bool, 'blocks', or a mapping of torch.compile's options, not "
            f"{compile!r}."
        )
    options = dict(compile) if isinstance(compile, Mapping) else {} if compile else None
    blocks = options.pop("blocks", False) if options else False
    for name, value in ("compile's blocks", blocks), ("recompute", recompute):
        if not (isinstance(value, bool) or (value and names_blocks(value))):
            raise TypeError(f"{name} must be {_BLOCKS}, not {value!r}.")
    fuse_loss, channels_last = flag("fuse_loss", fuse_loss), flag("channels_last", channels_last)
    if not isinstance(graphs, numbers.Integral) or graphs < 0:
        raise TypeError(f"graphs must be a bool, or how many shapes to record, not {graphs!r}.")
    if graphs and (mode := (options or {}).get("mode")) in ("reduce-overhead", "max-autotune"):
        raise ValueError(f"compile's mode {mode!r} records graphs itself. Drop it, or drop graphs.")
    limit = GRAPHS if graphs is True else int(graphs)
    return Speed(options, blocks, recompute, fuse_loss, channels_last, limit)
