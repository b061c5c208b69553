"""Small models with one known numerical fault each, as factories of (model, run)."""

from collections import OrderedDict

import torch
from torch import nn


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Excursion(nn.Module):
    """Scales up and down again: the identity in fp32, but too large in between for fp16."""

    def forward(self, x):
        return x * 1e3 * 1e3 / 1e3 / 1e3


class Cancellation(nn.Module):
    """The identity in fp32 too, but 16 bits lose the input."""

    def forward(self, x):
        return (x + 300) - 300


class _GradientTimes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class GradientExcursion(nn.Module):
    """The identity, with a gradient that is too large in between for fp16 at any loss scale."""

    def forward(self, x):
        return _GradientTimes.apply(_GradientTimes.apply(x, 1e-9), 1e9)


def network(middle=None, width=16):
    """`middle` becomes the module "body.middle"."""
    torch.manual_seed(0)
    body = OrderedDict(
        first=nn.Linear(width, width), middle=middle or nn.Identity(), last=nn.Linear(width, width)
    )
    parts = OrderedDict(
        stem=nn.Linear(width, width), act=nn.Tanh(), body=nn.Sequential(body), head=nn.Linear(16, 4)
    )
    return nn.Sequential(parts)


def batch(rows=32):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(rows, 16, generator=generator), torch.randn(rows, 4, generator=generator)


def regression(model, factor=1.0):
    inputs, targets = batch()
    return (model(inputs).float() - targets).square().mean() * factor


def healthy():
    return network(), regression


def forward_overflow():
    return network(Excursion()), regression


def backward_overflow():
    return network(GradientExcursion()), regression


def gradient_underflow():
    return network(), lambda model: regression(model, 1e-6)


def cancellation():
    return network(Cancellation()), regression


def nan_in_the_data():
    inputs, _ = batch()
    inputs[3, 2] = torch.nan
    return network(), lambda model: model(inputs).square().mean()
