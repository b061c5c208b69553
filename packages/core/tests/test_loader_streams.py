"""Streams whose own `state_dict` does not hold all that they need to go on."""

import itertools
import random

import pytest
import torch
from loader_helpers import check_resume, listed, prepared
from torch.utils.data import DataLoader, IterableDataset

from halfstep import HalfstepError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Buffered(IterableDataset):
    """Its state is its place in the source, without the samples that wait to be shuffled."""

    def __init__(self, size=9):
        self.size, self.start, self.position = size, 0, 0

    def source(self):
        start, self.start = self.start, 0
        for index in range(start, self.size):
            self.position = index + 1
            yield index

    def __iter__(self):
        buffer = []
        for index in self.source():
            buffer.append(index)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_shuffle_buffer_that_the_state_leaves_out_is_not_lost(batch_size):
    check_resume(lambda: DataLoader(Buffered(), batch_size), epochs=2)


def hugging_face(shards=2):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(shards)


def column(samples):
    return torch.tensor([sample["x"] for sample in samples])


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_from_every_point(shuffled):
    def make():
        stream = hugging_face().shuffle(seed=0, buffer_size=5) if shuffled else hugging_face()
        return DataLoader(stream, 3, collate_fn=column)

    check_resume(make, epochs=2)


def test_a_hugging_face_stream_whose_state_is_whole_is_not_read_again():
    collated = []
    first, second = (
        prepared(DataLoader(hugging_face(1), 2, collate_fn=collated.extend)) for _ in "ab"
    )
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    collated.clear()
    list(second)
    assert [sample["x"] for sample in collated] == list(range(6, 12))


def test_a_look_does_not_spoil_a_hugging_face_streams_place():
    streams = (hugging_face().shuffle(seed=0, buffer_size=5) for _ in range(2))
    first, second = (prepared(DataLoader(stream, 2, collate_fn=column)) for stream in streams)
    next(iter(first))
    drawn = iter(first)
    list(itertools.islice(drawn, 2))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert listed(second) == listed(drawn)


class KeepsItsStart(Buffered):
    """Every pass starts where the latest loaded state says."""

    def __iter__(self):
        for index in range(self.start, self.size):
            self.position = index + 1
            yield index


def test_a_loaded_state_does_not_shorten_the_epochs_after_it():
    check_resume(lambda: DataLoader(KeepsItsStart(), 2), points=[0, 2], epochs=2)


def test_a_stream_that_its_state_leaves_empty_is_refused():
    first, second = (prepared(DataLoader(KeepsItsStart(), 2)) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(HalfstepError, match="yields nothing"):
        listed(second)


class Unrepeatable(Buffered):
    def __iter__(self):
        return (torch.tensor([index, random.SystemRandom().random()]) for index in self.source())


def test_a_stream_that_never_repeats_goes_on_from_its_own_state():
    first, second = (prepared(DataLoader(Unrepeatable(5), None)) for _ in range(2))
    drawn = iter(first)
    list(itertools.islice(drawn, 2))
    second.load_state_dict(first.state_dict())
    assert [index for index, _ in listed(second)] == [2, 3, 4]


class GoesOn(IterableDataset):
    def __init__(self, noisy):
        self.source, self.noisy = itertools.count(), noisy

    def __iter__(self):
        return (index + (self.noisy and random.random()) for index in self.source)


@pytest.mark.parametrize(("noisy", "asks", "count"), [(1, 0, 3), (1, 0, 1), (0, 1, 3)])
def test_a_break_loses_nothing_of_a_stream_that_goes_on(noisy, asks, count):
    loader, seen = prepared(DataLoader(GoesOn(noisy))), []
    for _ in range(3):
        for batch in itertools.islice(loader, count):
            seen.append(int(batch))
            assert not (asks and loader.is_last)
    assert seen == list(range(3 * count))


def test_a_stream_may_fill_one_buffer_again_and_again():
    class Refills(IterableDataset):
        def __iter__(self):
            buffer = torch.zeros(1)
            return ({"x": buffer.fill_(index)} for index in range(3))

    loader = prepared(DataLoader(Refills(), None))
    assert [(loader.is_last, int(batch["x"])) for batch in loader] == [(0, 0), (0, 1), (1, 2)]
