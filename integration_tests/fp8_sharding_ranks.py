"""A small Llama in fp8, sharded: torchao emulated, and the stand-in for Transformer Engine."""

import contextlib
import copy
import tempfile
from pathlib import Path

import pytest
import small_transformers as small
import torch
import torch.distributed as dist
from fp8_helpers import assert_same, backends_for, error
from loops import weights
from safetensors.torch import load_file
from scenario_runs import Scenarios
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep

SCENARIOS = Scenarios()
scenario = SCENARIOS.add


def llama():
    return small.llama(hidden_size=64, intermediate_size=96, head_dim=16)


def lora():
    return small.with_lora(llama(), init_lora_weights=False)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-2, **options)


def fused_adamw(model):
    return adamw(model, fused=True)


def foreach_adamw(model):
    return adamw(model, foreach=True)


class Job:
    def __init__(
        self, shard, model=None, make_optimizer=sgd, recipe="tensorwise", runtime=None, **options
    ):
        with backends_for(recipe) as make:
            backend = make(timeout=60, **options)
            self.rt = halfstep.Runtime(backend, shard=shard, accumulate=2, **runtime or {})
            model = model or llama()
            self.model, self.optimizer = self.rt.prepare(model, make_optimizer(model))
        self.stream = self.rt.rank // (shard.get("tensor", 1) if isinstance(shard, dict) else 1)

    def loss(self, seed=0):
        with backends_for(
            self.rt.backend.recipe
        ):  # The stand-in asks for its card in each forward.
            return small.language_loss(self.model, [small.tokens(3, 10 * seed + self.stream)])

    def train(self, *seeds):
        """The change of the weights, after one micro-batch for each seed."""
        before = weights(self.model).float()
        for seed in seeds or range(4):
            self.rt.backward(self.loss(seed))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return weights(self.model).float() - before


