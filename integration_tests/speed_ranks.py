"""The options for speed and memory on 2 ranks, each against plain fp32 on all the ranks' data."""

import copy

import pytest
import small_transformers as small
import torch
from loops import assert_same_update, plain_updates, sgd
from rank_steps import runtime
from scenario_runs import Scenarios
from torch import nn
from torch.distributed.fsdp import FSDPModule

import halfstep

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
BLOCKS = {"blocks": True, "backend": "aot_eager"}


def untied():
    return small.llama(tie_word_embeddings=False)


def lora():
    return small.with_lora(small.llama(), init_lora_weights=False)


def assert_trains_like_fp32(start, batch_of, loss, precision="fp32", **options):
    torch.compiler.reset()
    rt, model = runtime(precision, accumulate=2, **options), copy.deepcopy(start)
    model, optimizer = rt.prepare(model, sgd(model))
    parts = rt.data_world_size
    windows = [[batch_of(step, at) for at in range(2 * parts)] for step in range(3)]
    for window in windows:
        for batch in window[rt.data_rank :: parts]:
            rt.backward(loss(model, batch), weight=len(batch[0]))
            optimizer.step(), optimizer.zero_grad()
    assert_same_update(start, model, plain_updates(start, windows, loss=loss), precision)
    return model


def text(step, at):
    return (small.tokens(2 + at % 2, 10 * step + at, length=5 + step),)


def fused_loss(model, batch):
    outputs = model(input_ids=batch[0], labels=batch[0])
    assert (outputs.logits is None) == hasattr(model, "_halfstep")
    return outputs.loss


@scenario(
    [small.llama, False, "fp16"],
    [small.llama, True, "bf16"],
    [untied, True, "fp32"],
    [untied, {"tensor": 2}, "fp32"],
    [lora, {"accumulate_sharded": True}, "fp32"],
)
def the_fused_loss_with_recomputed_blocks(build, shard, precision):
    options = {"fuse_loss": True, "recompute": True, "shard": shard}
    assert_trains_like_fp32(build(), text, fused_loss, precision, **options)


@scenario([small.llama, False], [small.llama, True], [lora, True])
def compiled_blocks(build, shard):
    compiles = []

    def compiler(graph, inputs):
        compiles.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"fuse_loss": True, "recompute": True, "compile": BLOCKS | {"backend": compiler}}
    assert_trains_like_fp32(build(), text, fused_loss, shard=shard, **options)
    # Static sizes, then any number of rows, then any length. LoRA's first block differs.
    assert 1 <= len(compiles) <= (6 if build is lora else 3)


class Scaled(nn.Linear):
    def __init__(self, gain):
        super().__init__(4, 4)
        self.gain = gain

    def forward(self, x):
        return (super().forward(x) * self.gain).tanh()


def images(step, at):
    return (torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(10 * step + at)),)


def size(model, batch):
    return model(batch[0]).square().mean()


@scenario()
def sharded_blocks_that_differ_in_a_setting_stay_different():
    torch.manual_seed(0)
    start = nn.Sequential(Scaled(1), Scaled(2), Scaled(3))
    model = assert_trains_like_fp32(start, images, size, shard=True, compile=BLOCKS)
    assert all(isinstance(block, FSDPModule) for block in model)
    batch = images(0, 0)[0]
    torch.testing.assert_close(copy.deepcopy(model)(batch), model(batch))


@scenario([False], [True])
def channels_last(shard):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Tanh(), nn.Conv2d(6, 2, 2))
    assert_trains_like_fp32(start, images, size, shard=shard, channels_last=True)


@scenario()
def a_head_that_is_a_unit_of_its_own_must_stay_gathered():
    staying = {"wrap": "lm_head", "reshard_after_forward": False}
    assert_trains_like_fp32(untied(), text, fused_loss, fuse_loss=True, shard=staying)
    model = runtime("fp32", fuse_loss=True, shard={"wrap": "lm_head"}).prepare(untied())
    with pytest.raises(halfstep.HalfstepError, match="its head is a unit of sharding"):
        fused_loss(model, text(0, 0))
