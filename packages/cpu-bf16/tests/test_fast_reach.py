"""Where the fast path must follow the user's code, and where it must stay out."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from cpu_spy import heavy_kernels, only_fp32_kernels, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from halfstep_cpu_bf16 import CpuBackend

pytestmark = pytest.mark.usefixtures("no_product_is_tiny")


@pytest.fixture
def backend():
    return CpuBackend(fast_path=True)


@pytest.fixture
def model():
    torch.manual_seed(0)
    # It ends in a light op, so a node that the fast path never saw starts the recomputation.
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 32), nn.Tanh())


@pytest.fixture
def x():
    return torch.linspace(-2, 2, 8 * 32).view(8, 32).requires_grad_()


def train(context, function, model, x):
    torch.manual_seed(1)
    model.zero_grad()
    with context:
        output = function(x)
    output.float().square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@contextmanager
def python_detours():
    """Counts the calls from the dispatcher into this package."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_at_switch":
            calls.append(frame.f_locals["op"])

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def selective(function, x):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.gelu.default])

    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def nested(outer, inner):
    def run(function, x):
        def region(x):
            return checkpoint(function, x, use_reentrant=inner).tanh()

        return checkpoint(region, x, use_reentrant=outer)

    return run


CHECKPOINTS = {
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "selective": selective,
    "nested": nested(False, False),
    "nested in reentrant": nested(True, False),
    "nested reentrant": nested(False, True),
    "nested, both reentrant": nested(True, True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_recomputes_on_the_fast_path(kind, precision, model, x):
    backend = CpuBackend(precision, fast_path=True)
    plain = nn.Sequential(model, nn.Tanh()) if kind.startswith("nested") else model
    expected = train(backend.autocast(), plain, model, x)
    with only_fp32_kernels():
        actual = train(backend.autocast(), lambda x: CHECKPOINTS[kind](model, x), model, x)
    assert all(map(torch.equal, actual, expected))
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_the_backward_of_a_custom_function(backend, model, x):
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight.T

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            return None, gradient.T @ ctx.saved_tensors[0]

    with only_fp32_kernels():
        train(backend.autocast(), lambda x: Product.apply(x, model[0].weight), model, x)


def test_backward_inside_the_context_and_twice(backend, model, x):
    with only_fp32_kernels():
        with backend.autocast():
            loss = model(x).sum()
            loss.backward(retain_graph=True)
        once = x.grad.clone()
        loss.backward()
    assert torch.equal(x.grad, 2 * once)


def test_an_output_changed_in_place(backend, model, x):
    with only_fp32_kernels():
        train(backend.autocast(), lambda x: model[0](x.view(2, 4, 32)).relu_(), model, x)


def test_an_in_place_product_into_a_view(backend, model, x):
    def run(x):
        hidden = model[0](x)
        hidden[:4].addmm_(x[:4].bfloat16(), model[3].weight.bfloat16())
        return hidden

    with only_fp32_kernels():
        train(backend.autocast(), run, model, x)


def test_per_sample_gradients_and_forward_mode(backend, model, x):
    def transforms():
        per_sample = torch.func.vmap(torch.func.grad(lambda x: model(x).float().sum()))(x)
        return per_sample, torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]

    model.eval()
    with only_fp32_kernels(), backend.autocast():
        actual = transforms()
    assert max(map(relative_error, actual, transforms())) < 0.02


def test_a_dispatch_mode_sees_the_stock_ops(backend, model, x):
    with FlopCounterMode(display=False) as counter, only_fp32_kernels():
        train(backend.autocast(), model, model, x)
    assert counter.get_total_flops() == 3 * 2 * (2 * 8 * 32 * 64)


def test_ops_that_python_dispatches(backend, model, x):
    from torch._higher_order_ops.cond import cond_op

    with torch.no_grad(), only_fp32_kernels(), backend.autocast():
        output = cond_op(torch.tensor(True), lambda x: (model[0](x),), None, (x,))
    assert output[0].dtype == torch.bfloat16


def test_only_heavy_ops_take_a_detour(backend, model, x):
    with python_detours() as calls:
        train(backend.autocast(), model, model, x)
    assert sorted(map(str, calls)) == ["aten.addmm.default"] * 2 + ["aten.mm.default"] * 4


def test_other_code_is_left_alone(backend, model, x):
    with backend.autocast():
        pending = model(x).sum()
    with pytest.raises(KeyError), backend.autocast():
        raise KeyError
    train(backend.autocast(), model, model, x)
    contexts = [torch.autocast("cpu"), CpuBackend(fast_path=False).autocast()]
    for context in contexts:
        with python_detours() as calls, heavy_kernels() as kernels:
            train(context, lambda x: checkpoint(model, x, use_reentrant=False), model, x)
        assert calls == kernels["fp32"] == []
    with python_detours() as calls:
        train(CpuBackend("fp32").autocast(), model, model, x)
    assert calls == []
    with only_fp32_kernels():
        pending.backward()


def test_one_backward_over_a_fast_and_a_stock_graph(backend, model, x):
    with backend.autocast():
        with CpuBackend(fast_path=False).autocast():
            hidden = model[0](x)
        loss = model[3](hidden).sum()
    with heavy_kernels() as kernels:
        loss.backward()
    assert len(kernels["fp32"]) == len(kernels["16-bit"]) == 2


def test_a_failing_backward_leaves_nothing_on(backend, model, x):
    with backend.autocast():
        output = model[0](x)
    output.grad_fn.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    with python_detours() as calls:
        model(x)
    assert calls == []


def test_threads(backend, model, x):
    def detours(function):
        with python_detours() as calls:
            function()
        return len(calls)

    with ThreadPoolExecutor(1) as pool, backend.autocast():
        assert pool.submit(detours, lambda: model(x)).result() == 0
        assert pool.submit(detours, model(x).sum().backward).result() == 4
