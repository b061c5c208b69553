"""The cuda backend's decisions, on described machines. test_cuda_gpu.py runs it on a real one."""

import copy
import pickle
import types
import warnings

import pytest
import torch
from cuda_helpers import TF32_SETTINGS, pretend_gpus, tf32_setting, tf32_switches
from torch import nn
from torch.overrides import TorchFunctionMode

import halfstep
from halfstep_cuda import CudaBackend, _hardware


@pytest.mark.parametrize(
    ("build", "driver", "complaint", "visible", "expected"),
    [
        (None, True, None, None, "built without CUDA"),
        ("13.0", False, None, None, "No NVIDIA driver"),
        ("13.0", True, "The driver is\ntoo old", None, "did not start: The driver is too old"),
        ("13.0", True, None, "", "CUDA_VISIBLE_DEVICES=''"),
        ("13.0", True, None, None, "finds no GPU"),
    ],
)
def test_the_error_says_what_is_missing(monkeypatch, build, driver, complaint, visible, expected):
    def is_available():
        if complaint:
            warnings.warn(complaint, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(_hardware, "_has_driver", lambda: driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert expected in CudaBackend.unavailable()
    assert "GPU 0" not in CudaBackend.describe()
    for make in CudaBackend, lambda: halfstep.get_backend("cuda"):
        with pytest.raises(halfstep.BackendUnavailableError, match=expected):
            make()


@pytest.mark.parametrize(
    ("card", "asked", "precision", "scales"),
    [
        ("A100", None, "bf16", False),
        ("T4", None, "fp16", True),
        ("T4", "bf16", "bf16", False),
        ("H100", "fp16", "fp16", True),
        ("H100", "fp32", "fp32", False),
    ],
)
def test_the_card_sets_only_the_default(monkeypatch, card, asked, precision, scales):
    pretend_gpus(monkeypatch, card)
    backend = halfstep.get_backend("cuda", precision=asked)
    assert isinstance(backend, halfstep.Backend)
    assert backend.precision == precision
    assert backend.make_scaler().is_enabled() is scales
    assert (backend.caveat() is not None) is (card == "T4" and asked == "bf16")


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_autocast_acts_on_cuda_alone(monkeypatch, precision, dtype):
    pretend_gpus(monkeypatch, "H100")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    with CudaBackend(precision).autocast():
        assert torch.is_autocast_enabled("cuda")
        assert torch.get_autocast_dtype("cuda") == dtype
        assert not torch.is_autocast_enabled("cpu")


def test_fp8_is_another_backend(monkeypatch):
    pretend_gpus(monkeypatch, "H100")
    with pytest.raises(ValueError, match="cannot serve fp8"):
        CudaBackend("fp8")


def test_the_device_is_the_request_then_the_local_rank_then_the_current_one(monkeypatch):
    machine = pretend_gpus(monkeypatch, "A100", "T4", "H100")
    machine.current = 2
    assert CudaBackend().device == torch.device("cuda:2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    backend = CudaBackend()
    assert (backend.device.index, machine.current, backend.precision) == (1, 1, "fp16")
    for spelling in 0, "0", "cuda:0", torch.device("cuda:0"):
        assert CudaBackend(device=spelling).device == torch.device("cuda:0")
    assert CudaBackend(device="cuda").device.index == 1


def test_a_gpu_that_is_not_there_is_named(monkeypatch):
    pretend_gpus(monkeypatch, "A100")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(halfstep.BackendUnavailableError, match=r"Local rank 1 .* sees 1"):
        CudaBackend()
    for wrong in "cpu", -1, True:
        with pytest.raises(ValueError, match="must name a GPU"):
            CudaBackend(device=wrong)


def test_ranks_meet_over_nccl_once_the_device_is_set(monkeypatch):
    machine = pretend_gpus(monkeypatch, "A100", "A100")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(
        "halfstep.backends._eager.ProcessGroupCollectives", lambda *args: (machine.current, *args)
    )
    assert CudaBackend(timeout=5).collectives == (1, "nccl", torch.device("cuda:1"), 5)


@pytest.mark.parametrize("earlier", TF32_SETTINGS)
def test_tf32_changes_only_when_asked_and_whatever_was_set_before(monkeypatch, earlier):
    pretend_gpus(monkeypatch, "A100")
    for wanted in False, True:
        with tf32_setting(earlier):
            before = tf32_switches()
            CudaBackend("fp32")
            with pytest.raises(ValueError):
                CudaBackend("fp8", tf32=True)
            with pytest.raises(TypeError, match="tf32"):
                CudaBackend(tf32="false")
            assert tf32_switches() == before
            CudaBackend("fp32", tf32=wanted)
            assert set(tf32_switches().values()) == {wanted}


@pytest.mark.parametrize("earlier", TF32_SETTINGS)
def test_the_audit_turns_tf32_off_and_back(earlier):
    seen = set()

    def run(model):
        seen.update(tf32_switches().values())
        return model(torch.ones(2)).sum()

    with tf32_setting(earlier):
        before = tf32_switches()
        halfstep.audit(nn.Linear(2, 2), run, "bf16")
        assert seen == {False} and tf32_switches() == before


class Replayed(torch.autograd.Function):
    """A linear model's loss as a CUDA graph gives it: the next forward overwrites its results."""

    @staticmethod
    def forward(ctx, weight, batch, pool):
        pool.fill_(torch.nan)
        ctx.batch, ctx.pool = batch, pool
        return pool.data[0].copy_(weight @ batch)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.pool.data[1:].copy_(gradient * ctx.batch).detach(), None, None


@pytest.mark.parametrize("graphs", [True, False])
def test_gradients_are_copied_out_of_a_cuda_graph_and_only_then(monkeypatch, graphs):
    pretend_gpus(monkeypatch, "H100")
    monkeypatch.setattr(_hardware, "choose_gpu", lambda requested: torch.device("cpu"))
    container = types.SimpleNamespace(tree_manager=object() if graphs else None)
    monkeypatch.setattr("torch._inductor.cudagraph_trees.get_container", lambda index: container)
    rt = halfstep.Runtime("cuda", precision="fp32", accumulate=3)
    weight, pool, batches = nn.Parameter(torch.ones(4)), torch.zeros(5), torch.randn(3, 4)
    optimizer = rt.prepare(torch.optim.SGD([weight], lr=1))
    for batch in batches:
        rt.backward(Replayed.apply(weight, batch, pool))
        optimizer.step()
    assert torch.allclose(weight, 1 - batches.mean(0)) is graphs
    assert optimizer.last_step.loss == pytest.approx(batches.sum().item() / 3, abs=1e-5)


class CopyRecorder(TorchFunctionMode):
    """Pins and moves nothing, but notes what was asked."""

    def __init__(self):
        super().__init__()
        self.pinned, self.moves = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.is_pinned:
            return any(args[0] is tensor for tensor in self.pinned)
        if func is torch.Tensor.to:
            pinned = any(args[0] is tensor for tensor in self.pinned)
            self.moves.append((str(args[1]), pinned, kwargs.get("non_blocking", False)))
            return args[0]
        pin = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        self.pinned += [result] * pin
        return result


def test_batches_travel_pinned_and_without_blocking(monkeypatch):
    pretend_gpus(monkeypatch, "A100")
    backend, batch = CudaBackend(), torch.arange(3).expand(2, 3)
    with CopyRecorder() as recorder:
        moved = backend.transfer(batch)
        backend.transfer(moved)
        backend.transfer(torch.eye(2).to_sparse())
    assert moved.dtype == torch.int64 and torch.equal(moved, batch)
    assert len(recorder.pinned) == 1
    assert recorder.moves == [("cuda:0", True, True)] * 2 + [("cuda:0", False, False)]


def test_it_copies_and_describes_itself(monkeypatch):
    pretend_gpus(monkeypatch, "T4")
    backend = CudaBackend()
    for twin in copy.deepcopy(backend), pickle.loads(pickle.dumps(backend)):
        assert (twin.precision, twin.device) == ("fp16", torch.device("cuda:0"))
    assert backend.describe()["GPU 0"] == "T4, compute capability 7.5, 80 GiB"


def test_auto_takes_cuda_and_never_fp8(monkeypatch):
    pretend_gpus(monkeypatch, "H100")
    assert halfstep.get_backend("auto").name == "cuda"


def test_the_cpu_backend_ignores_a_gpu(monkeypatch):
    pytest.importorskip("halfstep_cpu_bf16")
    pretend_gpus(monkeypatch, "H100")
    for name in "set_device", "current_device", "get_device_properties", "_lazy_init":
        monkeypatch.setattr(torch.cuda, name, lambda *args: pytest.fail("CUDA was touched"))
    backend = halfstep.get_backend("cpu-bf16")
    with backend.autocast():
        output = backend.place(nn.Linear(4, 4))(torch.ones(4))
        assert not torch.is_autocast_enabled("cuda")
    assert (output.dtype, output.device.type) == (torch.bfloat16, "cpu")
