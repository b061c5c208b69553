"""Gathers inside a loss, whose backward sends each rank the gradient of its rows.

That gradient is the sum over all ranks' losses, each already multiplied by its weight. So the
engine must run such a backward alike on every rank, and in one unit.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfstep._errors import HalfstepError
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import exchange
from halfstep._ranks.gather import Gather, Send
from halfstep._ranks.leaves import TensorOutline, is_samples, named_leaves
from halfstep._step.backward_hooks import nodes_behind
from halfstep._tree import map_named, tensors_in


class Gathers:
    """What the engine knows of the gathers that carry gradients."""

    def __init__(self, ranks: Collectives, device: torch.device) -> None:
        self.ranks, self._device = ranks, device
        self.in_use = False
        """The same on every rank. Until it is set, no backward pays for looking."""
        self._count = 0
        self._found_below = math.inf
        """During `rt.backward`, the numbers of the gathers that it could see."""
        self._stand_ins: dict[int, Tensor] = {}
        """A zero that depends on the gather, for each to which this rank gave no rows."""
        self._loss_is_due = True
        """False from a backward that frees its graph until the next forward."""

    def expect_a_loss(self, due: bool = True) -> None:
        self._loss_is_due = due

    def gather(self, x: Any, pad: float | None, filler: bool) -> Any:
        self.in_use = self.ranks.world_size > 1
        fillers = exchange(self.ranks, _WithGradients.operation, filler)
        return _WithGradients(self.ranks, self._device, pad, gathers=self, fillers=fillers).run(x)

    def kept_out_of_losses(self, gathered: Any, x: Any) -> Any:
        """`gathered`, which lacks the gradient of `x`, made so that a backward through it fails."""
        tensors = tensors_in(x) if self._loss_is_due and torch.is_grad_enabled() else ()
        if not any(each.requires_grad for each in tensors):
            return gathered
        attached = {name for name, leaf in named_leaves(x, is_samples).items() if _attached(leaf)}
        anchor = torch.zeros((), requires_grad=True)

        def mark(name: str, leaf: Any) -> Any:
            return _NoGradient.apply(anchor, [leaf]) if name in attached else leaf

        return map_named(mark, gathered, is_samples)

    def send(self, send: Send, flat: Tensor, gives_rows: bool) -> Tensor:
        """`send`, as a node of the graph on every rank, whether or not its own rows need one."""
        if not flat.requires_grad:
            flat.requires_grad_()
        stack: Tensor = _AllGather.apply(flat, send, self, self._count)
        if not gives_rows and stack.requires_grad:
            self._stand_ins[self._count] = stack[:0].sum()
        self._count += 1
        return stack

    def behind(self, loss: Tensor) -> tuple[Tensor, list[Any]]:
        """A loss of the same value that reaches the same gathers on every rank, and their nodes."""
        stand_ins, self._stand_ins = self._stand_ins, {}
        nodes = {n.gather_number: n for n in nodes_behind([loss]) if hasattr(n, "gather_number")}
        ranks = exchange(self.ranks, "backward", (set(nodes), set(stand_ins)))
        needed = set().union(*(used for used, _ in ranks))
        for rank, (used, spare) in enumerate(ranks):
            if needed - used - spare:
                raise HalfstepError(
                    f"The loss of rank {rank} leaves out a result of rt.gather(grad=True) that "
                    "another rank's loss uses, so its rows cannot get their gradient. Compute the "
                    "loss from the same gathered tensors on every rank, and pass weight=0 where it "
                    "should not count."
                )
        if missing := needed - nodes.keys():
            loss = loss + sum(stand_ins[number].to(loss) for number in missing)
            return loss, [n for n in nodes_behind([loss]) if hasattr(n, "gather_number")]
        return loss, list(nodes.values())

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        self._found_below = self._count
        try:
            yield
        finally:
            self._found_below = math.inf

    def sum_of(self, gradient: Tensor, number: int) -> Tensor:
        """This rank's part of all ranks' gradients of a stack."""
        if number >= self._found_below:
            raise HalfstepError(
                "rt.gather(grad=True) ran inside a reentrant checkpoint, where rt.backward cannot "
                "see it. Gather outside the checkpointed function, or pass use_reentrant=False."
            )
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return self.ranks.all_reduce(wide, "sum")[self.ranks.rank].to(gradient.dtype)


@dataclasses.dataclass(kw_only=True)
class _WithGradients(Gather):
    gathers: Gathers
    fillers: list[bool]
    operation = "gather(grad=True)"

    def parts_of(self, tensor: Tensor, outlines: list[TensorOutline]) -> list[Tensor]:
        if not any(each.requires_grad for each in outlines):
            return super().parts_of(tensor, outlines)
        gives_rows = bool(tensor.numel()) and not self.fillers[self.collectives.rank]
        return self.split(
            tensor, outlines, lambda flat: self.gathers.send(self.send, flat, gives_rows)
        )

    def join(self, name: str, parts: list[Any]) -> Any:
        # A filler's own loss counts for nothing. It gets all rows, so its indices stay in range.
        if not self.fillers[self.collectives.rank]:
            parts = [part for part, filler in zip(parts, self.fillers, strict=True) if not filler]
        return super().join(name, parts)


def _attached(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise HalfstepError(
            "This loss uses a result of rt.gather, which carries no gradient back to its rows. "
            "Pass grad=True to gather, or grad=False if the result is meant as a constant."
        )


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, send: Send, gathers: Gathers, number: int) -> Tensor:
        ctx.gathers, ctx.gather_number = gathers, number
        return send(flat)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gathers.sum_of(gradients[0], ctx.gather_number), None, None, None
