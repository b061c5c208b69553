"""Checkpoints of torchao's tensor subclasses: low-bit optimizer state, and quantized weights."""

import pytest
import torch
from checkpoint_helpers import assert_same
from torch import nn

import halfstep

quantization = pytest.importorskip("torchao.quantization")
jobs = pytest.importorskip("subclass_jobs")

pytestmark = pytest.mark.ranks

each_kind_of_parameter = pytest.mark.parametrize(
    "options",
    [{}, *({"dtype": torch.bfloat16, "weights": each} for each in ("keep", "bf16"))],
    ids=["fp32", "kept", "bf16"],
)
"""Arguments of `Job`: the model's `dtype`, and those of the Runtime."""


@pytest.fixture
def eager():
    """torchao compiles its update, for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


@each_kind_of_parameter
@pytest.mark.parametrize("name", jobs.OPTIMIZERS)
def test_low_bit_state_resumes_bit_for_bit(tmp_path, eager, name, options):
    jobs.check_resume(tmp_path, name, **options)


@each_kind_of_parameter
@pytest.mark.parametrize("shard", [False, True], ids=["DDP", "FSDP2"])
def test_two_ranks_resume_bit_for_bit(tmp_path, shard, options):
    if shard and options:
        pytest.skip("torchao's low-bit state fails on sharded bf16 parameters")
    arguments = tmp_path, jobs.OPTIMIZERS, "force_eager", options | {"shard": shard}
    assert halfstep.launch(jobs.resume_on_ranks, 2, arguments) == [jobs.OPTIMIZERS] * 2


@pytest.mark.slow
@each_kind_of_parameter
def test_compiled_updates_resume_bit_for_bit(tmp_path, options):
    jobs.check_resume(tmp_path, "AdamW8bit", **options)


@pytest.mark.slow
def test_compiled_updates_of_shards_resume_bit_for_bit(tmp_path):
    arguments = tmp_path, ["AdamW8bit"], "default", {"shard": True}
    assert halfstep.launch(jobs.resume_on_ranks, 2, arguments) == [["AdamW8bit"]] * 2


def test_another_layout_takes_the_weights_and_refuses_wrapped_shards(tmp_path, eager):
    weights, _ = halfstep.launch(jobs.change_layout, 2, [tmp_path])
    jobs.check_refusal(tmp_path / "sharded", "2 shards.*shard=True on 2 ranks")
    rt = halfstep.Runtime("cpu-bf16")
    model = rt.prepare(jobs.Branches())
    rt.load(tmp_path / "sharded")
    assert [weight.tolist() for weight in model.parameters()] == weights

    job = jobs.Job("AdamW8bit", seed=1)
    job.rt.load(tmp_path / "whole")
    assert type(job.optimizer.state[job.model.layers[0].weight]["exp_avg"]) is not torch.Tensor


def test_frozen_int8_weights_load_and_are_not_exported(tmp_path):
    def quantized(seed):
        rt = halfstep.Runtime("cpu-bf16")
        rt.seed(seed)
        model = nn.Sequential(nn.Linear(32, 32)).requires_grad_(False)
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig(version=2))
        return rt, rt.prepare(model)

    rt, saved = quantized(0)
    rt.save(tmp_path)
    rt, loaded = quantized(1)
    rt.load(tmp_path)
    assert_same(*([jobs.parts(p) for p in model.parameters()] for model in (loaded, saved)))
    with pytest.raises(halfstep.CheckpointError, match="would need pickle"):
        rt.export(loaded, tmp_path / "model.safetensors")
