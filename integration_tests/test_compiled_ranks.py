"""A compiled model on two ranks reduces its first gradients while it computes the rest."""

import copy

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import halfstep

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def train(bucket_cap_mb):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip
    plain, events = transformers.LlamaForCausalLM(config), []

    def note_reduction(state, bucket):
        events.append("reduce")
        return allreduce_hook(state, bucket)

    def compiler(graph, inputs):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        def noting(graph, _):
            return make_boxed_func(lambda *args: events.append("compute") or graph(*args))

        return aot_autograd(fw_compiler=noting)(graph, inputs)

    torch.compiler.reset()
    ddp = {"comm_hook": note_reduction, "bucket_cap_mb": bucket_cap_mb}
    rt = halfstep.Runtime("cpu-bf16", precision="fp32", compile={"backend": compiler}, ddp=ddp)
    model = copy.deepcopy(plain)
    theirs, ours = (torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model))
    model, ours = rt.prepare(model, ours)
    for tokens in torch.randint(64, (2, 2, 1, 8)):  # DDP learns its buckets in the first pass.
        loss = model(tokens[rt.rank], labels=tokens[rt.rank]).loss
        events.clear()
        rt.backward(loss)
        ours.step(), ours.zero_grad()
        plain(tokens[:, 0], labels=tokens[:, 0]).loss.backward()
        theirs.step(), theirs.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    return events


def work():
    keeps_the_group_open = halfstep.Runtime("cpu-bf16")
    with_large_buckets, with_small_ones = train(2), train(0.5)
    keeps_the_group_open.close()
    return with_large_buckets, with_small_ones


def test_the_reduction_overlaps_a_compiled_backward():
    for cut, whole in halfstep.launch(work, 2):
        assert "compute" in cut[cut.index("reduce") :]
        assert "compute" not in whole[whole.index("reduce") :]  # Dynamo cannot cut so finely.
