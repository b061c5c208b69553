"""What the audit finds, against plain PyTorch."""

import math

import planted_faults as planted
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planted_faults import Times, batch, network, regression
from torch import nn

import halfstep
from halfstep._audit.fp8 import Fp8Weight
from halfstep._audit.summaries import Sketch, cosine, relative_error


def distance(value, reference):
    return float((value.detach().float() - reference.detach()).norm() / reference.detach().norm())


def share(flags):
    return flags.float().mean().item()


def problems(report):
    return {layer.name: layer.problem for layer in report.layers if layer.problem}


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8"])
def test_a_healthy_model_needs_nothing(precision):
    report = halfstep.audit(*planted.healthy(), precision=precision)
    assert (report.verified, report.keep_fp32, problems(report)) == (True, [], {})
    assert report.fp32_loss == regression(network()).item()
    assert (report.loss_scale > 1) == (precision == "fp16")


def test_the_numbers_are_those_of_plain_pytorch():
    report = halfstep.audit(*planted.healthy(), precision="bf16")
    exact, rounded, inputs = network(), network(), batch()[0]
    with torch.autocast("cpu", torch.bfloat16):
        received = rounded[:3](inputs)
        produced = rounded.head(received)
        loss = regression(rounded)
    loss.backward()
    regression(exact).backward()
    head, close = report.layer("head"), lambda value: pytest.approx(value, rel=0.02)
    assert head.own_error == close(distance(produced, exact.head(received.float())))
    assert head.total_error == close(distance(produced, exact(inputs)))
    assert head.activations.largest == exact(inputs).abs().max().item()
    assert head.gradient_error == close(distance(*map(flat_gradient, (rounded.head, exact.head))))
    assert report.plain.gradient_error == close(distance(*map(flat_gradient, (rounded, exact))))


@pytest.mark.parametrize(
    "factory, precision, problem",
    [
        (planted.forward_overflow, "fp16", "forward overflow"),
        (planted.backward_overflow, "fp16", "gradient overflow"),
        (planted.cancellation, "bf16", "large error"),
    ],
)
def test_a_planted_fault_is_found_and_the_proposal_mends_it(factory, precision, problem):
    model, run = factory()
    report = halfstep.audit(model, run, precision)
    assert problems(report) == {"body.middle": problem}
    assert (report.plain.passed, report.verified) == (False, True)
    assert report.keep_fp32 == ["body.middle"]
    assert error_of_a_real_step(factory, report) < 0.01


def error_of_a_real_step(factory, report):
    """How far one update under the report's proposal is from the fp32 one."""
    (model, run), (exact, _) = factory(), factory()
    run(exact).backward()
    rt = halfstep.Runtime(
        "cpu-bf16",
        precision=report.precision,
        keep_fp32=report.keep_fp32,
        scaler={"init_scale": report.loss_scale},
    )
    rate = 1 / flat_gradient(exact).norm().item()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=rate))
    rt.backward(run(model))
    optimizer.step()
    start, end = (nn.utils.parameters_to_vector(m.parameters()) for m in (exact, model))
    return distance((start - end) / rate, flat_gradient(exact))


def test_an_error_is_not_blamed_on_those_who_inherit_it():
    report = halfstep.audit(*planted.cancellation(), precision="bf16")
    after = report.layer("body.last")
    assert after.own_error < 0.01 < 0.3 < after.total_error
    assert report.layer("body").own_error == report.layer("").own_error == 0


def test_underflow_gets_a_loss_scale():
    report = halfstep.audit(*planted.gradient_underflow())
    stem = report.layer("stem")
    assert (stem.unscaled_gradients.flushed, stem.gradients.flushed) == (1, 0)
    assert (report.loss_scale, report.keep_fp32) == (2**24, [])
    assert error_of_a_real_step(planted.gradient_underflow, report) < 0.01


def test_underflow_that_no_scale_mends_is_kept_in_fp32():
    def factory():
        return network(Times(1e-12)), regression

    report = halfstep.audit(*factory())
    assert problems(report)["stem"] == "gradient underflow"
    assert report.layer("stem").gradient_cosine == 0
    assert report.verified
    assert {"stem", "body.first"} <= set(report.keep_fp32)
    assert "head" not in report.keep_fp32


