"""The C kernels against the rules in plain torch, and an install that cannot build them."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import halfstep
from halfstep._bf16 import rules
from halfstep.backends import Bf16Kernels
from halfstep_cpu_bf16._build import build

pytestmark = pytest.mark.ranks

BF16 = torch.bfloat16
ADAM = rules.Adam(0.7, -1.0, 0.1, 0.999, 0.1, 0.001, 0.01, 1.3, 1e-8)
SGD = rules.Sgd(0.7, 1.0, None, 0.01, 0.9, 0.8, 0.9, 1.0)
CASES = [
    (rules.adam, 4, ADAM),
    (rules.amsgrad, 5, ADAM._replace(l2=None)),
    (rules.sgd, 2, SGD._replace(l2=0.1)),
    (rules.momentum, 3, SGD),
    (rules.add, 2, ()),
    (rules.assign, 2, ()),
]
needs_compiler = pytest.mark.skipif(build().library is None, reason=build().summary)


def c_kernels():
    return halfstep.get_backend("cpu-bf16").bf16_kernels()


def run(kernels, case, shape, key=0, threads=1):
    rule, count, scalars = case
    generator = torch.Generator().manual_seed(0)
    row = [torch.randn(shape, generator=generator) for _ in range(count)]
    row = [each.abs() if at > 2 else each for at, each in enumerate(row)]
    row = [row[0].to(BF16), row[1]] if rule is rules.assign else [each.to(BF16) for each in row]
    if len(shape) == 4:  # with the others in another layout than the weight
        row[0] = row[0].contiguous(memory_format=torch.channels_last)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        kernels.apply(rule, [row], scalars, key)
    finally:
        torch.set_num_threads(before)
    return torch.stack([each.float() for each in row])


def assert_nearly_identical(one, other):
    """torch's square root can be off by one bit, which rarely moves a result by a step."""
    assert (one != other).sum() <= 1 + one.numel() // 10_000
    torch.testing.assert_close(one, other, rtol=2**-7, atol=1e-6)


@needs_compiler
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(CASES),
    st.sampled_from([(0,), (), (7,), (3, 5, 2, 2), (129, 1031)]),
    st.sampled_from([0, -(2**31), 2**31 - 9, 12345]),
)
def test_c_gives_what_plain_torch_gives_on_any_number_of_threads(case, shape, key):
    in_c, in_torch = (run(kernels, case, shape, key) for kernels in (c_kernels(), Bf16Kernels()))
    assert_nearly_identical(in_c, in_torch)
    assert torch.equal(run(c_kernels(), case, shape, key, threads=3), in_c)
    assert torch.equal(run(Bf16Kernels(), case, shape, key, threads=3), in_torch)


@pytest.mark.parametrize("make", [c_kernels, Bf16Kernels])
def test_rounding_is_unbiased_and_keeps_what_is_not_a_number(make):
    nans = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    special = torch.cat([nans, torch.tensor([torch.inf, -torch.inf, 0.0, 1.0])])
    shares = torch.tensor([0.01, 0.3, 0.97])
    source = torch.cat([special, -1 - shares / 128])[:, None].repeat(1, 100_000)
    target = torch.empty_like(source, dtype=BF16)
    make().apply(rules.assign, [[target, source]], (), 3)
    torch.testing.assert_close(target[:6].float(), source[:6], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close((target[6:] < -1).float().mean(1), shares, rtol=0, atol=0.004)


TRAIN = """
import torch, halfstep
rt, model = halfstep.Runtime("cpu-bf16", weights="bf16"), torch.nn.Linear(5000, 1, bias=False)
model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-3))
torch.nn.init.ones_(model.weight)
for _ in range(20):
    rt.backward(model(torch.ones(5000)))
    optimizer.step(), optimizer.zero_grad()
print(rt.backend.describe()["bf16 weights"], model.weight.float().mean().item(), sep="\\n")
"""


@pytest.mark.parametrize(
    ("settings", "summary"),
    [
        ({"PATH": "", "CC": ""}, "install a C compiler"),
        ({"CC": "false"}, "false failed"),
        pytest.param({"XDG_CACHE_HOME": os.devnull}, "C kernel", marks=needs_compiler),
    ],
    ids=["no compiler", "broken compiler", "no cache"],
)
def test_it_trains_whatever_the_machine_lacks_and_says_how(settings, summary):
    output = subprocess.check_output([sys.executable, "-c", TRAIN], env=os.environ | settings)
    said, mean = output.decode().splitlines()
    assert summary in said
    assert 1 - float(mean) == pytest.approx(0.02, rel=0.03)


def test_a_truncated_kernel_in_the_cache_is_built_again(tmp_path):
    code = "from halfstep_cpu_bf16._build import build; assert build().library"
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
    (kernel,) = tmp_path.rglob("*.so")
    os.truncate(kernel, (size := kernel.stat().st_size) // 2)
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
    assert size in [each.stat().st_size for each in tmp_path.rglob("*.so")]
