"""The Triton kernels without a GPU: interpreted, compiled for real cards, and launched in vain."""

import os
import subprocess
import sys
import types
from unittest import mock

import kernel_checks
import pretend_gpu
import pytest
import torch
from cuda_helpers import pretend_gpus
from pretend_gpu import PretendBackend, count_waits
from pretend_gpu_runner import on_pretend_gpu
from torch import nn

import halfstep
from halfstep._bf16 import rules
from halfstep.backends import Bf16Kernels
from halfstep_cuda import _triton

triton = pytest.importorskip("triton")


def interpret(*arguments):
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output(
        [sys.executable, *arguments], env=os.environ | variables, text=True
    )


def test_in_the_interpreter_they_do_what_plain_torch_does():
    assert interpret(kernel_checks.__file__).split() == list(kernel_checks.CHECKS)


def reach_the_end_of_a_huge_tensor():
    """The interpreter would take hours over it, so only its last two blocks are launched."""
    from halfstep_cuda import _update_kernel as module

    class LastBlocks:
        def __getitem__(self, grid):
            def launch(table, *args, **kwargs):
                table[0] -= grid[0] - 2
                kernel[(2,)](table, *args, **kwargs)

            return launch

    kernel, module.update, tail = module.update, LastBlocks(), module.BLOCK + 5
    row = [torch.empty(2**31 + tail, dtype=torch.bfloat16) for _ in range(2)]  # never touched
    small = [tensor[-tail:].uniform_().clone() for tensor in row]
    kernel_checks.triton_kernels(torch.device("cpu")).apply(rules.add, [row], (), 7)
    Bf16Kernels().apply(rules.add, [small], (), 7 + 2**31)
    print(torch.equal(row[0][-tail:], small[0]))


def test_a_tensor_may_have_more_than_2_to_the_31_elements():
    script = "import test_triton_kernels as t; t.reach_the_end_of_a_huge_tensor()"
    assert interpret("-c", script).split() == ["True"]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_each_launch_compiles_with_wide_loads(capability, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from halfstep_cuda import _loss, _loss_kernel, _update_kernel

    card = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    compiled = []
    for kernel in _update_kernel.update, _loss_kernel.cross_entropy:

        def only_compile(*args, warmup, run=kernel.run, **kwargs):
            compiled.append(run(*args, warmup=True, **kwargs))

        monkeypatch.setattr(kernel, "run", only_compile)

    for rule, scalars, dtypes in rules.SAMPLES:
        row = [torch.ones(3, dtype=dtype) for dtype in dtypes]
        kernel_checks.triton_kernels(torch.device("cpu")).apply(rule, [row], scalars, 0)
        code = compiled[-1].asm["ptx"]
        assert code.count("ld.global.v4") >= len(row) - (rule in (rules.assign, rules.clear))
        assert "st.global.v4" in code
        assert "st.global.b16" in code  # for what is unaligned
        assert "fma.rn.f32" not in code
    labels, shares = torch.zeros(1, dtype=torch.int64), torch.ones(1)
    for dtype, options in (
        (torch.bfloat16, (shares, 1.0, None, 0.0)),
        (torch.float16, (None, 1.0, None, 0.0)),
        (torch.float32, (shares, 0.5, 30.0, 0.1)),
    ):
        _loss.cross_entropy_rows(torch.ones(1, 49152, dtype=dtype), labels, *options)
        assert "ld.global.v4" in compiled[-1].asm["ptx"]
    assert [bool(each.asm["cubin"]) for each in compiled] == [True] * 10


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@on_pretend_gpu
def test_launches_do_not_grow_with_the_tensors_and_nothing_waits(kind):
    from halfstep_cuda import _update_kernel, _updates

    class Launch:
        def __getitem__(self, grid):
            return lambda *_, RULE, **__: pretend_gpu._queue.add(f"triton {RULE}")

    class Backend(PretendBackend):
        def bf16_kernels(self):
            return _updates.TritonKernels(self.device, self.transfer)

    def work_of(layers):
        rt = halfstep.Runtime(Backend(), weights="bf16", accumulate=2, max_grad_norm=1.0)
        model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(layers)))
        model.to(memory_format=torch.channels_last)
        model, optimizer = rt.prepare(model, kind(model.parameters()))
        batch = torch.ones(1, 4, 3, 3, device=rt.device)
        for _ in range(4):
            loss = model(batch).sum()
            with count_waits() as backward:
                rt.backward(loss, weight=batch.sum())
            with count_waits() as step:
                optimizer.step()
            optimizer.zero_grad()
        assert backward.blocking == step.blocking == []
        launched = [name for name in backward.operations if "triton" in name]
        assert launched == ["triton clear", "triton add"]
        assert "add_" not in backward.operations
        assert sum("triton" in name for name in step.operations) == 1
        return step.operations, backward.operations.count("where")

    with (
        mock.patch.object(_update_kernel, "update", Launch()),
        mock.patch.object(_updates, "launching_on", torch.get_device_module("pretend").device),
    ):
        assert work_of(2) == work_of(9)


@pytest.mark.parametrize(
    ("card", "fault", "reason"),
    [
        ("T4", None, "needs compute capability 8.0"),
        ("H100", "absent", "ModuleNotFoundError"),
        ("H100", "idle", "differs from the plain"),
    ],
)
def test_a_kernel_that_cannot_be_trusted_is_not_used(card, fault, reason, monkeypatch):
    from halfstep_cuda import _hardware, _loss_kernel, _update_kernel

    pretend_gpus(monkeypatch, card)
    monkeypatch.setattr(_hardware, "has_native_bf16", lambda device: card != "T4")
    monkeypatch.setattr(_update_kernel, "update", mock.MagicMock())
    monkeypatch.setattr(_loss_kernel, "cross_entropy", mock.MagicMock())
    if fault == "absent":
        for name in "_updates", "_loss":
            monkeypatch.setitem(sys.modules, f"halfstep_cuda.{name}", None)
            monkeypatch.delattr(f"halfstep_cuda.{name}", raising=False)
    cpu = torch.device("cpu")
    with pytest.warns(UserWarning, match=f"bf16 weights run in plain torch.*{reason}"):
        assert _triton.update_kernels(cpu, torch.clone) is None
    with pytest.warns(UserWarning, match=f"fused loss runs in plain torch.*{reason}"):
        assert _triton._loss_kernel.__wrapped__(cpu) is halfstep.backends.cross_entropy_rows


@on_pretend_gpu
def test_a_kernel_that_is_registered_for_a_device_serves_the_loss_there():
    calls = []

    def kernel(logits, *rest):
        calls.append(logits.shape)
        return halfstep.backends.cross_entropy_rows(logits, *rest)

    library = torch.library.Library("halfstep", "IMPL")
    library.impl("cross_entropy_rows", kernel, "PrivateUse1")
    hidden, weight = (torch.ones(n, 4, device="pretend", requires_grad=True) for n in (2050, 8))
    halfstep.linear_cross_entropy(hidden, weight, torch.zeros_like(hidden[:, 0]).long()).backward()
    library._destroy()
    assert calls == [(2048, 8), (2, 8)]
    assert weight.grad[0].tolist() == pytest.approx([-7 / 8] * 4)


def test_the_backend_registers_its_loss_kernel(monkeypatch):
    pretend_gpus(monkeypatch, "H100")
    halfstep.get_backend("cuda"), halfstep.get_backend("cuda")
    assert torch._C._dispatch_has_kernel_for_dispatch_key("halfstep::cross_entropy_rows", "CUDA")
