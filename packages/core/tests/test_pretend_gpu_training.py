"""halfstep on a device that is not the CPU, and whose results arrive late."""

import functools

import planted_faults as planted
import pytest
import torch
from checkpoint_helpers import Training, assert_same, check_resume
from pretend_gpu import DEVICE, PretendBackend
from pretend_gpu_runner import launch_on_pretend_gpus, needs_pretend_gpu, on_pretend_gpu

import halfstep
from halfstep.testing import run_checks

OPTIONS = {
    "bf16": {},
    "fp16": {"scaler": {"init_scale": 2.0**19, "growth_interval": 2}, "max_grad_norm": 0.5},
}


@on_pretend_gpu
def test_it_passes_the_conformance_suite():
    results = run_checks(PretendBackend)
    assert [result for result in results if result.status == "failed"] == []
    skipped = {result.check for result in results if result.status == "skipped"}
    assert skipped == {"one_reduction", "sharding", "steady_state"}


class Fp16Backend(PretendBackend):
    precisions = ("fp16",)


@needs_pretend_gpu
def test_two_ranks_pass_the_checks_that_cross_ranks():
    checks = ["collectives", "skips", "clipping", "one_reduction", "resume"]
    results, _ = launch_on_pretend_gpus(run_checks, 2, [Fp16Backend, checks])
    assert [result.status for result in results] == ["passed"] * len(checks), results


def adamw(fused):
    return functools.partial(torch.optim.AdamW, lr=0.02, fused=fused)


@pytest.mark.parametrize("fused", [None, True], ids=["default", "fused"])
@pytest.mark.parametrize("precision", OPTIONS)
@on_pretend_gpu
def test_a_job_resumes_bit_for_bit_from_the_middle_of_a_window(tmp_path, precision, fused):
    options = {"backend": PretendBackend(precision), "optimizer": adamw(fused)}
    plain = check_resume(tmp_path, steps=15, points=[4, 11], **options, **OPTIONS[precision])
    assert plain.optimizer.state[plain.temperature]["step"] > 1, "too few updates were applied"
    assert plain.rt.scaler.get_scale() < 2.0**19


@pytest.mark.parametrize("fused", [None, True], ids=["default", "fused"])
@pytest.mark.parametrize("devices", [("cpu", DEVICE), (DEVICE, "cpu")], ids="-".join)
@on_pretend_gpu
def test_a_checkpoint_moves_between_the_cpu_and_the_device(tmp_path, devices, fused):
    backends = {DEVICE: PretendBackend, "cpu": functools.partial(halfstep.get_backend, "cpu-bf16")}

    def job(device, seed):
        backend = backends[device](precision="fp32")
        return Training(seed, backend=backend, optimizer=adamw(fused), noisy=False)

    saver, resumed = job(devices[0], 0).train(4), job(devices[1], 5)
    saver.rt.save(tmp_path)
    resumed.rt.load(tmp_path)
    assert_same(resumed.weights(), saver.weights())
    assert resumed.optimizer.state[resumed.temperature]["exp_avg"].device.type == devices[1]
    torch.testing.assert_close(resumed.train(9).weights(), job(devices[0], 0).train(9).weights())


def regression(model):
    inputs, targets = (tensor.to(next(model.parameters()).device) for tensor in planted.batch())
    return (model(inputs).float() - targets).square().mean()


@pytest.mark.parametrize(
    ("middle", "precision", "kept"),
    [
        (planted.Excursion, "fp16", ["body.middle"]),
        (planted.GradientExcursion, "fp16", ["body.middle"]),
        (planted.Cancellation, "bf16", ["body.middle"]),
        (torch.nn.Identity, "fp8", []),
    ],
)
@on_pretend_gpu
def test_the_audit_finds_what_it_finds_on_the_cpu(middle, precision, kept):
    expected = halfstep.audit(planted.network(middle()), regression, precision)
    report = halfstep.audit(planted.network(middle()).to(DEVICE), regression, precision)
    assert (report.verified, report.keep_fp32) == (True, kept)
    assert report.loss_scale == expected.loss_scale
    for layer, on_cpu in zip(report.layers, expected.layers, strict=True):
        assert (layer.dtype, layer.problem) == (on_cpu.dtype, on_cpu.problem)
        assert layer.own_error == pytest.approx(on_cpu.own_error, rel=0.2)


@on_pretend_gpu
def test_the_audit_repeats_the_devices_dropout_and_leaves_its_generator():
    model, module = planted.network(torch.nn.Dropout()).to(DEVICE), torch.get_device_module(DEVICE)
    state = module.get_rng_state()
    report = halfstep.audit(model, regression)
    assert report.plain.gradient_error < 0.01
    assert report.layer("body.middle").own_error < 0.01
    assert torch.equal(module.get_rng_state(), state)


@pytest.mark.parametrize("fused", [None, True], ids=["default", "fused"])
@pytest.mark.parametrize(
    ("fault", "phase"), [(planted.Excursion, "forward"), (planted.GradientExcursion, "backward")]
)
@on_pretend_gpu
def test_a_divergence_names_its_layer(fault, phase, fused):
    rt, model = halfstep.Runtime(PretendBackend("fp16")), planted.network(fault())
    model, optimizer = rt.prepare(model, adamw(fused)(model.parameters()))
    with pytest.raises(halfstep.DivergenceError) as caught:
        for _ in range(100):
            rt.backward(regression(model))
            optimizer.step()
            optimizer.zero_grad()
    assert (caught.value.module, caught.value.phase) == ("body.middle", phase)
    assert torch.equal(model.head.weight.cpu(), planted.network().head.weight)
