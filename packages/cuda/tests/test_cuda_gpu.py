"""The cuda backend on a real GPU."""

import contextlib
import copy
import functools
import warnings

import graph_checks
import kernel_checks
import pytest
import torch
from bf16_helpers import Job, in_fp32, share_of_fp32s_move
from cuda_helpers import TF32_SETTINGS, needs_gpu, tf32_setting
from torch import nn

import halfstep
from halfstep._bf16 import rules
from halfstep.testing import BackendTests
from halfstep_cuda import _triton

pytestmark = needs_gpu


class TestConformance(BackendTests):
    @pytest.fixture
    def make_backend(self):
        return functools.partial(halfstep.get_backend, "cuda")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))


@contextlib.contextmanager
def counting_syncs():
    """Gives a list that holds, afterwards, one entry for each wait on the device."""
    syncs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchroniz" in str(w.message)]


def test_the_counter_sees_a_read():
    value = torch.ones(1, device="cuda")
    with counting_syncs() as syncs:
        value.item()
    assert len(syncs) == 1


@pytest.mark.parametrize("kernel", [{}, {"fused": True}, {"foreach": True}], ids=str)
@pytest.mark.parametrize(
    ("precision", "guard", "reads"), [("bf16", False, 0), ("bf16", True, 1), ("fp16", True, 1)]
)
def test_an_update_waits_at_most_once_and_never_by_default(precision, guard, reads, kernel):
    rt = halfstep.Runtime(
        "cuda",
        precision=precision,
        skip_nonfinite=guard,
        accumulate=2,
        max_grad_norm=1.0,
        scaler={"init_scale": 64},
    )
    model = mlp().to(rt.device)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), **kernel))

    def update():
        for weight in 3, 5:
            batch = rt.backend.transfer(torch.randn(weight, 64))
            rt.backward(model(batch).square().mean(), weight=weight)
            optimizer.step()
            optimizer.zero_grad()

    update()
    with counting_syncs() as syncs:
        update()
    assert len(syncs) <= (reads if "foreach" in kernel else 0), syncs
    assert optimizer.last_step.status == "applied"


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 5e-3), ("bf16", 3e-2)]
)
def test_gradients_track_fp32_on_the_cpu(precision, tolerance):
    backend, plain, inputs = (
        halfstep.get_backend("cuda", precision=precision),
        mlp(),
        torch.randn(9, 64),
    )
    model = backend.place(copy.deepcopy(plain))
    with backend.autocast():
        output = model(backend.transfer(inputs))
    output.float().square().sum().backward()
    plain(inputs).square().sum().backward()
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert (actual.grad.cpu() - expected.grad).norm() < tolerance * expected.grad.norm()


def test_a_transfer_keeps_values_and_dtype_without_waiting():
    backend = halfstep.get_backend("cuda")
    batches = [torch.arange(6).expand(2, 6), torch.rand(3, 4).T, torch.ones(2).pin_memory()]
    with counting_syncs() as syncs:
        moved = [backend.transfer(batch) for batch in batches]
    backend.flush(wait=True)
    assert not syncs
    assert {tensor.device for tensor in moved} == {backend.device}
    torch.testing.assert_close(moved, batches, check_device=False, rtol=0, atol=0)


def test_the_state_holds_the_devices_generator():
    backend = halfstep.get_backend("cuda")
    state = backend.state_dict()
    first = torch.rand(8, device=backend.device)
    backend.load_state_dict(state)
    assert torch.equal(torch.rand(8, device=backend.device), first)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_small_updates_of_bf16_weights_add_up(kind):
    make = functools.partial(kind, lr=2e-4)
    job = Job(make, "cuda", precision="bf16", max_grad_norm=90.0).run(range(100), spoiled=[3])
    plain, _ = in_fp32(make, [0, 1, 2, *range(4, 100)], max_norm=90.0)
    assert share_of_fp32s_move(job.model, plain) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", kernel_checks.CHECKS)
def test_triton_kernels(name):
    pytest.importorskip("triton")
    kernel_checks.CHECKS[name](halfstep.get_backend("cuda").device)


