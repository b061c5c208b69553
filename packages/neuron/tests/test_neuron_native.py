import math
import sys
from importlib import metadata

import pytest
import torch
import torch.distributed as dist
from loops import assert_same_update, batches, micro_step, mlp, plain_updates, prepared
from neuron_stand_in import Device, OnCpu, install
from packaging.requirements import Requirement
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional

import halfstep
from halfstep.testing import BackendTests, run_checks
from halfstep_neuron import _stacks


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch, "neuron", Device(), raising=False)
    monkeypatch.setitem(sys.modules, torch.neuron.chip.module, torch.neuron.chip)
    monkeypatch.setattr(functional, "dropout", torch.neuron.chip.dropout)
    return torch.neuron


class TestConformance(BackendTests):
    @pytest.fixture
    def make_backend(self, device):
        return OnCpu


def test_two_ranks_open_the_neuron_group_before_the_runtime_starts_and_form_meshes():
    def train_on(mesh):
        rt, model, optimizer = prepared(mlp(), "fp32", backend=OnCpu("fp32"), shard=mesh)
        data = batches(*[4] * rt.data_world_size)
        micro_step(rt, model, optimizer, data[rt.data_rank])
        assert_same_update(mlp(), model, plain_updates(mlp(), [data]))
        return model[0].weight.to_local().shape

    def rank():
        install()
        results = run_checks(OnCpu, ["clipping", "collectives"])
        assert train_on({"replicate": 2}) == (16, 6)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        assert train_on({"tensor": 2, "plan": plan}) == (8, 6)
        return dist.get_backend(), {result.status for result in results}

    assert halfstep.launch(rank, 2) == [("neuron", {"passed"})] * 2


def test_it_selects_the_neuron_device_and_autocast():
    def in_its_own_process():
        torch.utils.rename_privateuse1_backend("neuron")
        torch._register_device_module("neuron", Device())
        backend = halfstep.get_backend("neuron")
        with backend.autocast():
            lowered = torch.is_autocast_enabled("neuron"), torch.get_autocast_dtype("neuron")
        return backend.stack, str(backend.device), lowered

    assert run_alone(in_its_own_process) == ("native", "neuron:0", (True, torch.bfloat16))


def run_alone(function):
    def without_a_job():
        import os

        del os.environ["WORLD_SIZE"]
        return function()

    return halfstep.launch(without_a_job, 1)[0]


def test_restoring_the_devices_generator_spares_the_cpus(device):
    backend = OnCpu()
    backend.seed(5)
    state, expected = backend.state_dict(), torch.rand(3, generator=device.generator)
    on_cpu = torch.get_rng_state()
    backend.load_state_dict(state)
    assert torch.equal(torch.rand(3, generator=device.generator), expected)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_dropout_goes_on_alike_after_a_resume(device, tmp_path):
    rt, *_ = prepared(mlp(), None, backend=OnCpu())
    functional.dropout(torch.ones(99))
    rt.save(tmp_path)
    expected = functional.dropout(torch.ones(99))
    rt.load(tmp_path)
    assert torch.equal(functional.dropout(torch.ones(99)), expected)


def test_a_recomputation_draws_the_same_dropout_and_moves_no_generator(device):
    def gradient_and_next_draw(call):
        rt.seed(3)
        x = torch.ones(99, requires_grad=True)
        y = call(lambda x: functional.dropout(x).square(), x)
        rt.backward(functional.dropout(y).sum())
        return x.grad, functional.dropout(torch.ones(99))

    rt = halfstep.Runtime(OnCpu())
    plain = gradient_and_next_draw(lambda function, x: function(x))
    torch.testing.assert_close(gradient_and_next_draw(rt.checkpoint), plain)


@pytest.mark.parametrize("value", ["1", "true", "True", "", "0", "false", "off", "yes"])
def test_compile_only_is_read_as_aws_reads_it(value, device, monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_COMPILE_ONLY", value)
    assert OnCpu().dry_run() == (value in ("1", "true", "True"))


def test_a_compile_only_run_judges_and_saves_nothing(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_NEURONX_COMPILE_ONLY", "1")
    rt, model, optimizer = prepared(mlp(), None, backend=OnCpu())
    micro_step(rt, model, optimizer, [tensor * math.nan for tensor in batches(2)[0]])
    rt.save(tmp_path)
    assert not optimizer.step_was_skipped
    assert not list(tmp_path.iterdir())


def test_without_hardware_the_stack_is_reported_with_the_reason(device):
    device.available = False
    (listed,) = [each for each in halfstep.list_backends() if each.name == "neuron"]
    assert listed.details["stack"] == "native"
    assert "finds no device" in listed.reason


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (None, "is not installed"),
        ("1.0", "placeholder"),
        ("2.9.0.2.15.32035", "is the XLA stack"),
        ("2.14.3.0.1", "did not register torch.neuron"),
    ],
)
def test_a_stack_that_cannot_work_is_told_from_its_version(version, reason, monkeypatch):
    monkeypatch.setattr(_stacks, "version", lambda: version)
    with pytest.raises(halfstep.BackendUnavailableError, match=reason):
        halfstep.get_backend("neuron")


def test_the_placeholder_satisfies_no_extra_and_only_the_xla_extra_brings_xla():
    requirements = list(map(Requirement, metadata.requires("halfstep-neuron")))
    ranges = [each.specifier for each in requirements if each.name == "torch-neuronx"]
    assert [[v in r for v in ("1.0", "2.14.3.0.1", "2.9.0.2.15.32035")] for r in ranges] == [
        [False, True, False],
        [False, False, True],
    ]
    native = [
        r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": "native"})
    ]
    assert not any("xla" in name for name in native)
