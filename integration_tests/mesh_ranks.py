"""Replicas and tensor parallelism on 4 ranks, against plain fp32 PyTorch on all the data."""

import copy
import functools
import math

import pytest
import small_transformers as small
import torch
from loops import assert_same_update, batches, loss_of, mlp, plain_updates, sgd, weights
from rank_steps import momentum, runtime
from scenario_runs import Scenarios
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import halfstep

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
MESHES = [{"replicate": 2}, {"tensor": 2}, {"replicate": 2, "tensor": 2}]
PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def untied():
    return small.llama(tie_word_embeddings=False, attention_bias=True, num_key_value_heads=4)


def qwen3():
    return small.llama("Qwen3")


def lora():
    return small.with_lora(small.llama(), init_lora_weights=False)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def foreach_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, foreach=True)


def replicas_are_equal(rt, model):
    """`full_tensor` gives each rank the values of its own replica."""
    return all(map(functools.partial(torch.equal, own := weights(model)), rt.gather_objects(own)))


@scenario(
    *([mesh, small.llama, momentum, "fp32"] for mesh in MESHES),
    *([mesh, lora, adamw, "fp32"] for mesh in MESHES[1:]),
    [{"tensor": 4}, untied, adamw, "fp32"],
    [{"replicate": 4}, small.llama, adamw, "fp32"],
    [{"tensor": 2}, untied, foreach_adamw, "fp32"],
    [{"tensor": 2}, qwen3, momentum, "fp32"],
    [{"tensor": 2, "cast_parameters": True}, untied, momentum, "bf16"],
    [{"tensor": 2, "accumulate_sharded": True}, small.llama, momentum, "fp16"],
    [{"replicate": 2, "tensor": 2}, small.llama, momentum, "fp16"],
)
def an_epoch_equals_plain_pytorch(mesh, build, make_optimizer, precision):
    start, rows = build(), small.tokens(19, seed=0)
    rt = runtime(precision, shard=mesh, accumulate=2, max_grad_norm=0.2)
    model = copy.deepcopy(start)
    model.activation_checkpointing_enable()
    loader = DataLoader(TensorDataset(rows), batch_size=2)
    model, optimizer, loader = rt.prepare(model, make_optimizer(model), loader)
    steps = []
    for batch in loader:
        rt.backward(small.language_loss(model, batch), weight=len(batch[0]))
        optimizer.step()
        optimizer.zero_grad()
        steps += [optimizer.last_step] * rt.sync_gradients
    windows = [[(part,)] for part in rows.split(4 * 4 // mesh.get("tensor", 1))]
    expected = plain_updates(start, windows, make_optimizer, 0.2, small.language_loss)
    assert_same_update(start, model, expected, precision)
    assert replicas_are_equal(rt, model)
    assert [step.weight for step in steps] == [len(window[0][0]) for window in windows]
    (loss := small.language_loss(plain := copy.deepcopy(start), windows[0][0])).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), math.inf).item()
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    assert (steps[0].loss, steps[0].grad_norm) == pytest.approx((loss.item(), norm), tolerance)


def with_plan(mesh):
    return {**mesh, "plan": PLAN} if "tensor" in mesh else mesh


@scenario(*([mesh] for mesh in MESHES))
def each_norm_counts_a_value_once(mesh):
    rt, plain = runtime("fp32", shard=with_plan(mesh)), mlp()
    model, data = rt.prepare(mlp()), batches(*[4] * rt.data_world_size)
    rt.prepare(sgd(model))
    rt.backward(loss_of(model, data[rt.data_rank]))
    sum(loss_of(plain, batch) / len(data) for batch in data).backward()
    for order in 1, 2, 3, math.inf:
        expected = nn.utils.clip_grad_norm_(plain.parameters(), math.inf, order)
        torch.testing.assert_close(rt.clip_grad_norm_(model.parameters(), 1e9, order), expected)


@scenario(*([mesh] for mesh in MESHES))
def metrics_count_each_sample_once(mesh):
    rt = runtime("fp32", shard=mesh)
    torch.manual_seed(rt.rank)
    loader = rt.prepare(DataLoader(range(11), batch_size=2, shuffle=True))
    seen, count = [], 0
    for batch in loader:
        seen += rt.gather_for_metrics(batch).tolist()
        count += 0 if loader.is_filler else len(batch)
        peers = rt.gather_objects(batch.tolist())
        assert peers[rt.rank] == peers[rt.data_rank * mesh.get("tensor", 1)]
    assert sorted(seen) == list(range(11))
    assert rt.reduce(count, "sum") == rt.reduce(torch.tensor(float(count)), "sum") == 11
    assert rt.gather(rt.data_rank).tolist() == list(range(rt.data_world_size))
    assert rt.reduce(int(rt.rank == 3), "max") == 1


@scenario()
def a_gather_in_the_loss_counts_each_row_once():
    def loss(model, batch, gather=lambda rows: rows):
        return gather(model(batch[0])).var(0).sum()

    rt, data = runtime("fp32", shard=with_plan({"tensor": 2})), batches(4, 4)
    model = rt.prepare(mlp())
    optimizer = rt.prepare(sgd(model))
    rt.backward(loss(model, data[rt.data_rank], functools.partial(rt.gather, grad=True)))
    optimizer.step()
    assert_same_update(mlp(), model, plain_updates(mlp(), [data], loss=loss))


