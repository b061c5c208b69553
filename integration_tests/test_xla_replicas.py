"""Two replicas on the real torch-xla, joined by the stand-in in `xla_replicas.py`."""

import math
import os
import traceback
from contextlib import closing, nullcontext
from importlib import util
from unittest import mock

import pytest
import torch
from loops import assert_same_update, batches, loss_of, micro_step, mlp, plain_updates, prepared
from torch.utils.data import DataLoader, TensorDataset
from xla_replicas import Replicas

import halfstep
from halfstep_neuron import _stacks

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not util.find_spec("torch_xla"), reason="needs torch-xla"),
]


def last_round(replicas, samples):
    """An epoch at batch size 4, with a weight on the device."""
    start, ((x, y),) = mlp(), batches(samples)
    rt, model, optimizer = prepared(start, "fp32", backend="xla", max_grad_norm=0.3)
    for batch in rt.prepare(DataLoader(TensorDataset(x, y), batch_size=4)):
        rt.backward(loss_of(model, batch), weight=batch[0][:, 0].isfinite().sum())
        optimizer.step()
        optimizer.zero_grad()
    rt.close()
    replicas.check_graphs()
    rounds = [[batch] for batch in zip(x.split(8), y.split(8), strict=True)]
    assert_same_update(start, model.cpu(), plain_updates(start, rounds, max_norm=0.3))


def a_filler_runs_the_graphs_of_a_real_batch(replicas):
    from torch_xla.debug import metrics

    last_round(replicas, 16)
    metrics.clear_all()
    last_round(replicas, 20)
    assert metrics.counter_value("UncachedCompile") is None


def a_short_batch_changes_no_graph_with_a_collective(replicas):
    last_round(replicas, 22)


def a_llama_trains_through_a_last_round_that_is_short_and_has_a_filler(replicas):
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss(model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    start = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))
    tokens = torch.randint(64, (18, 12))
    labels = tokens.where(torch.arange(12) < torch.randint(4, 12, (18, 1)), -100)
    rt, model, optimizer = prepared(start, "bf16", backend="xla")
    for batch in rt.prepare(DataLoader(TensorDataset(tokens, labels), batch_size=4)):
        rt.backward(loss(model, batch), weight=(batch[1][:, 1:] >= 0).sum())
        optimizer.step()
        optimizer.zero_grad()
    rt.close()
    replicas.check_graphs()
    rounds = [[batch] for batch in zip(tokens.split(8), labels.split(8), strict=True)]
    assert_same_update(start, model.cpu(), plain_updates(start, rounds, loss=loss), "bf16")


def one_rank_alone_reads_what_was_reduced(replicas):
    rt, model, optimizer = prepared(mlp(), "fp32", backend="xla")
    data = batches(4, 4)
    loss = loss_of(model, [tensor.to(rt.device) for tensor in data[rt.rank]])
    mean = rt.reduce(loss)
    seen = [mean.item()] if rt.is_main else []
    rt.backward(loss)
    norm = rt.clip_grad_norm_(model.parameters(), 99.0)
    seen += [norm.item()] if rt.is_main else []
    optimizer.step()
    rt.close()
    replicas.check_graphs()
    plain = mlp()
    (expected := sum(loss_of(plain, batch) for batch in data) / 2).backward()
    whole = torch.cat([p.grad.flatten() for p in plain.parameters()]).norm()
    assert not rt.is_main or seen == pytest.approx([expected.item(), whole.item()], rel=1e-4)


def prepare_sends_the_weights_once_and_spreads_no_nan(replicas):
    import torch_xla

    model, rt = mlp(), halfstep.Runtime("xla")
    model.register_buffer("count", torch.tensor([2**30 + 1 + rt.rank]))
    if rt.rank:
        model[0].weight.data.fill_(math.nan)
    replicas.sent.clear()
    model = rt.prepare(model)
    weights = list(model.parameters())
    assert not any(torch_xla._XLAC._check_tensor_need_materialization(weights))
    rt.barrier()
    assert max(replicas.sent) == sum(weight.nbytes for weight in weights)
    replicas.check_graphs()
    assert model.count.item() == 2**30 + 1
    torch.testing.assert_close([w.cpu() for w in weights], list(mlp().parameters()), rtol=0, atol=0)


def gradients_are_summed_once_a_window_in_the_buckets_that_are_asked_for(replicas):
    def wide():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(*n) for n in [(6, 600), (600, 600), (600, 3)]))

    for megabytes, buckets in (("0", 1), ("1", 3)):
        rt, model, optimizer = prepared(wide(), "fp32", backend="xla", accumulate=2)
        replicas.sent.clear()
        data = batches(4, 4, 4, 4)
        with mock.patch.dict(os.environ, ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB=megabytes):
            for batch in data[rt.rank :: 2]:
                micro_step(rt, model, optimizer, [tensor.to(rt.device) for tensor in batch])
        rt.close()
        assert len(replicas.sent) == buckets + 1  # and one for the weight and the norm
        replicas.check_graphs()
        assert_same_update(wide(), model.cpu(), plain_updates(wide(), [data]))


def gather_in_a_trial():
    with (
        mock.patch.dict(os.environ, NEURON_EXTRACT_GRAPHS_ONLY="1"),
        mock.patch.object(_stacks, "has_module", lambda name: True),
        closing(halfstep.Runtime("neuron")) as rt,
    ):
        return rt.gather_objects(rt.rank)


def a_trial_compilation_says_that_it_needs_gloo(replicas):
    with pytest.raises(halfstep.HalfstepError, match="trial compilation"):
        gather_in_a_trial()


def a_trial_compilation_talks_over_gloo(replicas):
    assert gather_in_a_trial() == [0, 1]


WITHOUT_GLOO = [
    prepare_sends_the_weights_once_and_spreads_no_nan,
    a_short_batch_changes_no_graph_with_a_collective,
    a_trial_compilation_says_that_it_needs_gloo,
]
WITH_GLOO = [
    a_filler_runs_the_graphs_of_a_real_batch,
    a_short_batch_changes_no_graph_with_a_collective,
    a_llama_trains_through_a_last_round_that_is_short_and_has_a_filler,
    one_rank_alone_reads_what_was_reduced,
    gradients_are_summed_once_a_window_in_the_buckets_that_are_asked_for,
    a_trial_compilation_talks_over_gloo,
]
CASES = [(each, False) for each in WITHOUT_GLOO] + [(each, True) for each in WITH_GLOO]


def run_cases(folder):
    replicas, failures = Replicas(folder), {}
    for scenario, gloo in CASES:
        try:
            with nullcontext() if gloo else replicas.without_gloo():
                scenario(replicas)
        except (Exception, pytest.fail.Exception):
            failures[scenario.__name__, gloo] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    with mock.patch.dict(os.environ, PJRT_DEVICE="CPU"):
        folder = tmp_path_factory.mktemp("replicas")
        return halfstep.launch(run_cases, 2, args=(folder,), start_method="spawn")


@pytest.mark.parametrize(("scenario", "gloo"), CASES)
def test_on_two_replicas(scenario, gloo, failures):
    if found := "".join(rank.get((scenario.__name__, gloo), "") for rank in failures):
        pytest.fail(found, pytrace=False)
