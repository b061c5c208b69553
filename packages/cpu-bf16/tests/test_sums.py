"""Gradients that add up over thousands of tokens, which stock torch sums in bf16 on a CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep


class Indexed(nn.Embedding):
    def forward(self, tokens):
        return self.weight[tokens]


LAYERS = {
    "embedding": lambda: nn.Embedding(9, 16),
    "with options": lambda: nn.Embedding(9, 16, padding_idx=3, scale_grad_by_freq=True),
    "bag": lambda: nn.EmbeddingBag(9, 16),
    "indexed": lambda: Indexed(9, 16),
    "layer norm": lambda: nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("recomputed", [True, False])
def test_they_match_fp32s(name, fast_path, recomputed):
    torch.manual_seed(0)
    plain, tokens = LAYERS[name]().bfloat16().float(), torch.randint(2, 6, (2048, 4))
    slope = torch.rand(16).bfloat16().float()
    (plain(tokens) * slope).sum().backward()

    rt = halfstep.Runtime("cpu-bf16", weights="bf16", fast_path=fast_path)
    model = copy.deepcopy(plain)
    model, _ = rt.prepare(model, torch.optim.SGD(model.parameters()))
    model.zero_grad()

    def loss(slope):
        return (model(tokens) * slope).sum()

    slope.requires_grad_()
    rt.backward(checkpoint(loss, slope, use_reentrant=True) if recomputed else loss(slope))
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.01 * theirs.grad.norm()
