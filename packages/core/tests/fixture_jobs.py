"""A GAN whose checkpoints are among the fixtures. Its calls may never change."""

import torch
from torch import nn, optim

import halfstep


def make_gan(seed=0):
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", accumulate=2, scaler={"init_scale": 64})
    rt.seed(seed)
    pair = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 1)])
    return rt, pair, *rt.prepare(*pair, *(optim.SGD(net.parameters(), 0.1) for net in pair))


def play(job, calls):
    """Even calls end after a backward and its clip, and odd ones take the step."""
    rt, _, generator, critic, *optimizers = job
    for call in calls:
        generating = call // 2 % 2
        model, optimizer = (critic, generator)[generating], optimizers[1 - generating]
        if call % 2:
            optimizer.step()
            continue
        fake = generator(torch.arange(8.0).reshape(4, 2).add(call).sin())
        optimizer.zero_grad()
        loss = -critic(fake).mean() if generating else critic(fake.detach()).square().mean()
        rt.backward(loss, weight=3 + call)
        rt.clip_grad_norm_(model.parameters(), 0.3)
    return torch.cat([parameter.detach().flatten() for parameter in job[1].parameters()])


def make_narrow(seed=0, **options):
    """bf16 weights, a tied head, a frozen layer, and two kinds of optimizer."""
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", **options)
    rt.seed(seed)
    layers = [nn.Embedding(7, 5), nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 7, bias=False)]
    layers[3].weight = layers[0].weight
    layers[1].bias.requires_grad_(False)
    model = nn.Sequential(*layers)
    pair = (
        optim.AdamW(model[:2].parameters(), 0.05, eps=0.1),
        optim.NAdam(model[2].parameters(), 0.05, eps=0.1),
    )
    return rt, *rt.prepare(model, *pair)


def train_narrow(job, batches):
    """The ranks take turns at the batches."""
    rt, model, *optimizers = job
    for batch in batches[rt.rank :: rt.world_size]:
        tokens = torch.arange(batch, batch + 5) % 7
        rt.backward(nn.functional.cross_entropy(model(tokens), tokens.flip(0)))
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().float().flatten() for p in whole])
