"""Helpers for messages."""

import difflib
from collections.abc import Iterable


def printable(text: object) -> str:
    """Escape control characters, so that text from outside cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def suggest(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def table(rows: Iterable[Iterable[object]]) -> str:
    """Rows as aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def some(items: Iterable[object], limit: int = 20) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
