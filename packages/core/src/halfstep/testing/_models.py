"""Small models that are built like real ones. Each takes and returns the workload's rows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from halfstep.testing._workload import WIDTH

_LENGTH, _HEAD, _KEY_HEADS = 16, 32, 2


class Llama(nn.Module):
    """One block, with rotary embeddings, RMSNorm, grouped attention, SwiGLU and a tied head."""

    angles: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.norms = nn.ModuleList(_RmsNorm() for _ in range(3))
        self.query, self.output, self.gate, self.up, self.down, self.head = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)
        )
        self.key, self.value = (nn.Linear(WIDTH, _KEY_HEADS * _HEAD, bias=False) for _ in range(2))
        self.head.weight = self.embedding.weight
        frequencies = 10_000 ** -(torch.arange(0, _HEAD, 2) / _HEAD)
        angles = torch.outer(torch.arange(float(_LENGTH)), frequencies).repeat(1, 2)
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        x = self.embedding(rows.argmax(-1).view(-1, _LENGTH))
        x = x + self._attend(self.norms[0](x))
        normed = self.norms[1](x)
        x = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return self.head(self.norms[2](x)).flatten(0, 1)

    def _attend(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (-1, _HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # The rotation leaves queries and keys in fp32, beside values in 16 bits.
        mixed = functional.scaled_dot_product_attention(
            self._rotate(query), self._rotate(key), value, is_causal=True, enable_gqa=True
        )
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.angles.cos() + torch.cat([-second, first], -1) * self.angles.sin()


class _RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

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
        self.head = nn.Linear(16 * 4 * 4, WIDTH)

    def forward(self, rows: Tensor) -> Tensor:
        x = functional.silu(self.stem(rows.view(-1, 2, 8, 8)))
        x = functional.silu(x + self.block(x))
        return self.head(functional.avg_pool2d(x, 2).flatten(1))
