"""The fast path under torch.compile."""

import pytest
import torch
from cpu_spy import heavy_kernels, only_fp32_kernels, relative_error, saved_bytes
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from halfstep_cpu_bf16 import CpuBackend

pytestmark = pytest.mark.usefixtures("no_product_is_tiny")

slow = pytest.mark.slow
COMPILERS = ["aot_eager", pytest.param("inductor", marks=slow)]


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 16, 3, padding=1)
        self.qkv = nn.Linear(16, 48, bias=False)
        self.head = nn.Linear(16, 8)
        self.checkpointed = checkpointed

    def attend(self, tokens):
        return nn.functional.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, -1))

    def forward(self, images):
        tokens = self.convolution(images).tanh().flatten(2).mT[:, None]
        if self.checkpointed:
            mixed = checkpoint(self.attend, tokens, use_reentrant=False)
        else:
            mixed = self.attend(tokens)
        return self.head(mixed @ (mixed.mT @ tokens)).float().square().mean()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def images(count=2):
    return torch.linspace(-6, 9, count * 48).sin().view(count, 3, 4, 4)


def gradient(context, function, model, count=2):
    with context:
        loss = function(images(count))
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])


def check(context, function, model, count=2):
    gradient(context, function, model, count)  # The compiler's own calls are not kernels.
    with only_fp32_kernels():
        actual = gradient(context, function, model, count)
    expected = gradient(torch.enable_grad(), Net.forward.__get__(model), model, count)
    assert relative_error(actual, expected) < 0.03
    assert not counters["graph_break"]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_users_own_compile_and_stock_autocast_beside_it(compiler):
    model = Net()
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    check(CpuBackend(fast_path=True).autocast(), compiled, model)
    gradient(torch.autocast("cpu"), compiled, model)
    with heavy_kernels() as kernels:
        gradient(torch.autocast("cpu"), compiled, model)
    assert kernels["fp32"] == []


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_context_inside_the_compiled_function(compiler):
    backend, model = CpuBackend(fast_path=True), Net()

    @torch.compile(backend=compiler, fullgraph=True)
    def step(images):
        with backend.autocast():
            return model(images)

    check(torch.enable_grad(), step, model)


def test_a_traced_context_gives_the_dtypes_of_autocast():
    backend = CpuBackend(fast_path=True)

    def products(x):
        with backend.autocast():
            results = [torch.einsum(equation, x, x) for equation in ("ij,jk->ik", "ij,kl->ijkl")]
            results += [x.double() @ x.double(), x.long() @ x.long(), x.mm(x)]
            with torch.autocast("cpu", enabled=False):
                return [*results, x @ x]

    x = torch.randn(4, 4)
    compiled = torch.compile(products, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), products(x))


@pytest.mark.parametrize("inside", [False, True])
def test_a_graph_break_of_the_users(inside):
    backend, model = CpuBackend(fast_path=True), Net()

    def broken(images):
        hidden = model.convolution(images)
        torch._dynamo.graph_break()
        return model(images) + 0 * hidden.sum()

    def entering(images):
        with backend.autocast():
            return broken(images)

    compiled = torch.compile(entering if inside else broken, backend="eager")
    context = torch.enable_grad() if inside else backend.autocast()
    gradient(context, compiled, model)
    counters.clear()
    check(context, compiled, model)
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.overrides._get_current_function_mode_stack()


@slow
@pytest.mark.parametrize(
    ("precision", "options", "checkpointed"),
    [
        ("bf16", {}, False),
        ("fp16", {"mode": "default"}, True),
        ("bf16", {"dynamic": True, "options": {"size_asserts": True}}, False),
        ("bf16", {"backend": "aot_eager"}, True),
    ],
)
def test_backend_compile(precision, options, checkpointed):
    backend, model = CpuBackend(precision, fast_path=True), Net(checkpointed)
    compiled = backend.compile(model, fullgraph=True, **options)
    for count in (2, 3) if "dynamic" in options else (2,):
        check(backend.autocast(), compiled, model, count)


@slow
def test_backend_compile_saves_no_more_than_stock():
    saved = {}
    for fast_path in True, False:
        backend = CpuBackend(fast_path=fast_path)
        compiled = backend.compile(Net())
        with backend.autocast():
            compiled(images())
            saved[fast_path] = saved_bytes(lambda: compiled(images()))  # noqa: B023
    assert 0 < saved[True] <= saved[False]


@slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older Inductors always drop the pair")
def test_backend_compile_rounds_operands_and_results():
    """Inductor drops a pair of casts where it can. Then fp16 would never overflow."""

    class Product(nn.Module):
        def forward(self, x, y):
            return (x @ y).float() / 1024

    backend = CpuBackend("fp16", fast_path=True)
    compiled = backend.compile(Product())
    large, small = torch.full((32, 32), 200.0), torch.full((32, 32), 1e-9)
    with backend.autocast():
        assert compiled(large, large.clone()).isinf().all()
        assert (compiled(large, small) == 0).all()
