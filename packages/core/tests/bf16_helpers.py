"""Weights whose gradients the test chooses, so that only the update can differ from fp32's."""

import torch
from torch import nn

import halfstep

BF16 = torch.bfloat16


class Dials(nn.Module):
    def __init__(self, size=1.0, shapes=((96, 64), (64, 40))):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        values = (size * (1 + torch.rand(shape, generator=generator)) for shape in shapes)
        self.dials = nn.ParameterList(each.to(BF16).float() for each in values)

    def forward(self, step):
        """Its gradient is a steady slope plus noise, in values that bf16 holds."""
        steady, fresh = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2 + step)
        loss = 0
        for dial in self.dials:
            slope = 0.5 + torch.rand(dial.shape, generator=steady)
            slope += 0.3 * torch.randn(dial.shape, generator=fresh)
            loss = loss + (dial.float() * slope.to(BF16).float().to(dial.device)).sum()
        return loss


class Normalized(torch.optim.Optimizer):
    """It counts its calls and takes one norm over all parameters, so it cannot run in parts."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["calls"] += 1
        size = torch.stack([p.grad.norm() for p in group["params"]]).norm()
        for p in group["params"]:
            p.copy_(p - group["lr"] / group["calls"] ** 0.1 * p.grad / size)


def values(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().cpu().float().flatten() for p in whole])


def in_fp32(make_optimizer, steps, max_norm=None, **shape):
    model = Dials(**shape)
    optimizer = make_optimizer(model.parameters())
    for step in steps:
        model(step).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


class Job:
    def __init__(self, make_optimizer, backend="cpu-bf16", model=None, weights="bf16", **options):
        self.rt = halfstep.Runtime(backend, weights=weights, **options)
        model = model or Dials()
        self.model, self.optimizer = self.rt.prepare(model, make_optimizer(model.parameters()))

    def run(self, steps, spoiled=()):
        for step in steps:
            self.rt.backward(self.model(step) * (torch.nan if step in spoiled else 1))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        states = self.optimizer.state.values()
        tensors = [t for state in states for t in state.values() if torch.is_tensor(t)]
        whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
        return torch.cat([values(self.model), *(t.cpu().float().flatten() for t in whole)])


def share_of_fp32s_move(model, plain):
    """1 if the weights went as far as fp32's did, in the same direction."""
    start = values(Dials())
    ours, theirs = values(model) - start, values(plain) - start
    return (ours @ theirs / (theirs @ theirs)).item()
