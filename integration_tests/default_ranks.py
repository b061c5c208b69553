"""Averages, dtypes and dropped models on two ranks."""

import copy

import test_adapters
import test_average
import test_declared_fp32
import test_dropped_models
import test_optimizers_bf16
import torch
from loops import assert_same_update, batches, micro_step, plain_updates, sgd
from scenario_runs import Scenarios, shared_folder
from test_weights import network
from torch import nn

import halfstep

SCENARIOS = Scenarios()


@SCENARIOS.add(["fp32", False], ["fp32", True], ["bf16", True])
def average(weights, shard):
    with shared_folder() as folder:
        test_average.follows_each_applied_update(folder, weights=weights, shard=shard)


@SCENARIOS.add(["fp32"], ["bf16"])
def declared(weights):
    with shared_folder() as folder:
        shard = {"cast_parameters": weights == "fp32"}
        test_declared_fp32.same_experts_as_in_fp32(folder, weights, shard=shard)


@SCENARIOS.add([False], [True])
def dropped(shard):
    test_dropped_models.only_the_last_trial_stays(shard=shard)


@SCENARIOS.add()
def sparse():
    test_optimizers_bf16.frequent_rows_get_their_whole_gradient()


@SCENARIOS.add([False], [True])
def the_optimizer_comes_later_and_some_stays_in_fp32(shard):
    start, data = network(), batches(16)
    start[3].requires_grad_(False)
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", shard=shard and {"wrap": ()})
    model = rt.prepare(copy.deepcopy(start))
    optimizer = rt.prepare(torch.optim.SGD(model.parameters(), lr=5))
    assert [layer.weight.itemsize for layer in model] == [2, 2, 4, 4, 2]
    micro_step(rt, model, optimizer, *data)
    plain = plain_updates(start, [data], lambda m: torch.optim.SGD(m.parameters(), lr=5))
    assert_same_update(start, model, plain, "bf16")


@SCENARIOS.add()
def an_empty_model_gets_rank_0s_writes():
    rt = halfstep.Runtime("cpu-bf16", shard=True)
    with halfstep.empty_weights():
        model = nn.Linear(4, 4)
        model.weight.data.zero_()
        model.bias = nn.Parameter(torch.arange(4.0) + rt.rank)
    model, _ = rt.prepare(model, sgd(model))
    assert model(torch.ones(4)).tolist() == [0, 1, 2, 3]


@SCENARIOS.add()
def a_pipeline_holds_a_sharded_model():
    with shared_folder() as folder:
        test_adapters.a_pipeline_samples_and_saves_a_prepared_model(folder, shard=True)
