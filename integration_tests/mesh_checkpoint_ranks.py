"""Checkpoints and weight files on the meshes of 4 ranks, against plain fp32 PyTorch."""

import copy
import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import small_transformers as small
import torch
import weight_file_jobs
from loops import assert_same_update, plain_updates, weights
from mesh_ranks import adamw, lora, qwen3, replicas_are_equal, untied
from rank_steps import momentum, runtime
from safetensors.torch import load_file
from scenario_runs import Scenarios
from torch.utils.data import DataLoader, TensorDataset

import halfstep
from halfstep._checkpoint import boxes

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
ROWS, WINDOW = small.tokens(24, seed=0), 12
REPLICAS, TENSOR = {"replicate": 2}, {"tensor": 2}
BOTH, KEPT_SHARDED = REPLICAS | TENSOR, {"accumulate_sharded": True}


@contextmanager
def shared_folder():
    rt = runtime("fp32")
    folder = Path(rt.broadcast(tempfile.mkdtemp() if rt.is_main else None))
    yield folder
    rt.barrier()
    if rt.is_main:
        shutil.rmtree(folder)


class Job:
    """Each row is a batch, and each update takes WINDOW of them, on any mesh."""

    def __init__(self, mesh, model, make_optimizer=adamw, precision="fp32", shuffle=False):
        peers = mesh.get("tensor", 1) if isinstance(mesh, dict) else 1
        self.rt = rt = runtime(precision, shard=mesh, accumulate=WINDOW * peers // 4)
        loader = DataLoader(TensorDataset(ROWS), shuffle=shuffle)
        self.model, self.optimizer, self.loader = rt.prepare(model, make_optimizer(model), loader)

    def train(self, rows):
        for count, batch in enumerate(self.loader, 1):
            self.rt.backward(small.language_loss(self.model, batch), weight=1)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if count * self.rt.data_world_size == rows:
                break
        return self


def emptied(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.zero_()
    return model


@scenario(
    [untied, adamw, "fp32", [True, TENSOR, False, {"tensor": 4}, REPLICAS, BOTH]],
    [qwen3, momentum, "fp32", [BOTH, TENSOR, TENSOR | KEPT_SHARDED, True, REPLICAS, False]],
    [lora, adamw, "fp32", [TENSOR, BOTH | KEPT_SHARDED, False, REPLICAS, TENSOR, True]],
    [small.llama, momentum, "fp16", [KEPT_SHARDED, TENSOR, True, BOTH, KEPT_SHARDED, BOTH]],
)
def a_run_moves_from_mesh_to_mesh(build, make_optimizer, precision, meshes):
    """After every 4 rows, which is mostly in mid-window."""
    start = build()
    with shared_folder() as folder:
        for leg, mesh in enumerate(meshes):
            job = Job(mesh, emptied(build()) if leg else build(), make_optimizer, precision)
            job.rt.load(folder, missing_ok=not leg)
            job.train(4).rt.save(folder, keep=1, frozen=False)
    windows = [[(part,)] for part in ROWS.split(WINDOW)]
    expected = plain_updates(start, windows, make_optimizer, None, small.language_loss)
    assert job.optimizer.updates == 2
    assert_same_update(start, job.model, expected, precision)
    assert replicas_are_equal(job.rt, job.model)


@scenario([TENSOR], [REPLICAS | KEPT_SHARDED])
def a_mesh_resumes_bit_for_bit_with_dropout_and_shuffling(mesh):
    def start(seed):
        model = small.llama(attention_dropout=0.2)
        job = Job(mesh, emptied(model) if seed else model, shuffle=True)
        job.rt.seed(seed, per_rank=True)
        return job

    with shared_folder() as folder:
        straight = start(0).train(16)
        straight.rt.save(folder, extra=straight.rt.rank)
        expected = weights(start(0).train(24).model)
        resumed = start(7)
        assert resumed.rt.load(folder) == resumed.rt.rank
    assert torch.equal(weights(resumed.train(8).model), expected)


@scenario([REPLICAS], [TENSOR])
def each_value_is_written_once_and_nothing_is_gathered(mesh):
    job = Job(mesh, small.llama()).train(WINDOW)
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.distributed.tensor.DTensor, "full_tensor")
        checkpoint = job.rt.save(folder)
        job.rt.load(folder)
        files = [load_file(path) for path in checkpoint.glob("*.safetensors")]
        shared = json.loads((checkpoint / "rank-0.json").read_text())["shared"]
    assert shared["tensor_parallel"] == mesh.get("tensor", 1)
    for word in "models", "exp_avg'", "exp_avg_sq":
        written = sum(t.numel() for file in files for name, t in file.items() if word in name)
        assert written == small.llama().num_parameters()


@scenario([TENSOR], [REPLICAS])
def another_base_is_noticed_on_every_rank(mesh):
    other = lora()
    other.base_model.model.model.layers[1].mlp.down_proj.base_layer.weight.data[-1, -1] += 1e-4
    with shared_folder() as folder:
        Job(True, lora()).rt.save(folder, frozen=False)
        with pytest.raises(halfstep.CheckpointError, match=r"base: \S*1.mlp.down[^,]*values\. "):
            Job(mesh, other).rt.load(folder)


@scenario([TENSOR], [BOTH])
def an_empty_model_is_filled_from_a_folder_and_written_back(mesh):
    rt, expected = runtime("fp32", shard=mesh), untied()
    with halfstep.empty_weights():
        model = untied()
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "BLOCK", 500)
        expected.save_pretrained(folder / "in")
        rt.barrier()
        rt.load_weights(model := rt.prepare(model), folder / "in")
        torch.testing.assert_close(model(ROWS).logits, expected(ROWS).logits)
        copy.deepcopy(model).save_pretrained(folder / "out", dtype="bf16", max_shard_size="20KB")
        weight_file_jobs.assert_weights(
            weight_file_jobs.reload(folder / "out"), expected, torch.bfloat16
        )
        rt.prepare(lora()).save_pretrained(folder / "adapter")
        adapted = weight_file_jobs.peft.PeftModel.from_pretrained(small.llama(), folder / "adapter")
        weight_file_jobs.assert_weights(adapted, lora())
