"""`rt.save(frozen=False)` leaves out only what the resumed program will have again."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import halfstep
from halfstep import CheckpointError
from halfstep._checkpoint import fingerprints, models


class Job:
    def __init__(self, base_seed=0, head_seed=0, dtype=torch.float32):
        self.rt = halfstep.Runtime("cpu-bf16")
        torch.manual_seed(base_seed)
        base = nn.Linear(200, 100).bfloat16().to(dtype).requires_grad_(False)
        torch.manual_seed(head_seed)
        model = nn.Sequential(base, nn.Linear(100, 2), nn.Linear(2, 1))
        copies = [copy.deepcopy(model).requires_grad_(False) for _ in range(2)]
        self.model, self.average, self.teacher, self.optimizer = self.rt.prepare(
            model, *copies, torch.optim.Adam(model[1:].parameters())
        )

    def train(self):
        self.rt.backward(self.model(torch.ones(3, 200)).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        for mean, new in zip(
            self.average[1:].parameters(), self.model[1:].parameters(), strict=True
        ):
            mean.data.lerp_(new.data, 0.5)
        return self

    def weights(self):
        return copy.deepcopy([each.state_dict() for each in (self.model, self.average)])


def size(folder):
    return (folder / "rank-0.safetensors").stat().st_size


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, check_dtype=False)


def test_bases_and_teachers_are_left_out_and_all_that_changed_is_kept(tmp_path, caplog):
    job = Job().train()
    job.model[1].requires_grad_(False)
    assert size(job.train().rt.save(tmp_path, frozen=False)) < 20_000
    assert "saved all the same" in caplog.text
    for _ in range(2):  # a resumed job must know as much
        expected, job = job.weights(), Job()
        job.rt.load(tmp_path)
        assert_same(job.weights(), expected)
        assert size(job.train().rt.save(tmp_path, frozen=False)) < 20_000
    assert size(job.rt.save(tmp_path)) > 240_000


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[7, 3].add_(1e-6),
        lambda weight: weight[-1, -1].neg_(),
        lambda weight: weight.copy_(weight.flip(0)),
    ],
)
def test_a_base_that_changed_through_data_is_saved_or_noticed(tmp_path, change):
    job = Job().train()
    earlier = job.rt.save(tmp_path, frozen=False)
    change(job.model[0].weight.data)
    job.rt.save(tmp_path, frozen=False)
    (resumed := Job()).rt.load(tmp_path)
    assert_same(resumed.weights(), job.weights())
    with pytest.raises(CheckpointError, match=r"base: 0\.weight of model 0 has other values\."):
        job.rt.load(earlier)


def test_another_base_is_named_and_nothing_changes(tmp_path):
    Job().train().rt.save(tmp_path, frozen=False)
    job = Job(base_seed=1)
    before = job.weights()
    with pytest.raises(CheckpointError, match=r"0\.weight of model 0 has other values.*Load the"):
        job.rt.load(tmp_path)
    assert_same(job.weights(), before)


def test_a_base_in_bf16_is_the_same_when_it_is_upcast(tmp_path):
    job = Job(dtype=torch.bfloat16).train()
    job.rt.save(tmp_path, frozen=False)
    (resumed := Job()).rt.load(tmp_path)
    assert_same(resumed.weights(), job.weights())


def test_a_copy_that_is_prepared_in_mid_run_is_saved(tmp_path):
    job = Job().train()
    snapshot = job.rt.prepare(copy.deepcopy(job.model[1]).requires_grad_(False))
    job.rt.save(tmp_path, frozen=False)
    resumed = Job()
    blank = resumed.rt.prepare(nn.Linear(100, 2).requires_grad_(False))
    resumed.rt.load(tmp_path)
    assert_same(blank.state_dict(), snapshot.state_dict())


def test_a_base_from_load_weights_is_left_out_hashed_once_and_never_copied(tmp_path, monkeypatch):
    save_file(Job(base_seed=5).model.state_dict(), tmp_path / "base.safetensors")
    job, hashed, copied = Job(), [], []
    job.rt.load_weights(job.model, tmp_path / "base.safetensors")
    term, backup = fingerprints.term, models._backup
    monkeypatch.setattr(fingerprints, "term", lambda p, lazy: hashed.append(p) or term(p, lazy))
    monkeypatch.setattr(models, "_backup", lambda p: copied.append(p.numel()) or backup(p))
    for _ in range(2):
        assert size(job.train().rt.save(tmp_path, frozen=False)) < 20_000
    assert sum(p is job.model[0].weight for p in hashed) == 1
    job.rt.load(tmp_path)
    assert max(copied) == 200


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (3, 4, 5)])
def test_a_fingerprint_does_not_depend_on_the_blocks(monkeypatch, dtype, shape):
    values = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 99 + 1).to(dtype)
    expected = fingerprints.term(values, False) % 2**64
    monkeypatch.setattr(fingerprints.boxes, "BLOCK", 3)
    assert fingerprints.term(values, False) % 2**64 == expected
    assert bool(expected) == bool(values.numel())
    assert torch.equal(*(fingerprints.checksum(each, False) for each in (values, values.clone())))