class Gathers(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.c10d._allgather_base_.default and args[0].numel() > 64:
            self.bytes += args[0].nbytes
        return func(*args, **kwargs or {})


def bytes_of_a_forward(model):
    with torch.no_grad(), Gathers() as gathers:
        model(small.tokens(1, 0))
    return gathers.bytes


def counts(model):
    """How many weights are in the blocks' Linears, and how many elsewhere."""
    narrow = sum(p.numel() for name, p in model.named_parameters() if "_proj" in name)
    return narrow, sum(p.numel() for p in model.parameters()) - narrow


@contextlib.contextmanager
def shared_folder(rt):
    with tempfile.TemporaryDirectory() as own:
        yield Path(rt.gather_objects(own)[0])
        dist.barrier()


def fp32_update(streams, seeds=(0, 1)):
    plain = llama()
    batch = torch.cat([small.tokens(3, 10 * seed + s) for seed in seeds for s in range(streams)])
    small.language_loss(plain, [batch]).backward()
    return -0.1 * torch.cat([p.grad.flatten() for p in plain.parameters()])


@scenario(
    [True, {}, 1, 4],
    [{"cast_parameters": True}, {}, 1, 2],
    [{"wrap": "model.layers.*.mlp.*_proj"}, {}, 1, 4],
    [True, {"gather_fp8": False}, 4, 4],
    [True, {"recipe": "rowwise"}, 4, 4],
)
def a_converted_weight_travels_as_one_byte(shard, options, narrow_bytes, other_bytes):
    job = Job(shard, **options)
    narrow, other = counts(job.model)
    assert bytes_of_a_forward(job.model) == narrow * narrow_bytes + other * other_bytes
    assert 0.015 < error(job.train(0, 1), fp32_update(2)) < 0.12


@scenario(
    [True, llama, sgd],
    [True, llama, fused_adamw],
    [True, llama, foreach_adamw],
    [True, lora, adamw],
    [{"reshard_after_forward": False}, llama, adamw],
    [{"accumulate_sharded": True}, llama, sgd],
    [{"replicate": 2}, llama, sgd],
)
def updates_match_the_unsharded_run(shard, build, make_optimizer):
    sharded, whole = (Job(each, build(), make_optimizer) for each in (shard, False))
    for each in sharded, whole:
        each.model.activation_checkpointing_enable({"use_reentrant": False})
    assert error(sharded.train(), whole.train()) < 1e-6


@scenario()
def bf16_weights_train_alike():
    jobs = [Job(each, runtime={"weights": "bf16"}) for each in (True, False)]
    assert_same(*(job.loss() for job in jobs))
    narrow, other = counts(jobs[0].model)
    assert bytes_of_a_forward(jobs[0].model) <= narrow + 2 * other
    update, expected = jobs[0].train(0, 1), fp32_update(2)
    assert update @ expected / (expected @ expected) == pytest.approx(1, abs=0.1)


@scenario([True, False], [False, True], [True, True])
def a_checkpoint_moves_between_layouts(first, second):
    saver, loader = (Job(shard, make_optimizer=adamw) for shard in (first, second))
    saver.train(0, 1), loader.train(5, 6)
    with shared_folder(saver.rt) as folder:
        saver.rt.save(folder)
        loader.rt.load(folder)
    assert_same(weights(loader.model), weights(saver.model))
    assert error(loader.train(2, 3), saver.train(2, 3)) < 1e-6


@scenario(["tensorwise"], ["current"])
def an_export_fills_an_empty_model(recipe):
    trained, plain = Job(True, recipe=recipe), llama()
    trained.train(0, 1)
    with halfstep.empty_weights():
        empty = llama()
    fresh = Job(True, empty, recipe=recipe)
    with shared_folder(trained.rt) as folder:
        trained.rt.export(trained.model, folder / "model.safetensors")
        fresh.rt.load_weights(fresh.model, folder / "model.safetensors")
        plain.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    assert_same(weights(plain), weights(trained.model))
    assert len(fresh.rt.backend.report(fresh.model).converted) == 15
    assert_same(fresh.loss(), trained.loss())
    if recipe == "tensorwise":
        narrow, other = counts(fresh.model)
        assert bytes_of_a_forward(fresh.model) == narrow + 4 * other


@scenario()
def a_copy_gathers_its_own_weights_in_fp8():
    job, prompt = Job(True), small.tokens(1, 0)
    twin, expected = copy.deepcopy(job.model), job.model(prompt).logits
    job.train(0, 1)
    assert_same(twin(prompt).logits, expected)
    assert bytes_of_a_forward(twin) == bytes_of_a_forward(job.model)
    with pytest.raises(halfstep.HalfstepError, match="gather_fp8=False"):
        job.rt.backend.restore(twin)


@scenario([torch.no_grad], [torch.inference_mode])
def ranks_generate_different_lengths(mode):
    jobs, prompt = (Job(True), Job(False)), small.tokens(1, dist.get_rank())
    for job in jobs:
        job.train(0, 1)
    with mode():
        options = {"max_new_tokens": 2 + 2 * dist.get_rank(), "do_sample": False}
        assert_same(*(job.model.generate(prompt, **options) for job in jobs))
    assert error(jobs[0].train(2, 3), jobs[1].train(2, 3)) < 1e-6


@scenario()
def a_restored_model_gathers_plain_weights_and_trains_on():
    jobs = Job(True), Job(False)
    for job in jobs:
        job.train(0, 1)
        job.rt.backend.restore(job.model)
    assert bytes_of_a_forward(jobs[0].model) == 4 * sum(counts(jobs[0].model))
    assert error(*(job.train(2, 3) for job in jobs)) < 1e-6


@scenario([True], [{"wrap": "model.layers.*.mlp.*_proj"}])
def a_model_that_changes_stays_in_fp8(shard):
    jobs = [Job(each, llama().requires_grad_(False), exclude="lm_head") for each in (shard, False)]
    for job in jobs:
        job.model.model.layers[0].requires_grad_(True)
        job.train(0, 1)
        torch.manual_seed(0)
        job.model.model.norm = nn.LayerNorm(64)
    assert error(*(job.train(2, 3) for job in jobs)) < 1e-6
    narrow, other = counts(jobs[0].model)
    assert bytes_of_a_forward(jobs[0].model) == narrow + 4 * other


@scenario()
def a_compiled_model_gathers_in_fp8():
    job = Job(True, runtime={"compile": {"backend": "aot_eager"}})
    assert error(job.train(0, 1), Job(False).train(0, 1)) < 1e-6


def sharded_by_hand():
    model = llama()
    for block in (*model.model.layers, model):
        fully_shard(block)
    return model


@scenario(["tensorwise"], ["current"])
def a_model_that_the_user_sharded_converts(recipe):
    adopted = Job(False, sharded_by_hand(), recipe=recipe)
    assert error(adopted.train(), Job(False, recipe=recipe).train()) < 1e-6


@scenario([llama, True], [sharded_by_hand, False])
def transformer_engine_keeps_no_gathered_weight(build, shard):
    job, saved = Job(shard, build(), recipe="current", exclude="lm_head"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = job.loss()
    gate_weights = [tensor for tensor in saved if tensor.shape == (96, 64)]
    assert gate_weights and not any(each.untyped_storage().nbytes() for each in gate_weights)
    job.rt.backward(loss)


@scenario(["tensorwise"], ["rowwise"])
def tensor_parallelism_makes_the_fp32_update(recipe):
    job = Job({"tensor": 2}, recipe=recipe)
    assert len(job.rt.backend.report(job.model).converted) == 15
    assert 0.015 < error(job.train(0, 1), fp32_update(1)) < 0.12


def on_four_ranks():
    """For each mesh: the bytes and the update, with weights gathered in fp8 and without."""
    keeps_the_group_open, results = halfstep.Runtime("cpu-bf16"), []
    for mesh in {"replicate": 2}, {"tensor": 2}:
        jobs = [Job(mesh, gather_fp8=each) for each in (True, False)]
        expected = fp32_update(4 // mesh.get("tensor", 1))
        results += [[(bytes_of_a_forward(j.model), j.train(0, 1), expected) for j in jobs]]
    keeps_the_group_open.close()
    return results


@scenario()
def a_layer_that_tensor_parallelism_would_misalign_stays_in_bf16():
    job = Job({"tensor": 2}, small.llama(hidden_size=64, intermediate_size=48, head_dim=16))
    kept = job.rt.backend.report(job.model).kept
    assert kept["model.layers.0.mlp.up_proj"] == "64 -> 48 is not in multiples of 32"
    assert job.train(0, 1).isfinite().all()


@scenario()
def transformer_engine_refuses_tensor_parallelism_and_leaves_the_model():
    model = llama()
    with pytest.raises(ValueError, match="engine='torchao'"):
        Job({"tensor": 2}, model, recipe="current")
    assert_same(weights(model), weights(llama()))
    assert type(model.lm_head) is nn.Linear