@scenario(*([mesh] for mesh in MESHES), [{"replicate": 2, "accumulate_sharded": True}])
def replicas_of_bf16_weights_stay_equal_under_dropout(mesh):
    model = nn.Sequential(*mlp(), nn.Dropout(0.5), nn.Linear(3, 3))
    rt = runtime("bf16", shard=with_plan(mesh), weights="bf16", accumulate=3)
    model, optimizer = rt.prepare(model, adamw(model))
    before = weights(model)
    for step in range(6):
        torch.manual_seed(10 * step + rt.rank)
        rt.backward(loss_of(model, batches(4, seed=step + 9 * rt.data_rank)[0]))
        optimizer.step()
        optimizer.zero_grad()
    assert replicas_are_equal(rt, model)
    assert not torch.equal(before, weights(model))


@scenario([small.llama, MESHES[1]], [lora, MESHES[2]])
def streams_generate_different_lengths_from_a_copy(build, mesh):
    plain, rt = build().eval(), runtime("fp32", shard=mesh)
    model, length = copy.deepcopy(rt.prepare(build()).eval()), 2 + 4 * rt.data_rank
    settings = {"input_ids": small.tokens(2, rt.data_rank), "min_new_tokens": length}
    settings["max_new_tokens"] = length
    assert torch.equal(model.generate(**settings), plain.generate(**settings))


@scenario()
def uneven_shards_of_a_cut_weight_load_and_train():
    """Judged by outputs, since the `full_tensor` of torch 2.8 joins such shards wrongly."""
    start, data = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3)), batches(4, 4)
    rt = runtime("fp32", shard=with_plan({"tensor": 2}))
    start.load_state_dict(rt.broadcast(start.state_dict()))
    model = rt.prepare(nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3)))
    model.load_state_dict(start.state_dict())
    optimizer = rt.prepare(sgd(model))
    rt.backward(loss_of(model, data[rt.data_rank]))
    optimizer.step()
    torch.testing.assert_close(model(data[0][0]), plain_updates(start, [data])(data[0][0]))


@scenario()
def a_model_is_upcast_after_it_was_cut():
    start, data = untied().bfloat16(), [(small.tokens(2, stream),) for stream in (0, 1)]
    rt = runtime("fp32", shard={"tensor": 2})
    model = rt.prepare(copy.deepcopy(start).requires_grad_(False)).requires_grad_()
    with pytest.warns(UserWarning, match="Upcast"):
        optimizer = rt.prepare(sgd(model))
    rt.backward(small.language_loss(model, data[rt.data_rank]))
    optimizer.step()
    start = start.float()
    assert_same_update(start, model, plain_updates(start, [data], loss=small.language_loss))


@scenario()
def an_empty_model_starts_alike_on_every_mesh():
    found = []
    for mesh in False, True, *MESHES:
        with halfstep.empty_weights():
            model = untied()
        found.append(weights(runtime("fp32", shard=mesh).prepare(model)))
    assert len(torch.stack(found).unique(dim=0)) == 1


@scenario(["replicate"], ["tensor"])
def a_users_own_mesh_is_adopted(other):
    names = ("replicate", "shard") if other == "replicate" else ("shard", "tensor")
    rt, model = runtime("fp32", shard={other: 2}, max_grad_norm=0.1), mlp()
    mesh, data = init_device_mesh("cpu", (2, 2), mesh_dim_names=names), batches(4, 4, 4, 4)
    if other == "tensor":
        parallelize_module(model, mesh["tensor"], PLAN)
        mesh, data = mesh["shard"], data[:2]
    fully_shard(model, mesh=mesh)
    if other == "tensor":
        with pytest.raises(ValueError, match=r"Runtime\(shard=\{'tensor': n\}\)"):
            runtime("fp32").prepare(model)
    model, optimizer = rt.prepare(model, sgd(model))
    rt.backward(loss_of(model, data[rt.data_rank]))
    optimizer.step()
    assert_same_update(mlp(), model, plain_updates(mlp(), [data], max_norm=0.1))


@scenario()
def what_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"world size of 4.*\(2, 2\), \(1, 4\)"):
        runtime("fp32", shard={"tensor": 3})
    model, before = small.llama(), weights(small.llama())
    with pytest.raises(ValueError, match=r"the 2 heads of .*k_proj\. Choose from 1, 2\."):
        runtime("fp32", shard={"tensor": 4}).prepare(model)
    assert torch.equal(weights(model), before)
    for plan, message in (
        (None, "carries no plan"),
        ({"9": ColwiseParallel()}, "names no module"),
        ({"1": ColwiseParallel()}, "1 is a Tanh"),
        ({"0": "diagonal"}, "the style 'diagonal'"),
    ):
        with pytest.raises(ValueError, match=message):
            runtime("fp32", shard={"tensor": 2, "plan": plan}).prepare(mlp())


@scenario()
def a_weight_that_the_plan_forgets_is_named():
    model = nn.Sequential(mlp()[0], nn.PReLU(), mlp()[2])
    rt = runtime("fp32", shard=with_plan({"tensor": 2}))
    model, optimizer = rt.prepare(model, sgd(model))
    rt.backward(loss_of(model, batches(4)[0]))
    with pytest.raises(halfstep.HalfstepError, match=r"different gradients for 1\.weight"):
        optimizer.step()


@scenario()
def peers_with_different_inputs_are_refused():
    rt = runtime("fp32", shard=with_plan({"tensor": 2}))
    with pytest.raises(halfstep.HalfstepError, match=r"Ranks 0 and 1 .* rt\.data_rank"):
        rt.prepare(mlp())(batches(4, seed=rt.rank)[0][0])
