"""Small models that are built like real ones. Each takes and returns the workload's rows."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from halfstep.testing._workload import WIDTH

_LENGTH = 16


class Llama(nn.Module):
    """One block between an embedding and a head that is tied to it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.block = LlamaBlock(WIDTH, WIDTH, head=32, group=2, length=_LENGTH)
        self.norm, self.head = RmsNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, rows: Tensor) -> Tensor:
        x = self.embedding(rows.argmax(-1).view(-1, _LENGTH))
        return self.head(self.norm(self.block(x))).flatten(0, 1)


class LlamaBlock(nn.Module):
    """RMSNorm, rotary embeddings, attention in which `group` heads share their keys, and SwiGLU."""

    angles: Tensor

    def __init__(self, width: int, hidden: int, head: int, group: int, length: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        linear = functools.partial(nn.Linear, bias=False)
        self.key, self.value = linear(width, width // group), linear(width, width // group)
        self.query, self.output = linear(width, width), linear(width, width)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)
        frequencies = 10_000 ** -(torch.arange(0, head, 2) / head)
        angles = torch.outer(torch.arange(float(length)), frequencies).repeat(1, 2)
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._attend(self.attention_norm(x))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))

    def _attend(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (-1, self.angles.shape[1])).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # The rotation leaves queries and keys in fp32, beside values in 16 bits.
        mixed = functional.scaled_dot_product_attention(
            self._rotate(query), self._rotate(key), value, is_causal=True, enable_gqa=True
        )
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor) -> Tensor:
        (first, second), angles = x.chunk(2, -1), self.angles[: x.shape[-2]]
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


class ConvNet(nn.Module):
    """A stem, a residual block and a head, with BatchNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.block = (
            nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
            for inputs in (2, 16)
        )
        # Three, since fp8 needs a Linear that is neither the first nor the last.
        first, second, last = (nn.Linear(inputs, WIDTH) for inputs in (16 * 4 * 4, WIDTH, WIDTH))
        self.head = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), last)

    def forward(self, rows: Tensor) -> Tensor:
        x = functional.silu(self.stem(rows.view(-1, 2, 8, 8)))
        x = functional.silu(x + self.block(x))
        return self.head(functional.avg_pool2d(x, 2).flatten(1))
