"""A small transformer that predicts the next byte."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64
BATCH_SIZE = 16


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteTransformer(nn.Module):
    def __init__(
        self, width: int = 128, depth: int = 2, heads: int = 4, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)
        nn.init.normal_(self.bytes.weight, std=0.02)

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss on rows of `context` + 1 bytes."""
        hidden = self.blocks(self.bytes(rows[:, :-1]) + self.positions)
        logits = self.head(self.norm(hidden)).float()
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def workload(large: bool = False) -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    """A model and one batch for `bench`. The `large` one, of 152M parameters, fills a GPU."""
    model = ByteTransformer(1024, 12, 16, 512) if large else ByteTransformer()
    rows = torch.randint(256, (8 if large else BATCH_SIZE, len(model.positions) + 1))
    on = functools.cache(rows.to)  # a copy in each step would make the host wait
    return model, lambda model: model(on(next(model.parameters()).device))
