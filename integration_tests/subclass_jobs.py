"""Jobs with torchao's low-bit optimizers, in a module that launched ranks can import."""

import pytest
import torch
import torchao.optim
from checkpoint_helpers import assert_same
from torch import nn
from torch._functorch import config as functorch_config

import halfstep

OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


class Job:
    """torchao wraps state of 4096 values or more, in whole blocks, and leaves the rest plain.

    Of the four weights, two ranks wrap both shards, only rank 0's, only rank 1's, and neither.
    """

    def __init__(self, name, seed=0, dtype=torch.float32, **options):
        self.rt = rt = halfstep.Runtime("cpu-bf16", accumulate=2, **options)
        rt.seed(seed)
        model = Branches().to(dtype)
        optimizer = getattr(torchao.optim, name)(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        self.model, self.optimizer, self.scheduler = rt.prepare(model, optimizer, scheduler)
        rt.seed(seed, per_rank=True)

    def train(self, micro_batches):
        for _ in range(micro_batches):
            self.rt.backward(self.model(torch.randn(4, 128)))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        entries = self.optimizer.state_dict()["state"].values()
        return {
            "weights": [parts(each) for each in self.model.state_dict().values()],
            "moments": [parts(each) for entry in entries for each in entry.values()],
            "rate": parts(self.optimizer.param_groups[0]["lr"]),
        }


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(128, 64), (63, 128), (129, 64), (5, 3)]
        self.layers = nn.ModuleList(nn.Linear(wide, tall, bias=False) for tall, wide in shapes)

    def forward(self, x):
        return sum(layer(x[:, : layer.in_features]).square().mean() for layer in self.layers)


def parts(tensor):
    """A copy of this rank's plain tensors, with the class and context of a wrapper."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.detach().clone()
    names, context = tensor.__tensor_flatten__()
    return [type(tensor), context, *[parts(getattr(tensor, name)) for name in names]]


def check_resume(run, name, **options):
    """From the end of a window, and in the background from the middle of one."""
    expected = Job(name, **options).train(8).state()
    assert any(isinstance(each, list) for each in expected["moments"])
    saver = Job(name, **options)
    folders = {4: saver.train(4).rt.save(run), 5: saver.train(1).rt.save(run, background=True)}
    assert_same(saver.train(3).state(), expected)
    saver.rt.load(run)  # which waits for the save, and replaces state that exists
    assert_same(saver.train(3).state(), expected)
    for done, folder in folders.items():
        resumed = Job(name, seed=1, **options)
        resumed.rt.load(folder)
        assert_same(resumed.train(8 - done).state(), expected)


def check_refusal(run, message, **options):
    job = Job("AdamW8bit", seed=1, **options).train(2)
    before = job.state()
    with pytest.raises(halfstep.CheckpointError, match=message):
        job.rt.load(run)
    assert_same(job.state(), before)


def resume_on_ranks(run, names, stance, options):
    # This cache on the disk would give one rank the code for another's unequal shard.
    with torch.compiler.set_stance(stance), functorch_config.patch(enable_autograd_cache=False):
        for name in names:
            check_resume(run / name, name, **options)
    return names


@torch.compiler.set_stance("force_eager")
def change_layout(run):
    Job("AdamW8bit").train(2).rt.save(run / "whole")
    check_refusal(run / "whole", "saved whole.*Resume without sharding", shard=True)
    job = Job("AdamW8bit", shard=True).train(2)
    job.rt.save(run / "sharded")
    check_refusal(run / "sharded", "2 shards.*shard=True on 2 ranks")
    with pytest.raises(halfstep.CheckpointError, match="only for prepared models and optimizers"):
        job.rt.save(
            run / "extra", extra=job.optimizer.state[job.model.layers[0].weight]["exp_avg"].detach()
        )
    return [weight.full_tensor().tolist() for weight in job.model.state_dict().values()]
