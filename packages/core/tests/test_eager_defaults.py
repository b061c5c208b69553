"""What a backend gets by naming only its kind of device."""

import pytest
import torch
from pretend_gpu import DEVICE, PretendBackend, count_waits
from pretend_gpu_runner import on_pretend_gpu

import halfstep
from halfstep.backends import EagerBackend


class Xpu(EagerBackend):
    name = device_type = "xpu"


@pytest.mark.parametrize(
    ("local_rank", "count", "device"),
    [(None, 2, "xpu"), (0, 2, "xpu:0"), (1, 2, "xpu:1"), (1, 1, "xpu"), (2, 2, None)],
)
def test_each_local_rank_takes_its_own_device(monkeypatch, local_rank, count, device):
    made_current = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.accelerator, "set_device_index", made_current.append)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    if device is None:
        with pytest.raises(halfstep.BackendUnavailableError, match="Start at most 2 ranks"):
            Xpu()
    else:
        assert Xpu().device == torch.device(device)
        assert made_current == [local_rank] * (":" in device)


@on_pretend_gpu
def test_flush_waits_for_the_device_only_when_asked():
    backend = PretendBackend()
    late = torch.ones(1, device=DEVICE).to("cpu", non_blocking=True)
    with count_waits() as waits:
        backend.flush()
    assert waits.blocking == [] and late.isnan()
    backend.flush(wait=True)
    assert late == 1
