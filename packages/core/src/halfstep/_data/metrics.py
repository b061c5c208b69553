"""Gathers a round's results so that each sample counts once."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from halfstep._data.draws import Draws
from halfstep._data.passes import Batch
from halfstep._errors import HalfstepError
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import exchange
from halfstep._ranks.gather import Gather
from halfstep._ranks.leaves import is_samples, named_leaves
from halfstep._tree import tensors_in


def gather_for_metrics(
    draws: Draws, ranks: Collectives, device: torch.device, x: Any, pad: float | None
) -> Any:
    """`gather`, in the loader's order and without fillers."""
    gather = _WithoutFillers(ranks, device, pad)
    if batch := _batch_of(x, draws):
        batch.of.gathered, parts = True, batch.of.dealer.parts
        unclear = ranks.world_size > 1 and _could_be_results(x, parts.batch_size, batch)
        # A rank whose sample raised has a filler that the others do not know of.
        reports = exchange(ranks, gather.operation, (batch.filler, batch.round.samples, unclear))
        gather.fillers, samples, unclears = zip(*reports, strict=True)
        gather.dealt_singly = samples if parts.deals_singly else None
        if any(unclears):
            raise ValueError(
                "gather_for_metrics joins a list of tensors member by member, as fields, but this "
                "one has a member for each sample. Pass fields in a tuple, and put each sample's "
                "result in a dict or a tuple of its own."
            )
    return gather.run(x, _holds_results)


def _batch_of(x: Any, draws: Draws) -> Batch | None:
    """The one that the loop is at, or None after the loop."""
    if own := next(filter(None, map(draws.owner_of, tensors_in(x))), None):
        return own
    if (batch := draws.in_use) is None:
        return None
    current = batch.of
    if not draws.loop_is_over:
        if not (current.unplaced and current.uneven):
            return batch
    else:
        newest = (each.newest for each in draws.running if each.newest)
        outer = max(newest, key=lambda each: each.drawn_at, default=None)
        if (outer and current.gathered) or not (current.uneven or (outer and outer.uneven)):
            return outer
    raise HalfstepError(
        "gather_for_metrics cannot tell which of these results come from fillers, the repeated "
        "batches that even out the ranks. Call it inside the loop, on each batch's results and "
        "before you draw the next. For other values, use gather or reduce."
    )


def _holds_results(name: str, tree: Any) -> bool:
    """A list is one result for each sample, unless a member is a tensor."""
    is_list = isinstance(tree, list) and not any(isinstance(each, Tensor) for each in tree)
    return is_list or is_samples(name, tree)


def _could_be_results(x: Any, batch_size: int | None, batch: Batch) -> bool:
    """Whether some list of tensors is as long as the batch, and they lack the batch's rows."""
    found = []

    def note(name: str, tree: Any) -> bool:
        if type(tree) is list and len(tree) == batch_size:
            rows = {len(each) for each in tree if isinstance(each, Tensor) and each.ndim}
            found.append(len(rows) > 1 or not rows <= {batch.round.samples or min(rows, default=0)})
        return _holds_results(name, tree)

    named_leaves(x, note)
    return any(found)


@dataclasses.dataclass
class _WithoutFillers(Gather):
    fillers: tuple[bool, ...] = ()
    dealt_singly: tuple[int | None, ...] | None = None
    """Under a DistributedSampler, which deals samples in turn, how many each rank has."""
    operation = "gather_for_metrics"

    def join(self, name: str, parts: list[Any]) -> Any:
        real = [rank for rank in range(len(parts)) if not (self.fillers and self.fillers[rank])]
        if not real:
            return super().join(name, parts)[:0]
        kept = [parts[rank] for rank in real]
        joined = super().join(name, kept)
        rows = [len(part) if getattr(part, "ndim", 1) else -1 for part in kept]
        if self.dealt_singly is None or rows != [self.dealt_singly[rank] for rank in real]:
            return joined
        turns = [turn for count in rows for turn in range(count)]
        order = sorted(range(len(turns)), key=turns.__getitem__)
        return joined[order] if isinstance(joined, Tensor) else [joined[at] for at in order]
