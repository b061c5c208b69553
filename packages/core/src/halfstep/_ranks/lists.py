"""Tells a list with one result per sample from a list of fields, such as `[inputs, targets]`.

The first is concatenated over the ranks, and the second is joined member by member. The batch's
number of samples tells them apart, and all ranks decide on the same facts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from halfstep._ranks.leaves import Samples, TensorOutline, is_samples, kind, named_leaves, outline


class ListFacts(NamedTuple):
    length: int
    rows: frozenset[int | None]
    """Of its leaves, if any is a tensor. None stands for a leaf with no rows, such as a scalar."""
    alike: bool
    """Whether its members have one structure, with the same dtypes and numbers of dimensions."""
    only_objects: bool
    """Whether it cannot be fields: it holds no tensor, or something that is not joined."""


def lists_in(tree: Any) -> dict[str, ListFacts]:
    found: dict[str, ListFacts] = {}

    def note(name: str, container: Any) -> bool:
        whole = is_samples(name, container)
        if isinstance(container, list):
            found[name] = _OBJECTS if whole else _facts_of(container)
        return whole or (name in found and found[name].only_objects)

    named_leaves(tree, note)
    return found


def holds_results(
    pairs: Sequence[tuple[ListFacts, int | None]], earlier: bool | None
) -> bool | None:
    """Judge each rank's list by the size of its batch. None says that both readings fit.

    `earlier` is what the same list was in the rounds before, which may have had other sizes.
    """
    lists = [facts for facts, _ in pairs]
    if any(facts.rows and count not in (None, facts.length) for facts, count in pairs):
        return False
    if any(facts.only_objects for facts in lists) or len({facts.length for facts in lists}) > 1:
        return True
    if earlier is not None:
        return earlier
    if any(count is not None and facts.rows != {count} for facts, count in pairs):
        return True
    if not all(facts.alike for facts in lists):
        return False
    return True if any(len(facts.rows - {None}) > 1 for facts in lists) else None


_OBJECTS = ListFacts(0, frozenset(), alike=False, only_objects=True)


def _facts_of(members: list[Any]) -> ListFacts:
    outlines = [
        {name: outline(leaf) for name, leaf in named_leaves(member, is_samples).items()}
        for member in members
    ]
    leaves = [leaf for member in outlines for leaf in member.values()]
    return ListFacts(
        length=len(members),
        rows=frozenset(map(_rows_of, leaves)),
        alike=len(set(map(_form_of, outlines))) == 1,
        only_objects=any(isinstance(leaf, str) for leaf in leaves),
    )


def _rows_of(leaf: Any) -> int | None:
    if isinstance(leaf, Samples):
        return len(leaf.items)
    return leaf.shape[0] if isinstance(leaf, TensorOutline) and leaf.shape else None


def _form_of(member: Mapping[str, Any]) -> frozenset[Any]:
    return frozenset(
        (name, (leaf.dtype, len(leaf.shape)) if isinstance(leaf, TensorOutline) else kind(leaf))
        for name, leaf in member.items()
    )
