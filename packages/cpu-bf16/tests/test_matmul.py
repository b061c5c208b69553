"""The C matrix product, against fp64."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import halfstep
from halfstep_cpu_bf16 import _build, _matmul

BF16 = torch.bfloat16


@pytest.fixture(autouse=True, scope="module", params=["-march=native", "-march=haswell"])
def kernel(request):
    """For this CPU, and for one with AVX2 alone."""
    if not _matmul.is_in_use():
        pytest.skip("needs AVX2 and a C compiler")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_build, "_TUNING", [[request.param]])
        patch.setattr(_matmul, "build", functools.cache(_build.build.__wrapped__))
        patch.setattr(_matmul, "_kernel", functools.cache(_matmul._kernel.__wrapped__))
        yield


def operand(rows, columns, layout, generator):
    """Inside a larger tensor of NaN, so that a read beyond its edge shows."""
    shape = (columns, rows) if layout == "transposed" else (rows, columns)
    inside = torch.full([size + 9 for size in shape], torch.nan, dtype=BF16)[3:-6, 5:-4]
    inside.copy_(torch.randn(shape, generator=generator))
    if layout == "repeated":
        return inside[:1].expand(shape)
    return inside.T if layout == "transposed" else inside


def sizes(*edges):
    return st.integers(1, 40) | st.sampled_from(edges)


layouts = st.sampled_from(["plain", "transposed", "repeated"])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.tuples(sizes(263, 264, 265, 530), sizes(255, 256, 257, 777), sizes(64, 65, 1024, 1041)),
    st.tuples(layouts, layouts),
    st.booleans(),
    st.integers(2, 7),
)
def test_it_rounds_the_exact_product_once_on_any_number_of_threads(shape, laid, biased, threads):
    (m, k, n), generator = shape, torch.Generator().manual_seed(0)
    left, right = operand(m, k, laid[0], generator), operand(k, n, laid[1], generator)
    bias = operand(n, 1, "plain", generator)[:, 0] if biased else None
    exact = left.double() @ right.double() + (bias.double() if biased else 0)
    found, before = _matmul.product(left, right, bias), torch.get_num_threads()
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-4)
    torch.set_num_threads(threads)
    try:
        assert torch.equal(_matmul.product(left, right, bias), found)
    finally:
        torch.set_num_threads(before)


def test_infinities_and_nans_stay_in_their_rows():
    left, right = torch.ones(20, 300, dtype=BF16), torch.ones(300, 33, dtype=BF16)
    left[1, 299], left[2, 0], left[3, :2] = torch.inf, torch.nan, 3e38
    left[4, 0], left[4, 280] = torch.inf, -torch.inf
    expected = (left.float() @ right.float()).to(BF16)
    torch.testing.assert_close(_matmul.product(left, right), expected, equal_nan=True)


def test_torch_keeps_the_cases_that_it_does_not_take():
    square = torch.randn(128, 128).to(BF16)
    with halfstep.get_backend("cpu-bf16", fast_path=True).autocast():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            square @ square[:99]
        spaced, scaled = square[::2, ::2], torch.addmm(square, square, square, beta=2)
        found = spaced @ spaced, scaled, square._neg_view() @ square
    wide = square.float()
    exact = wide[::2, ::2] @ wide[::2, ::2], 2 * wide + wide @ wide, -wide @ wide
    torch.testing.assert_close(found, exact, rtol=2**-7, atol=1e-3, check_dtype=False)
