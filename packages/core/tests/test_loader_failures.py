"""Samples that raise, and workers that die."""

import itertools
import os

import pytest
import torch
from loader_helpers import Corrupt, CorruptStream, ReadsAhead, forgiving, listed, prepared
from loops import assert_same_update, batches, micro_step, mlp, plain_updates
from loops import prepared as prepared_job
from torch.utils.data import DataLoader, IterableDataset

from halfstep import HalfstepError


class CorruptGenerator(CorruptStream):
    def __iter__(self):
        yield from super().__iter__()


def events_of(loader):
    events = []
    for batch in forgiving(loader, events):
        events.append(batch.tolist())
    return events


@pytest.mark.parametrize("kind", [Corrupt, CorruptStream, CorruptGenerator])
@pytest.mark.parametrize(
    ("bad", "workers"), [({0}, 0), ({2, 4}, 0), ({8}, 0), (set(range(9)), 0), ({0, 5, 8}, 2)]
)
def test_errors_and_batches_come_as_from_the_plain_loader(kind, bad, workers):
    plain = DataLoader(kind(9, bad), 2, num_workers=workers)
    loader = prepared(plain, ReadsAhead())
    assert events_of(loader) == events_of(plain)
    assert loader.epoch == 1


@pytest.mark.parametrize("kind", [Corrupt, CorruptStream])
def test_a_resumed_pass_counts_the_batches_that_failed(kind):
    first, second = (prepared(DataLoader(kind(9, {1, 6}))) for _ in range(2))
    drawn = forgiving(first, [])
    assert listed(itertools.islice(drawn, 3)) == [[0], [2], [3]]
    second.load_state_dict(first.state_dict())
    assert events_of(second) == [[4], [5], "6", [7], [8]]


def test_the_window_closes_though_the_last_batch_failed():
    data = batches(4, 2, 6)
    rt, model, optimizer = prepared_job(mlp(), accumulate=4)
    loader = rt.prepare(DataLoader(Corrupt(4, {3}), None, collate_fn=data.__getitem__))
    for batch in forgiving(loader, []):
        micro_step(rt, model, optimizer, batch)
    assert_same_update(mlp(), model, plain_updates(mlp(), [data]))


def test_a_samplers_error_ends_the_pass_and_not_in_silence():
    sampler = (1 // (3 - index) for index in range(9))
    drawn = iter(prepared(DataLoader(range(9), sampler=sampler)))
    with pytest.raises(ZeroDivisionError):
        list(drawn)
    with pytest.raises(HalfstepError, match="end early"):
        next(drawn)
    assert list(drawn) == []


class Crashes(Corrupt):
    """It kills its worker once, when the loop has had the batches before."""

    def __init__(self, size, bad):
        super().__init__(size, bad)
        self.due, self.crashed = torch.multiprocessing.Event(), torch.zeros(()).share_memory_()

    def __getitem__(self, index):
        if index in self.bad and not self.crashed and self.due.wait():
            self.crashed += 1
            os._exit(1)
        return index


class CrashingStream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


@pytest.mark.parametrize("streams", [False, True])
def test_a_worker_that_dies_is_an_error_and_no_batch_is_lost(streams):
    samples = Crashes(6, {4})
    dataset = CrashingStream(samples) if streams else samples
    loader = prepared(DataLoader(dataset, None, num_workers=1, persistent_workers=True))
    drawn = iter(loader)
    seen = list(itertools.islice(drawn, 2))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        samples.due.set()
        for batch in drawn:
            seen.append(batch)
    state = loader.state_dict()
    assert list(loader) == list(range(6))
    loader.load_state_dict(state)
    assert seen + list(loader) == list(range(6))
