"""What the audit and the watch find in public pretrained models."""

import pytest
import torch

import halfstep

pytestmark = pytest.mark.slow
workloads = pytest.importorskip("pretrained_workloads")


def test_distilgpt2_survives_fp16():
    model, run = workloads.distilgpt2(rows=1, length=32)
    report = halfstep.audit(model, run, "fp16")
    assert (report.verified, report.keep_fp32) == (True, [])
    assert all(layer.own_error < 0.01 for layer in report.layers)

    def gradient(model, backward):
        torch.manual_seed(0)
        backward(run(model))
        flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        model.zero_grad()
        return flat.double()

    exact = gradient(model, torch.Tensor.backward)
    with halfstep.get_backend("cpu-bf16", precision="fp16").autocast():
        scaled = gradient(model, lambda loss: (loss * report.loss_scale).backward())
    error = (scaled / report.loss_scale - exact).norm() / exact.norm()
    assert report.plain.gradient_error == pytest.approx(error.item(), rel=0.2)


def train(model, run, steps, **options):
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", **options)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-4))
    for _ in range(steps):
        torch.manual_seed(0)
        rt.backward(run(model))
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.last_step.status


def test_flan_t5_overflows_in_fp16_and_the_proposal_mends_it():
    model, run = workloads.flan_t5()
    report = halfstep.audit(model, run, "fp16")
    assert (report.plain.passed, report.verified) == (False, True)
    assert report.keep_fp32
    assert all(name.endswith("DenseReluDense.wo") for name in report.keep_fp32)

    assert train(*workloads.flan_t5(), 1, scaler={"init_scale": report.loss_scale}) == "applied"
    for module in model.modules():  # That was so because the model declares those layers.
        module._keep_in_fp32_modules = None
    with pytest.raises(halfstep.DivergenceError) as caught:
        train(model, run, 20)
    assert (caught.value.module, caught.value.phase) == (report.keep_fp32[0], "forward")

    options = {"keep_fp32": report.keep_fp32, "scaler": {"init_scale": report.loss_scale}}
    assert train(*workloads.flan_t5(), 1, **options) == "applied"
