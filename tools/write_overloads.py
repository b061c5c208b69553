"""Writes the overloads of `Runtime.prepare`: `python -m tools.write_overloads`.

Python's types cannot map over a function's arguments, so each order of them needs an overload. An
order is spelled with M for a model, O for an optimizer, L for a loader and S for a scheduler.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

STUB = Path(__file__).parent.parent / "packages/core/src/halfstep/_runtime/overloads.pyi"
MOST_OBJECTS, MOST_IN_ANY_ORDER = 8, 4
KINDS = "MOLS"
USUAL = re.compile("MO(L{2,3}S?|SL{2,3})|MMOL{1,2}S?|MMOOL{1,2}(SS)?")

# What each letter takes and gives, where # is its position. X stands for any of the four kinds.
TYPES = {
    "M": ("M#", "M#"),
    "O": ("Optimizer", "PreparedOptimizer"),
    "S": ("LRScheduler", "PreparedScheduler"),
    "L": ("DataLoader[B#]", "PreparedLoader"),
    "X": ("X# | NoModel", "X#"),
}
HEAD = """\
# Written by tools/write_overloads.py. Edit that, and run it.
# ruff: noqa
# fmt: off
# mypy: disable-error-code="misc, override, overload-overlap, performance-limit"
from typing import Any, TypeAlias, overload

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from typing_extensions import TypeVar, TypeVarTuple, Unpack

from halfstep._data.loader import PreparedLoader
from halfstep._loop.scheduler import PreparedScheduler
from halfstep._runtime.optimizer import PreparedOptimizer

NoModel: TypeAlias = Optimizer | LRScheduler | DataLoader[Any]
Flag: TypeAlias = bool | None
Objects = TypeVarTuple("Objects")

class Prepared(PreparedOptimizer, PreparedScheduler, PreparedLoader):
    \"""One of the three, from an order that has no overload of its own.\"""
    def step(self, *args: Any, **kwargs: Any) -> Any: ...

"""
OPTIONS = "close_window: Flag = None, split: Flag = None"


def orders() -> Iterator[str]:
    for count in range(1, MOST_OBJECTS + 1):
        every = map("".join, itertools.product(KINDS, repeat=count))
        exact = [each for each in every if count <= MOST_IN_ANY_ORDER or USUAL.fullmatch(each)]
        yield from _cover("", count, exact)


def _cover(start: str, count: int, exact: list[str]) -> Iterator[str]:
    """The exact orders, and all others with X from where they depart from those.

    No two overlap, since mypy gives up if a `DataLoader[Any]` fits two overloads.
    """
    if len(start) < count and any(each.startswith(start) for each in exact):
        for kind in KINDS:
            yield from _cover(start + kind, count, exact)
    else:
        yield start.ljust(count, "X")


def signatures() -> Iterator[tuple[str, str]]:
    for order in orders():
        types = [[t.replace("#", str(i)) for t in TYPES[kind]] for i, kind in enumerate(order)]
        takes = ", ".join(f"{'abcdefgh'[i]}: {taken}" for i, (taken, _) in enumerate(types))
        gives = ", ".join(given for _, given in types)
        yield f"{takes}, /, *", gives if len(order) == 1 else f"tuple[{gives}]"
    yield "*objects: Unpack[Objects]", "Any"


def text() -> str:
    places = range(MOST_OBJECTS)
    lines = [f'M{i} = TypeVar("M{i}", bound=Module)' for i in places]
    lines += [f'B{i} = TypeVar("B{i}")' for i in places]
    lines += ["# A model solves these. Anything else leaves them at the default."]
    lines += [f'X{i} = TypeVar("X{i}", bound=Module | Prepared, default=Prepared)' for i in places]
    lines += ["", "class Prepare:"]
    for takes, gives in signatures():
        lines += ["    @overload", f"    def __call__(self, {takes}, {OPTIONS}) -> {gives}: ..."]
    return HEAD + "\n".join(lines) + "\n"


if __name__ == "__main__":
    STUB.write_text(text(), encoding="utf-8")
