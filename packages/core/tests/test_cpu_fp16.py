"""What a GPU's fp16 autocast keeps from overflowing must not overflow on the CPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep.backends import EagerBackend


class Cpu(EagerBackend):
    name, device_type = "plain", "cpu"


class Normed(nn.Linear):
    """Its squares pass fp16's largest number."""

    def forward(self, x):
        y = super().forward(x) * 1024
        normed = y * y.pow(2).mean(-1, keepdim=True).rsqrt()
        return torch.dot(normed[0], y[1]) / 1024


def gradient(layer, call):
    layer.zero_grad()
    call(torch.randn(4, 16, generator=torch.Generator().manual_seed(0))).backward()
    return layer.weight.grad.clone()


@pytest.mark.parametrize("form", ["eager", "checkpoint", "reentrant", "compiled", "by the user"])
def test_a_norm_written_by_hand_gets_the_gradient_of_fp32(form):
    torch.manual_seed(0)
    backend, layer = Cpu("fp16"), Normed(16, 16)
    forward = {
        "eager": lambda: layer,
        "checkpoint": lambda: lambda x: checkpoint(layer, x, use_reentrant=False),
        "reentrant": lambda: lambda x: checkpoint(layer, x.requires_grad_(), use_reentrant=True),
        "compiled": lambda: backend.compile(layer, backend="aot_eager", fullgraph=True),
        "by the user": lambda: torch.compile(layer, backend="aot_eager", fullgraph=True),
    }[form]()

    def call(x):
        with backend.autocast():
            return forward(x)

    wanted = gradient(layer, layer)
    assert (gradient(layer, call) - wanted).norm() < 0.01 * wanted.norm()


def test_torchs_own_autocast_and_bf16_stay_as_they_are():
    x = torch.ones(2, dtype=torch.float16)
    with Cpu("fp16").autocast():
        assert x.exp().dtype == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert x.exp().dtype == torch.float16
        assert torch.compile(lambda x: x.exp(), backend="aot_eager")(x).dtype == torch.float16
    with Cpu("bf16").autocast():
        assert x.bfloat16().exp().dtype == torch.bfloat16


def test_a_compiled_function_that_enters_it_has_the_rules_too():
    backend = Cpu("fp16")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(x):
        with backend.autocast():
            return (x @ x).square().sum()

    with torch.compiler.config.patch(cache_key_tag=""):
        assert total(torch.full((4, 4), 10.0)) == 16 * 400**2
