"""Checkpoints on a lazy device, and from it to the CPU and back."""

import checkpoint_jobs as jobs
import pytest
import safetensors.torch
import torch
from checkpoint_helpers import Net, Training, check_resume

import halfstep

pytestmark = [pytest.mark.xla, pytest.mark.slow]
pytest.importorskip("torch_xla")


@pytest.mark.parametrize("between", [False, True], ids=["after step", "after backward"])
@pytest.mark.parametrize("options", [{}, jobs.FP16], ids=["bf16", "fp16"])
def test_xla_resumes_bit_for_bit(tmp_path, options, between):
    check_resume(tmp_path, 11, between=between, backend="xla", **options)


def test_two_xla_ranks_resume_bit_for_bit(tmp_path):
    halfstep.launch(jobs.resume_on_xla, 2, [tmp_path])


def test_saving_and_exporting_compile_nothing_then_or_later(tmp_path):
    job = Training(backend="xla", batches=6).train(18)
    compiled = job.rt.backend.compile_count()

    def save():
        job.rt.save(tmp_path, keep=1, background=job.tally.state["seen"] % 2 == 0)
        job.rt.export(job.model, tmp_path / "model.safetensors")

    job.train(24, save).rt.close()
    assert job.rt.backend.compile_count() == compiled
    model = Net()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(model.head.weight, job.weights()["head.weight"])


def test_a_run_moves_to_a_process_without_xla_and_back(tmp_path, caplog):
    expected = jobs.advance(tmp_path / "straight", 18)
    run = tmp_path / "moving"
    jobs.advance(run, 8, backend="xla")
    halfstep.launch(jobs.resume_without_xla, 1, [run])
    torch.testing.assert_close(jobs.advance(run, 18, run, backend="xla"), expected)
    assert "saved on cpu-bf16 at fp32, and resumes on xla" in caplog.text


def test_a_run_moves_through_spmd_sharding(tmp_path):
    expected = jobs.advance(tmp_path / "straight", 18)
    run = tmp_path / "moving"
    jobs.advance(run, 8)
    halfstep.launch(jobs.move_through_spmd, 1, [run])
    torch.testing.assert_close(jobs.advance(run, 18, run), expected)


def test_weights_load_in_place_and_a_frozen_base_is_left_out(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(99, 99).requires_grad_(False), Net())

    expected = build().bfloat16().float().state_dict()
    narrow = {key: value.bfloat16() if value.ndim else value for key, value in expected.items()}
    safetensors.torch.save_file(narrow, tmp_path / "model.safetensors")
    for backend in "xla", "cpu-bf16":
        rt = halfstep.Runtime(backend)
        rt.load_weights(model := rt.prepare(build()), tmp_path)
        rt.load(tmp_path / "run", missing_ok=True)
        torch.testing.assert_close({k: v.cpu() for k, v in model.state_dict().items()}, expected)
        saved = rt.save(tmp_path / "run", frozen=False)
        assert (saved / "rank-0.safetensors").stat().st_size < 20_000
