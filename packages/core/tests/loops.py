"""Small models, and the plain fp32 PyTorch that the step is measured against."""

import copy

import torch
from torch import nn
from torch.nn import functional

import halfstep

TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2}


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def batches(*sizes, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(n, 6, generator=generator), torch.randn(n, 3, generator=generator) + 1)
        for n in sizes
    ]


def loss_of(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


def joined(window):
    return tuple(map(torch.cat, zip(*window, strict=True)))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole])


def plain_updates(model, windows, make_optimizer=sgd, max_norm=None, loss=loss_of):
    """Train a copy of the model in fp32, with each window as one batch."""
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model)
    for window in windows:
        optimizer.zero_grad()
        loss(model, joined(window)).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model


def assert_same_update(start, model, expected, precision="fp32"):
    """Compare how far the weights moved, since their values would hide a wrong update."""
    ours, theirs = weights(model) - weights(start), weights(expected) - weights(start)
    assert theirs.norm() > 0
    assert (ours - theirs).norm() / theirs.norm() < TOLERANCE[precision]


def prepared(start, precision="fp32", make_optimizer=sgd, **options):
    """A Runtime, and in it a copy of `start` with its optimizer."""
    options.setdefault("scaler", {"init_scale": 1024})
    rt = halfstep.Runtime(options.pop("backend", "cpu-bf16"), precision=precision, **options)
    model = copy.deepcopy(start)
    return rt, *rt.prepare(model, make_optimizer(model))


def micro_step(rt, model, optimizer, batch, loss=loss_of):
    rt.backward(loss(model, batch), weight=len(batch[0]))
    optimizer.step()
    optimizer.zero_grad()


def gradient_times(loss, factor):
    """With an infinite factor it is like an overflow in fp16, which leaves the loss finite."""
    loss.register_hook(lambda gradient: gradient * factor)
    return loss
