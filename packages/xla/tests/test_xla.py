import functools
import threading

import pytest
import torch
from loops import assert_same_update, batches, loss_of, micro_step, mlp, plain_updates, prepared
from test_average import follows_each_applied_update
from torch import nn
from torch.utils.data import DataLoader

import halfstep
from halfstep.testing import BackendTests

pytestmark = pytest.mark.xla
torch_xla = pytest.importorskip("torch_xla")
metrics = pytest.importorskip("torch_xla.debug.metrics")


class TestConformance(BackendTests):
    @pytest.fixture
    def make_backend(self):
        return functools.partial(halfstep.get_backend, "xla")


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1)


def loader_of(rt, data):
    return rt.prepare(DataLoader(data, batch_size=None))


@pytest.mark.parametrize("weights_on_device", [False, True])
def test_a_warm_loop_neither_compiles_nor_reads_and_a_save_changes_nothing(
    weights_on_device, tmp_path
):
    def epoch(counts):
        for count, (x, y) in zip(counts, loader, strict=False):
            mask = (torch.arange(99) < count).to(rt.device)
            weight = mask.sum() if weights_on_device else count
            rt.backward(loss_of(model, (x, y)), weight=weight)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    rt, model, optimizer = prepared(
        mlp(), "bf16", adamw, backend="xla", accumulate=3, max_grad_norm=1, skip_nonfinite=False
    )
    scheduler = rt.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50))
    loader = loader_of(rt, batches(*[8] * 9))
    epoch([5, 7, 11, 13, 17, 19, 23, 29, 31])
    rt.save(tmp_path)
    metrics.clear_all()
    epoch([1, 1, 1, 0, 3, 3, 90, 2, 6])
    rt.backend.flush(wait=True)
    assert metrics.counter_value("CachedCompile") == 9
    assert metrics.counter_value("UncachedCompile") is None
    assert metrics.metric_data("TransferFromDeviceTime") is None
    assert metrics.executed_fallback_ops() == []
    assert optimizer.last_step.status == "applied"
    assert optimizer.last_step.grad_norm > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_guard_skips_inside_the_graph_and_reads_a_step_late(precision):
    start, data, spoiled = mlp(), batches(*[8] * 8), (0, 5)
    rt, model, optimizer = prepared(start, precision, adamw, backend="xla", max_grad_norm=0.3)
    scheduler = rt.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 99))
    for index, (x, y) in enumerate(loader_of(rt, data)):
        if index == 4:
            metrics.clear_all()
        spoiler = torch.tensor([torch.nan if index in spoiled else 0.5]).to(rt.device)
        rt.backward(loss_of(model, (x, y * 2 * spoiler)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert metrics.counter_value("UncachedCompile") is None
    assert metrics.metric_data("TransferFromDeviceTime")[0] == 4  # of updates 3 to 6
    assert scheduler.last_epoch == optimizer.updates == 6
    assert metrics.metric_data("TransferFromDeviceTime")[0] == 5
    assert {float(state["step"]) for state in optimizer.state.values()} == {6}
    windows = [[batch] for index, batch in enumerate(data) if index not in spoiled]
    assert_same_update(start, model.cpu(), plain_updates(start, windows, adamw, 0.3), precision)


def test_the_guard_mends_batch_norms_statistics():
    start = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    rt, model, optimizer = prepared(start, "fp32", backend="xla")
    ((x, y),), seen = loader_of(rt, batches(8)), []
    for spoiler in (1.0, torch.nan):
        micro_step(rt, model, optimizer, (x * spoiler, y))
        seen.append(model[1].running_var.tolist())
    assert seen[0] == seen[1] != [1, 1, 1]


@pytest.mark.parametrize("guard", [False, True])
def test_a_window_of_16_is_cut_at_each_micro_batch(guard):
    start, data = mlp(), batches(*[4] * 16)
    rt, model, optimizer = prepared(
        start, "bf16", backend="xla", accumulate=16, skip_nonfinite=guard
    )
    metrics.clear_all()
    for batch in loader_of(rt, data):
        micro_step(rt, model, optimizer, batch)
    assert metrics.counter_value("MarkStep") == 16 + guard  # which has a graph of its own
    assert metrics.counter_value("UncachedCompile") <= 3 + guard
    assert_same_update(start, model.cpu(), plain_updates(start, [data]), "bf16")


def test_an_evaluation_loop_is_cut_at_each_batch_and_keeps_its_order():
    rt, data = halfstep.Runtime("xla"), batches(*[4] * 6)
    loader = loader_of(rt, data)
    metrics.clear_all()
    seen = [x + 1 for x, _ in loader]
    assert metrics.counter_value("MarkStep") == 6
    assert all(torch.equal(ours.cpu(), x + 1) for ours, (x, _) in zip(seen, data, strict=True))


def test_no_other_thread_makes_tensors_that_could_slip_into_a_graph():
    moved = halfstep.get_backend("xla").prefetch(iter(range(5)), lambda _: threading.get_ident())
    assert list(moved) == [threading.get_ident()] * 5


def test_a_loop_that_keeps_compiling_is_told_the_likely_cause():
    rt = halfstep.Runtime("xla")
    with pytest.warns(UserWarning, match="batch shapes vary"):
        kept = [x.sum() for x, _ in loader_of(rt, batches(*range(40, 52)))]
    assert len(kept) == 12


@pytest.mark.parametrize(("precision", "scale"), [("bf16", 1), ("fp16", 65536)])
def test_only_fp16_scales_and_cuda_is_never_asked(precision, scale, monkeypatch):
    def forbidden(*_, **__):
        raise AssertionError("CUDA was touched")

    model = mlp()
    for name in ("_lazy_init", "is_bf16_supported", "current_device", "device_count"):
        monkeypatch.setattr(torch.cuda, name, forbidden)
    rt, model, optimizer = prepared(model, precision, backend="xla", scaler=None)
    assert rt.scaler.get_scale() == scale
    micro_step(rt, model, optimizer, next(iter(loader_of(rt, batches(4)))))
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())


def test_an_average_follows_the_updates_that_the_graph_applies(tmp_path):
    follows_each_applied_update(tmp_path, backend="xla", weights="fp32")


def test_a_weight_of_0_on_the_device_moves_nothing():
    rt, model, optimizer = prepared(mlp(), "bf16", adamw, backend="xla")
    (batch,) = loader_of(rt, batches(4))
    rt.backward(loss_of(model, batch), weight=torch.tensor(0, device=rt.device))
    optimizer.step()
    assert optimizer.last_step.reason == "zero total weight"
    assert torch.equal(model[0].weight.cpu(), mlp()[0].weight)


def test_fp16_is_refused_on_a_tpu(monkeypatch):
    monkeypatch.setattr("torch_xla.runtime.device_type", lambda: "TPU")
    with pytest.raises(halfstep.BackendUnavailableError, match="TPU does not train in fp16"):
        halfstep.get_backend("xla", precision="fp16")


def test_xla_use_bf16_is_refused(monkeypatch):
    backend = halfstep.get_backend("xla")
    monkeypatch.setenv("XLA_USE_BF16", "1")
    assert type(backend).describe()["XLA_USE_BF16"] == "1"
    with pytest.raises(ValueError, match="XLA_USE_BF16"):
        halfstep.get_backend("xla")


def test_a_seed_fixes_the_random_numbers_wherever_the_graph_is_cut():
    rt, draws = halfstep.Runtime("xla"), []
    for seed, flushes in [(1, 0), (1, 2), (2, 0)]:
        rt.seed(seed)
        first = torch.rand(4, device=rt.device)
        for _ in range(flushes):
            rt.backend.flush()
        draws.append(torch.cat([first, torch.rand(4, device=rt.device)]).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][:4] != draws[0][4:]


def test_a_checkpointed_function_takes_keywords_and_is_really_recomputed():
    rt = halfstep.Runtime("xla", precision="fp32")
    layer, plain = rt.prepare(mlp()), mlp()
    x = torch.ones(2, 6)
    outputs = rt.checkpoint(lambda *, x, n: {"y": [layer(x) * n]}, x=x.to(rt.device), n=3)
    rt.backward(outputs["y"][0].sum())
    graph = torch_xla._XLAC._get_xla_tensors_hlo([layer[0].weight.grad])
    (plain(x) * 3).sum().backward()
    assert "opt-barrier" in graph
    torch.testing.assert_close(layer[0].weight.grad.cpu(), plain[0].weight.grad)


def test_a_tied_embedding_and_head_stay_tied_and_train():
    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[0].flip(0))

    start = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9, bias=False))
    start[1].weight = start[0].weight
    rt, model, optimizer = prepared(start, "fp32", backend="xla")
    micro_step(rt, model, optimizer, (torch.arange(9).to(rt.device),), loss)
    assert model[0].weight is model[1].weight
    expected = plain_updates(start, [[(torch.arange(9),)]], loss=loss)
    torch.testing.assert_close(model[1].weight.cpu(), expected[1].weight)


def test_the_nan_mean_of_an_empty_micro_batch_does_not_reach_the_weights():
    start, data = mlp(), batches(4, 4)
    rt, model, optimizer = prepared(start, "fp32", backend="xla", accumulate=2)
    for (x, y), rows in zip(loader_of(rt, data), [0, 4], strict=True):
        mask = (torch.arange(4) < rows).to(rt.device)
        rt.backward(((model(x) - y).square().mean(1) * mask).sum() / mask.sum(), weight=mask.sum())
        optimizer.step()
    assert_same_update(start, model.cpu(), plain_updates(start, [data[1:]]))
