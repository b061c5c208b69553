"""What each rank does in the tests of a divergence on several ranks."""

import planted_faults as planted
import torch
from torch import nn

import halfstep


def diverge(middle, inputs, **options):
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", **options)
    model = planted.network(middle)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for step in range(1, 26):
        try:
            rt.backward(model(inputs).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        except halfstep.DivergenceError as error:
            return error.module, error.phase, error.rank, step
    return optimizer.last_step.status


def every_fault():
    """Each fault is on rank 1 alone."""
    sick = halfstep.Runtime("cpu-bf16").rank == 1
    good, bad = planted.batch()[0], planted.batch()[0] * (torch.nan if sick else 1)
    forward = planted.Excursion if sick else nn.Identity
    backward = planted.GradientExcursion if sick else nn.Identity
    return {
        shard: {
            "input": diverge(None, bad, shard=shard),
            "forward": diverge(forward(), good, shard=shard),
            "backward": diverge(backward(), good, shard=shard),
            "mended": diverge(forward(), good, shard=shard, keep_fp32=["body.middle", "head"]),
        }
        for shard in (False, True)
    }