def test_the_update_reaches_the_end_of_a_huge_tensor():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("it needs 10 GB")
    row = [torch.ones(2**31 + 5000, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    halfstep.get_backend("cuda").bf16_kernels().apply(rules.add, [row], (), 0)
    assert [each.item() for each in row[0].aminmax()] == [2, 2]


@pytest.mark.parametrize("graphs", [False, True])
def test_bf16_weights_and_the_fused_loss_run_in_triton_and_never_wait(graphs):
    class Head(nn.Linear):
        def forward(self, hidden, target):
            return halfstep.linear_cross_entropy(hidden, self.weight, target, self.bias)

    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("Triton needs Ampere or later")
    rt = halfstep.Runtime("cuda", weights="bf16", accumulate=2, max_grad_norm=1.0, graphs=graphs)
    hidden, target = (
        torch.randn(5000, 64, device="cuda"),
        torch.randint(999, (5000,), device="cuda"),
    )
    plain = copy.deepcopy(model := Head(64, 1001).cuda())
    nn.functional.cross_entropy(nn.Linear.forward(plain, hidden), target).backward()
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), 1e-9))
    for _ in range(2):
        optimizer.zero_grad()
        with counting_syncs() as syncs:
            for _ in range(2):
                rt.backward(model(hidden, target), weight=(target >= 0).sum())
                optimizer.step()
    assert not syncs
    assert type(rt.backend.bf16_kernels()).__name__ == "TritonKernels"
    assert _triton._loss_kernel(rt.device) is not halfstep.backends.cross_entropy_rows
    assert (model.weight.grad - plain.weight.grad).norm() < 0.02 * plain.weight.grad.norm()


@pytest.mark.parametrize("name", graph_checks.CHECKS)
def test_graphs(name):
    graph_checks.CHECKS[name](lambda precision: halfstep.get_backend("cuda", precision=precision))


@pytest.mark.parametrize("options", [{"graphs": True}, {"recompute": True}], ids=str)
def test_compiled_blocks_and_the_fused_loss_track_fp32(options):
    pytest.importorskip("transformers")
    import small_transformers as small

    torch.compiler.reset()
    rt = halfstep.Runtime("cuda", weights="bf16", compile="blocks", fuse_loss=True, **options)
    plain, model = small.llama().cuda(), rt.prepare(small.llama())
    for seed, length in enumerate([7, 9, 7]):
        batch = [small.tokens(2, seed, length).cuda()]
        for each in plain, model:
            each.zero_grad()
            small.language_loss(each, batch).backward()
        for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad - exact.grad).norm() < 0.05 * exact.grad.norm()


def test_channels_last_tracks_fp32():
    plain = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)).cuda()
    model = halfstep.Runtime("cuda", channels_last=True).prepare(copy.deepcopy(plain))
    ours, exact = (
        each(torch.arange(2048.0).sin().view(4, 8, 8, 8).cuda()) for each in (model, plain)
    )
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("compiler", ["halfstep", "the user"])
def test_cuda_graphs_accumulate(compiler):
    graphs, plain, model = {"mode": "reduce-overhead"}, mlp().cuda(), mlp().cuda()
    if compiler == "the user":
        model.compile(**graphs)
    own = compiler == "halfstep" and graphs
    rt = halfstep.Runtime("cuda", precision="fp32", accumulate=2, compile=own)
    theirs, ours = (torch.optim.SGD(each.parameters(), 0.5) for each in (plain, model))
    model, ours = rt.prepare(model, ours)
    for window in torch.randn(4, 2, 8, 64, device="cuda"):  # It warms up, records and replays.
        for batch in window:
            rt.backward(model(batch).square().mean())
            ours.step(), ours.zero_grad()
        plain(window).square().mean().backward()
        theirs.step(), theirs.zero_grad()
    assert rt.backend.overwrites_gradients()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
    torch.compiler.reset()


@pytest.mark.parametrize("earlier", TF32_SETTINGS)
def test_without_tf32_matmuls_and_convolutions_are_exact(earlier):
    images, kernel = torch.randn(2, 64, 64, 16, 16)
    operations = (lambda a, b: a.flatten(1) @ b.flatten(1).T), nn.functional.conv2d
    with tf32_setting(earlier):
        halfstep.get_backend("cuda", precision="fp32", tf32=False)
        for operation in operations:
            exact = operation(images.double(), kernel.double())
            actual = operation(images.cuda(), kernel.cuda()).cpu()
            assert (actual - exact).norm() < 5e-5 * exact.norm()  # TF32 is at 3e-4.
