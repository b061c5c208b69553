"""What a launched process tells a TPU or Neuron runtime, through torch-xla's real set-up code."""

import os
from unittest import mock

import pytest

import halfstep

pytestmark = pytest.mark.xla
torch_xla = pytest.importorskip("torch_xla")
runtime = pytest.importorskip("halfstep_xla._runtime")

SLICE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-16",
    "TPU_HOST_BOUNDS": "1,1,2",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    "TPU_WORKER_ID": "1",
    "TPU_WORKER_HOSTNAMES": "one.invalid,two.invalid",
}


@pytest.fixture
def start(monkeypatch):
    """Starts the runtime as if on other hardware, and returns the environment that it would see."""

    def no_server(key):
        raise AssertionError(f"the cloud's metadata server was asked for {key}")

    def start(hardware, **variables):
        monkeypatch.setattr("torch_xla.runtime.device_type", lambda: hardware)
        with mock.patch.dict(os.environ, {name: str(v) for name, v in variables.items()}):
            runtime.start(spmd=False, full_matmuls=False)
            return dict(os.environ)

    halfstep.get_backend("xla")  # the real runtime stays the CPU's
    monkeypatch.setattr("torch_xla._internal.tpu._get_metadata", no_server)
    monkeypatch.setattr("torch_xla._internal.tpu.num_available_chips", lambda: 4)
    monkeypatch.setattr("torch_xla._XLAC._xla_runtime_is_initialized", lambda: False)
    monkeypatch.setattr("torch_xla.core.xla_model.set_replication", lambda *_: None)
    return start


def test_neuron_learns_of_the_job_from_a_launcher_other_than_torchrun(start):
    seen = start("NEURON", WORLD_SIZE=64, RANK=35, LOCAL_WORLD_SIZE=32, LOCAL_RANK=3)
    names = ("PJRT_WORLD_SIZE", "PJRT_PROCESS_INDEX", "RT_VISIBLE_CORES")
    assert [seen.get(f"NEURON_{name}") for name in names] == ["64", "35", "3"]


def test_a_launcher_that_leaves_out_the_local_size_is_told_so(start):
    with pytest.raises(halfstep.BackendUnavailableError, match="needs LOCAL_WORLD_SIZE"):
        start("NEURON", WORLD_SIZE=2, RANK=1, LOCAL_RANK=1)


def test_a_process_for_each_chip_of_a_tpu_slice_is_accepted(start):
    seen = start("TPU", **SLICE, WORLD_SIZE=8, LOCAL_WORLD_SIZE=4, LOCAL_RANK=2)
    assert (seen["TPU_VISIBLE_CHIPS"], seen["CLOUD_TPU_TASK_ID"]) == ("2", "6")


@pytest.mark.parametrize(("local", "total"), [(2, 4), (8, 8), (4, 4)])
def test_any_other_count_is_refused_before_the_tpu_waits_for_it(local, total, start):
    with pytest.raises(halfstep.BackendUnavailableError, match="4 on this host and 8 in all"):
        start("TPU", **SLICE, WORLD_SIZE=total, LOCAL_WORLD_SIZE=local, LOCAL_RANK=0)


def test_spmd_on_several_hosts_is_refused(monkeypatch):
    monkeypatch.setattr("torch_xla.runtime.is_spmd", lambda: True)
    monkeypatch.setattr("torch_xla.runtime.process_count", lambda: 2)
    with pytest.raises(halfstep.BackendUnavailableError, match="covers one host"):
        halfstep.Runtime("xla", shard=True)
