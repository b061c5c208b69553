"""How a job's ranks are arranged, and which of them read the same data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep._protocols import Collectives, ReduceOp, optional


@dataclass(frozen=True)
class Layout:
    """Replicas x shards x tensor-parallel ranks, with the last as neighbours.

    The ranks of one tensor-parallel group are peers: they compute one forward together.
    """

    replicate: int = 1
    shard: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, world_size: int, replicate: int = 1, tensor: int = 1) -> "Layout":
        """What is left of the world after `replicate` and `tensor` is sharded."""
        if world_size % (replicate * tensor):
            fitting = [
                f"({r}, {t})" for t in divisors(world_size) for r in divisors(world_size // t)
            ]
            raise ValueError(
                f"shard's replicate={replicate} times tensor={tensor} does not divide the world "
                f"size of {world_size}. Start a multiple of {replicate * tensor} ranks, or choose "
                f"(replicate, tensor) from {', '.join(fitting)}."
            )
        return cls(replicate, world_size // (replicate * tensor), tensor)

    @property
    def world_size(self) -> int:
        return self.replicate * self.shard * self.tensor

    def streams(self, ranks: Collectives) -> Collectives:
        """The collectives in which each stream of data counts as one rank."""
        return ranks if self.tensor == 1 else _Streams(ranks, self.tensor)


class _Streams:
    """Every rank takes part in every call, and the first of each group speaks for its peers."""

    def __init__(self, ranks: Collectives, peers: int) -> None:
        self._ranks, self._peers = ranks, peers
        self.rank, self.world_size = ranks.rank // peers, ranks.world_size // peers
        self.local_rank, self.timeout = ranks.local_rank // peers, optional(ranks, "timeout")
        self.views_as_bytes = optional(ranks, "views_as_bytes")

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        if op == "sum" and self._ranks.rank % self._peers:
            tensor = torch.zeros_like(tensor)
        return self._ranks.all_reduce(tensor, op)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._ranks.all_gather(tensor)[:: self._peers].contiguous()

    def all_gather_on_host(self, message: Tensor) -> Tensor:
        all_gather = optional(self._ranks, "all_gather_on_host") or self._ranks.all_gather
        return all_gather(message)[:: self._peers]

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        return self._ranks.broadcast(tensor, source * self._peers)

    def barrier(self) -> None:
        self._ranks.barrier()

    def close(self) -> None:
        pass


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