@pytest.mark.parametrize("factor", [2e5, 2e-7])
def test_shares_and_headroom_are_those_of_a_cast(factor):
    model = network(Times(factor))
    spread = halfstep.audit(model, regression).layer("body.middle").activations
    values = model.body[:2](model[:2](batch()[0])).detach()
    assert spread.overflowed == pytest.approx(share(values.half().isinf()), abs=0.01)
    assert spread.flushed == pytest.approx(share(values.half() == 0), abs=0.01)
    assert spread.overflowed + spread.flushed > 0.1
    assert spread.headroom == pytest.approx(math.log2(65504 / values.abs().max().item()))


def test_a_near_miss_is_mentioned():
    report = halfstep.audit(network(nn.Sequential(Times(6e4), Times(1 / 6e4))), regression)
    assert report.plain.passed
    assert "another batch may overflow: body.middle.0." in str(report)


@pytest.mark.parametrize("fault", [planted.Excursion, planted.GradientExcursion])
def test_an_overflow_in_every_block(fault):
    blocks = [nn.Sequential(nn.Linear(16, 16), fault()) for _ in range(8)]
    for block in blocks:
        nn.init.eye_(block[0].weight)
    report = halfstep.audit(network(nn.Sequential(*blocks)), regression)
    assert report.keep_fp32 == [f"body.middle.{index}.1" for index in range(8)]
    assert report.verified


def test_a_parents_own_code_is_told_from_its_childrens():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.b(self.a(x) * 1e3 * 1e3 / 1e3 / 1e3)

    report = halfstep.audit(network(Block()), regression)
    assert problems(report) == {"body.middle": "forward overflow"}
    assert report.verified


def test_rounding_that_a_later_layer_magnifies():
    def factory():
        model = network(nn.LayerNorm(16))
        model.body.first.bias.data += 100
        return model, regression

    report = halfstep.audit(*factory(), precision="bf16")
    assert "body.first" in report.keep_fp32
    assert len(report.keep_fp32) <= 2
    assert error_of_a_real_step(factory, report) < 0.05


def test_a_module_that_raises_in_fp16():
    class Masking(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(16) > 8, -1e9).softmax(-1)

    report = halfstep.audit(network(Masking()), regression)
    assert problems(report) == {"body.middle": "raises an error"}
    assert (report.plain.passed, report.verified) == (False, True)
    assert report.keep_fp32 == ["body.middle"]


def test_a_nan_in_the_data_is_not_blamed_on_the_precision():
    report = halfstep.audit(*planted.nan_in_the_data())
    assert "input batch" in report.fp32_fault
    assert (report.verified, report.keep_fp32, problems(report)) == (False, [], {})


def test_an_unreachable_tolerance_is_reported_as_such():
    def run(model):
        return regression(model) + (model.head.weight @ model.stem.weight).float().square().mean()

    report = halfstep.audit(network(), run, "bf16", tolerance=1e-9)
    assert not report.verified
    assert "found no keep_fp32 list" in str(report)


def test_fp8_emulation_is_what_torchao_computes():
    float8 = pytest.importorskip("torchao.float8")
    torch.manual_seed(0)
    layer, inputs, gradient = nn.Linear(32, 48), torch.randn(4, 16, 32), torch.randn(4, 16, 48)
    weight = Fp8Weight(layer.weight.data)
    real = float8.convert_to_float8_training(layer, config=float8.Float8LinearConfig(emulate=True))
    results = []
    for call, leaf in (lambda x: nn.functional.linear(x, weight, layer.bias), weight), (real, None):
        x = inputs.bfloat16().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=leaf is not None):
            y = call(x)
        y.backward(gradient.bfloat16())
        results.append([y.float(), x.grad.float(), (real.weight if leaf is None else leaf).grad])
    assert distance(results[0][0], nn.functional.linear(inputs, layer.weight, layer.bias)) > 0.02
    assert max(map(distance, *results)) < 1e-3


@settings(max_examples=25)
@given(
    size=st.integers(1, 300_000),
    noise=st.floats(1e-3, 1),
    unit=st.sampled_from([1e-25, 1.0, 1e25]),
    offset=st.sampled_from([0.0, 5.0]),
)
def test_sketches_estimate_errors_closely(size, noise, unit, offset):
    generator = torch.Generator().manual_seed(size)
    reference = torch.randn(size, generator=generator).double() + offset
    value = reference + noise * torch.randn(size, generator=generator)
    pair = [(Sketch((value * unit).float()), Sketch((reference * unit).float()))]
    assert relative_error(pair) == pytest.approx(distance(value, reference), rel=0.05)
    exact = float(torch.cosine_similarity(value, reference, dim=0))
    assert cosine(pair) == pytest.approx(exact, abs=0.03)
