"""Outputs whose fp32 copy is put off, with the compiler, several ranks and a real model."""

import pytest
import torch
from test_outputs import SIDE, Scorer, X, prepared, waits
from torch.utils.data import DataLoader

import halfstep
from halfstep._runtime import outputs


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def collect_and_train(shard, defer):
    outputs._SUPPORTED, supported = defer, outputs._SUPPORTED
    try:
        rt, model = halfstep.Runtime("cpu-bf16", shard=shard), Scorer()
        loader = DataLoader(torch.cat([X, X + 1]), batch_size=SIDE)
        model, optimizer, loader = rt.prepare(model, torch.optim.SGD(model.parameters(), 1), loader)
        seen = []
        for collect in (rt.gather, rt.gather_for_metrics, rt.reduce, rt.broadcast):
            for x in loader:
                with torch.no_grad():
                    evaluated = model(x).logits
                logits, loss = model(x)
                assert waits(logits) == waits(evaluated) == defer
                seen.append(collect(evaluated))
                rt.backward(loss + logits.square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return seen
    finally:
        outputs._SUPPORTED = supported


def compare_with_the_copy(shards=(False, True)):
    for shard in shards:
        same(collect_and_train(shard, defer=True), collect_and_train(shard, defer=False))


def test_collectives_on_one_rank():
    compare_with_the_copy([False])


def test_collectives_and_sharding_on_two_ranks():
    halfstep.launch(compare_with_the_copy, 2)


def smooth(x):
    return x.float()[:, 1:].log_softmax(-1).mean() * x.shape[0]


def changing(x):
    return x.mul_(2).sin().sum()


def viewing(x):
    return x.view(x.shape)[:, 1:]


def broken(x):
    return len(x.tolist()) * x.sum() + len(x.tolist()) * x.mean()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "backend"),
    [
        (smooth, "eager"),
        (smooth, "aot_eager"),
        (smooth, "inductor"),
        (changing, "aot_eager"),
        (viewing, "aot_eager"),
        (broken, "aot_eager"),
    ],
)
def test_a_compiled_function_takes_it_and_compiles_once(function, backend, mode, monkeypatch):
    def run():
        torch.compiler.reset()
        model, seen = prepared(), []
        compiled = torch.compile(function, backend=backend, fullgraph=function is not broken)
        for step in range(3):
            with mode(), torch._dynamo.config.patch(error_on_recompile=step > 0):
                logits = model(X + step).logits
                assert waits(logits) == outputs._SUPPORTED
                loss = compiled(logits)
            assert type(loss) is torch.Tensor
            if loss.requires_grad:
                loss.sum().backward()
            seen += [loss, logits + 0]
        return seen, model.head.weight.grad

    actual = run()
    monkeypatch.setattr(outputs, "_SUPPORTED", False)
    same(actual, run())


@pytest.mark.slow
def test_a_step_that_is_compiled_whole_has_no_graph_break():
    model = prepared()
    logits = torch.compile(lambda x: model(x).logits, backend="aot_eager", fullgraph=True)(X)
    assert type(logits) is torch.Tensor
    same(logits, model(X).logits)


@pytest.mark.slow
@pytest.mark.parametrize("keeps", [False, True])
def test_a_compiled_backward_may_hold_it_but_the_model_may_not(keeps):
    def finish(logits, loss):
        original.kept = logits if keeps else None
        return logits, loss

    torch.compiler.reset()
    original = Scorer(finish)
    logits, loss = halfstep.Runtime("cpu-bf16", compile=True).prepare(original)(X)
    assert waits(logits) == (not keeps and hasattr(torch._C._autograd.SavedTensor, "unpack_hook"))
    loss.backward()
    if keeps:
        original.kept.detach().zero_()
    torch.testing.assert_close(logits, prepared()(X).logits, rtol=0, atol=0.05)


@pytest.mark.slow
def test_a_language_models_logits_are_copied_only_when_read(monkeypatch):
    transformers = pytest.importorskip("transformers")
    original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
    model, ids = halfstep.Runtime("cpu-bf16").prepare(original), torch.arange(32)[None]

    def call():
        with torch.profiler.profile(profile_memory=True) as profile:
            output = model(ids, labels=ids)
        return output, sum(event.self_cpu_memory_usage for event in profile.events())

    call()
    output, held = call()
    logits = output.logits
    assert output["logits"] is output[1] is output.to_tuple()[1] is logits
    output.loss.backward()
    assert waits(logits)
    monkeypatch.setattr(outputs, "_SUPPORTED", False)
    expected, held_with_copy = call()
    assert type(output) is type(expected)
    assert held_with_copy - held == pytest.approx(logits.nbytes / 2, rel=0.01)
    same(logits, expected.logits)
