"""Each heavy op on the fast path: its values, its kernels and what it saves."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from cpu_spy import only_fp32_kernels, relative_error, saved_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from halfstep_cpu_bf16 import CpuBackend

pytestmark = pytest.mark.usefixtures("no_product_is_tiny")

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
attention = F.scaled_dot_product_attention
QKV = [(2, 2, 6, 8)] * 3


def recurrent(function, gates, states):
    def run(x, *tensors):
        hidden = tensors[:states] if states > 1 else tensors[0]
        weights = [weight / 4 for weight in tensors[states:]]
        return function(x, hidden, weights, True, 1, 0.0, True, False, False)[0]

    rows = gates * 8
    return run, [(5, 3, 4), *[(1, 3, 8)] * states, (rows, 4), (rows, 8), (rows,), (rows,)]


OPS = {
    "mm": (torch.mm, [(5, 7), (7, 3)]),
    "addmm": (lambda *t: torch.addmm(*t, beta=0.5, alpha=2), [(3,), (5, 7), (7, 3)]),
    "bmm": (torch.bmm, [(2, 5, 7), (2, 7, 3)]),
    "baddbmm": (torch.baddbmm, [(2, 5, 3), (2, 5, 7), (2, 7, 3)]),
    "addbmm": (torch.addbmm, [(5, 3), (2, 5, 7), (2, 7, 3)]),
    "matmul": (torch.matmul, [(2, 1, 5, 7), (3, 7, 4)]),
    "matvec": (torch.matmul, [(5, 7), (7,)]),
    "linear": (F.linear, [(2, 5, 7), (3, 7), (3,)]),
    "linear, strided": (lambda x, w: F.linear(x.mT, w), [(2, 7, 5), (3, 7)]),
    "einsum": (lambda *t: torch.einsum("bij,bkj->bik", *t), [(2, 5, 7), (2, 3, 7)]),
    "conv1d": (lambda *t: F.conv1d(*t, padding="same"), [(2, 3, 9), (4, 3, 3), (4,)]),
    "conv2d": (lambda *t: F.conv2d(*t, stride=2, padding=1), [(2, 3, 7, 7), (4, 3, 3, 3), (4,)]),
    "depthwise": (lambda *t: F.conv2d(*t, groups=4), [(2, 4, 7, 7), (4, 1, 3, 3)]),
    "conv3d": (F.conv3d, [(2, 2, 4, 4, 4), (3, 2, 2, 2, 2)]),
    "conv_transpose1d": (F.conv_transpose1d, [(2, 3, 9), (3, 4, 3), (4,)]),
    "conv_transpose2d": (F.conv_transpose2d, [(2, 3, 5, 5), (3, 4, 3, 3)]),
    "conv_transpose3d": (F.conv_transpose3d, [(2, 2, 3, 3, 3), (2, 3, 2, 2, 2)]),
    "conv_tbc": (torch.conv_tbc, [(6, 2, 3), (3, 3, 4), (4,)]),
    "attention": (lambda *t: attention(*t, is_causal=True), QKV),
    "attention, masked": (lambda *t: attention(*t, attn_mask=torch.eye(6) * 3), QKV),
    "attention, grouped": (
        lambda *t: attention(*t, enable_gqa=True),
        [(2, 4, 6, 8), *QKV[:2]],
    ),
    "lstm": recurrent(torch.lstm, gates=4, states=2),
    "gru": recurrent(torch.gru, gates=3, states=1),
    "rnn": recurrent(torch.rnn_tanh, gates=1, states=1),
}
every_op = pytest.mark.parametrize("name", OPS)
both_precisions = pytest.mark.parametrize("precision", DTYPES)


def operands(name):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in OPS[name][1]]


def gradients(output, inputs, **options):
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    return torch.autograd.grad((output.float() * weights).sum(), inputs, **options)


def tolerance(precision):
    return 3 * torch.finfo(DTYPES[precision]).eps


@every_op
@both_precisions
def test_forward_and_backward_match_fp32_and_use_fp32_kernels(name, precision):
    function, inputs = OPS[name][0], operands(name)
    with only_fp32_kernels():
        with CpuBackend(precision, fast_path=True).autocast():
            output = function(*inputs)
        actual = [output, *gradients(output, inputs)]
    reference = function(*inputs)
    assert name == "gru" or output.dtype == DTYPES[precision]  # A GRU's state stays in fp32.
    for ours, expected in zip(actual, [reference, *gradients(reference, inputs)], strict=True):
        assert relative_error(ours, expected) < tolerance(precision)


@pytest.mark.parametrize("name", ["linear", "baddbmm", "conv2d", "conv_transpose2d", "gru"])
@both_precisions
def test_double_backward(name, precision):
    function, inputs = OPS[name][0], operands(name)

    def penalty_gradient(output):
        (first,) = gradients(output, inputs[1], create_graph=True)
        wanted = inputs[2] if name == "baddbmm" else inputs[0]
        return torch.autograd.grad(first.square().mean(), wanted)[0]

    with only_fp32_kernels():
        with CpuBackend(precision, fast_path=True).autocast():
            output = function(*inputs)
        actual = penalty_gradient(output)
    assert relative_error(actual, penalty_gradient(function(*inputs))) < tolerance(precision)


@pytest.mark.parametrize("name", [name for name in OPS if name != "lstm"])
def test_saves_what_stock_autocast_saves(name):
    function, inputs = OPS[name][0], operands(name)
    with torch.autocast("cpu", torch.bfloat16):
        stock = saved_bytes(lambda: function(*inputs))
    with CpuBackend(fast_path=True).autocast():
        assert 0 < saved_bytes(lambda: function(*inputs)) <= stock


def test_lstm_saves_half_of_fp32():
    """Stock autocast is no yardstick here: its LSTM fails on a CPU with only AVX2."""
    lstm, x = nn.LSTM(8, 16, num_layers=2, bidirectional=True), torch.randn(6, 4, 8)
    with CpuBackend(fast_path=True).autocast():
        ours = saved_bytes(lambda: lstm(x))
        with torch.no_grad():
            evaluated = lstm(x)[0]
    assert ours <= 0.55 * saved_bytes(lambda: lstm(x))
    assert relative_error(evaluated, lstm(x)[0]) < tolerance("bf16")


@settings(max_examples=40)
@given(
    precision=st.sampled_from(list(DTYPES)),
    sizes=st.tuples(*[st.sampled_from([0, 1, 2, 17, 64, 130])] * 3),
    transposed=st.tuples(st.booleans(), st.booleans()),
    bias=st.booleans(),
)
def test_exact_sums_give_the_correctly_rounded_result(precision, sizes, transposed, bias):
    """With small integers every order of summation is exact, so the bits must agree."""
    rows, inner, columns = sizes
    torch.manual_seed(0)
    inputs = [
        torch.randint(-9, 10, shape[::-1]).float().T
        if flip
        else torch.randint(-9, 10, shape).float()
        for shape, flip in zip([(rows, inner), (columns, inner)], transposed, strict=True)
    ]
    inputs += [torch.arange(columns).float()] * bias
    for tensor in inputs:
        tensor.requires_grad_()
    upstream = torch.randint(-9, 10, (rows, columns)).float()
    with CpuBackend(precision, fast_path=True).autocast():
        output = F.linear(*inputs)
    reference = F.linear(*inputs)
    actual = [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]
    expected = [reference, *torch.autograd.grad(reference, inputs, upstream)]
    for ours, exact in zip(actual, expected, strict=True):
        assert torch.equal(ours.float(), exact.to(DTYPES[precision]).float())


@pytest.mark.parametrize(
    ("function", "shape"), [(F.linear, (4, 4)), (F.conv2d, (4, 4, 1, 1))], ids=["linear", "conv"]
)
def test_fp16_overflows_to_inf_in_both_directions(function, shape):
    backend = CpuBackend("fp16", fast_path=True)
    x, weight = torch.full(shape, 200.0), torch.ones(shape, requires_grad=True)
    with backend.autocast():
        assert function(x, x).isinf().all()
        output = function(x, weight)
    assert output.isfinite().all()
    output.backward(torch.full_like(output, 200))
    assert weight.grad.isinf().all()


def test_a_backward_that_raised_leaves_nothing_behind():
    backend, weight = CpuBackend(fast_path=True), torch.ones(4, 4).bfloat16()
    with backend.autocast():
        output = torch.ones(4, 4, requires_grad=True) @ weight
    upstream = torch.ones_like(output)
    output.backward(upstream)
    with pytest.raises(RuntimeError, match="second time"):
        output.backward(upstream)
    with backend.autocast():
        assert (upstream @ weight).all()
        assert not (upstream.zero_() @ weight).any()
    reference = weakref.ref(upstream)
    del upstream
    assert reference() is None


@pytest.mark.parametrize("function", [F.conv2d, F.conv3d, F.conv_transpose3d])
@pytest.mark.parametrize("channels_last", [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize(("batch", "groups"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_a_convolution_gives_the_layouts_that_stock_autocast_gives(
    function, channels_last, batch, groups
):
    depth = 2 if function is F.conv2d else 3
    layout = torch.channels_last if depth == 2 else torch.channels_last_3d
    operands = torch.ones(batch, 8, *[12] * depth), torch.ones(8, 8 // groups, *[3] * depth)
    pairs = zip(operands, channels_last, strict=True)
    operands = [(t.to(memory_format=layout) if last else t).requires_grad_() for t, last in pairs]

    def strides(context):
        with context:
            output = function(*operands, groups=groups)
        gradient, _ = torch.autograd.grad(output, operands, torch.ones_like(output))
        return output.stride(), gradient.stride()

    assert strides(CpuBackend(fast_path=True).autocast()) == strides(torch.autocast("cpu"))


def test_a_gradient_that_is_also_an_operand():
    x = torch.arange(16.0).view(4, 4).bfloat16()
    weight = torch.ones(4, 4, requires_grad=True)
    with CpuBackend(fast_path=True).autocast():
        output = x.T @ weight
    output.backward(x)
    assert torch.equal(weight.grad, (x.float() @ x.float()).bfloat16().float())


def test_batched_gradients():
    layer, x = nn.Linear(7, 3), torch.ones(5, 7)
    with CpuBackend(fast_path=True).autocast():
        jacobian = torch.autograd.functional.jacobian(layer, x, vectorize=True)
    assert relative_error(jacobian, torch.autograd.functional.jacobian(layer, x)) < 0.01


def test_ops_that_write_into_a_tensor():
    a, b = torch.randn(5, 7).bfloat16(), torch.randn(7, 3).bfloat16()
    out, total = torch.empty(0, dtype=torch.bfloat16), torch.ones(5, 3, dtype=torch.bfloat16)
    with only_fp32_kernels(), CpuBackend(fast_path=True).autocast():
        assert torch.mm(a, b, out=out) is out
        assert total.addmm_(a, b, alpha=2) is total
    product = a.float() @ b.float()
    torch.testing.assert_close(out, product.bfloat16())
    torch.testing.assert_close(total, (1 + 2 * product).bfloat16())


def test_wrong_calls_still_fail():
    narrow = torch.ones(4, 4, dtype=torch.bfloat16)
    with CpuBackend(fast_path=True).autocast():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            narrow @ torch.ones(3, 3)
        with pytest.raises(RuntimeError, match="dtype"), torch.autocast("cpu", enabled=False):
            narrow @ torch.ones(4, 4)
        with pytest.raises(RuntimeError):
            narrow[0].addmm_(narrow, narrow)


def test_a_saved_tensor_changed_in_place_is_still_caught():
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    with CpuBackend(fast_path=True).autocast():
        output = nn.Linear(4, 4)(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_sparse_and_meta_tensors_keep_their_own_kernels():
    dense = torch.randn(4, 4).bfloat16()
    with CpuBackend(fast_path=True).autocast():
        assert torch.equal(torch.mm(torch.eye(4).bfloat16().to_sparse(), dense), dense)
        assert torch.mm(dense.to("meta"), dense.to("meta")).is_meta


def test_transformer_layer_in_inference():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with only_fp32_kernels(), torch.inference_mode(), CpuBackend(fast_path=True).autocast():
        output = layer(x)
    assert relative_error(output, layer(x)) < tolerance("bf16")


@pytest.mark.parametrize("shape", [(2, 16, 9, 7), (1, 40, 2, 2), (2, 3, 9, 7), (16, 9, 7)])
def test_max_pooling_gives_torchs_values_indices_and_layout(shape):
    source = torch.randint(4, shape).bfloat16()  # with many ties
    expected = F.max_pool2d(source, 3, 2, 1, return_indices=True)
    with CpuBackend(fast_path=True).autocast():
        found = F.max_pool2d(source, 3, 2, 1, return_indices=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
