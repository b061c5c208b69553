import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_helpers import (
    IN_PROCESS,
    WITH_WORKERS,
    Augmented,
    Bookmarked,
    ReadsAhead,
    Stream,
    check_resume,
    distributed,
    listed,
    noise,
    prepared,
    restore,
    seed_all,
    snapshot,
    train,
)
from torch import tensor
from torch.utils.data import DataLoader

from halfstep import CheckpointError, HalfstepError


@pytest.mark.parametrize("kind", IN_PROCESS)
def test_a_resumed_loop_is_identical_from_every_point(kind):
    check_resume(IN_PROCESS[kind], epochs=2)


@pytest.mark.parametrize("kind", ["shuffled", "stream", "bookmarked"])
def test_a_backend_that_reads_ahead_does_not_move_the_saved_place(kind):
    check_resume(IN_PROCESS[kind], ReadsAhead(), epochs=2)


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_augmentation_in_workers_resumes(kind):
    check_resume(WITH_WORKERS[kind], points=(2, 8), epochs=2)


def test_a_sampler_with_set_epoch_resumes():
    check_resume(lambda: distributed(5), epochs=2)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.sampled_from([Augmented, Stream]), st.integers(1, 9), st.integers(1, 4), st.data())
def test_a_state_taken_after_a_resume_resumes_too(kind, size, batch_size, data):
    def make():
        return prepared(DataLoader(kind(size), batch_size, shuffle=kind is Augmented or None))

    events, snapshots = train(make(), 2)
    for _ in range(2):
        point = data.draw(st.integers(0, max(0, len(events) - 2)))
        loader, second = make(), make()
        restore(loader, snapshots[point])
        restore(second, snapshot(loader))
        expected = events[point + 1 :]
        events, snapshots = train(second, 2)
        assert events == expected
        if not events:
            break


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_state_taken_after_break_goes_on_in_that_epoch(kind):
    seed_all(0)
    events, _ = train(prepared(IN_PROCESS[kind]()), 2)
    seed_all(0)
    first, second = prepared(IN_PROCESS[kind]()), prepared(IN_PROCESS[kind]())
    for index, _ in enumerate(first):
        noise()
        if index == 2:
            break
    restore(second, snapshot(first))
    assert train(second, 2)[0] == events[3:]


def test_a_peek_or_a_short_evaluation_starts_afresh():
    first, second = (prepared(DataLoader(range(9), 2)) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert len(listed(second)) == 5
    with torch.no_grad():
        list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert len(listed(second)) == 5


def after_three_batches(plain):
    loader = prepared(plain)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    return loader.state_dict()


def test_skipped_batches_are_not_loaded():
    loaded = []
    loader = prepared(DataLoader(range(9), 2, collate_fn=loaded.extend))
    loader.load_state_dict(after_three_batches(DataLoader(range(9), 2)))
    list(loader)
    assert loaded == [6, 7, 8]

    loader = prepared(DataLoader(Bookmarked(9), 2))
    loader.load_state_dict(after_three_batches(DataLoader(Bookmarked(9), 2)))
    list(loader)
    assert loader.dataset.reads == 3


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 3)), min_size=1, max_size=3))
def test_other_batch_sizes_go_on_from_the_same_sample(legs):
    seed_all(0)
    order, seen, state = (
        listed(DataLoader(range(70), None, shuffle=True, collate_fn=tensor)),
        [],
        None,
    )
    seed_all(0)
    for size, count in [*legs, (4, None)]:
        loader = prepared(DataLoader(range(70), size, shuffle=True))
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        seen += itertools.chain(*listed(itertools.islice(batches, count)))
        state = loader.state_dict()
    assert seen == order


def test_a_stream_goes_on_with_another_batch_size_only_from_a_whole_batch():
    state = after_three_batches(DataLoader(Stream(9), 2))
    loader = prepared(DataLoader(Stream(9), 3))
    loader.load_state_dict(state)
    assert [len(batch) for batch in loader] == [3]
    with pytest.raises(ValueError, match="batch_size was 2 and is 4"):
        prepared(DataLoader(Stream(9), 4)).load_state_dict(state)
    with pytest.raises(ValueError, match="workers was 0 and is 2"):
        prepared(DataLoader(Stream(9), 2, num_workers=2)).load_state_dict(state)


def test_a_place_among_batches_that_come_in_any_order_is_not_saved():
    loader = prepared(DataLoader(range(9), 2, num_workers=1, in_order=False))
    for _ in loader:
        if not loader.is_last:
            with pytest.raises(CheckpointError, match="in_order"):
                loader.state_dict()
    assert loader.state_dict()["epoch"] == 1


def test_a_state_that_cannot_fit_is_refused_and_changes_nothing():
    state, loader = after_three_batches(DataLoader(range(9), 2)), prepared(DataLoader(range(4), 2))
    with pytest.raises(ValueError, match="samples was 9 and is 4"):
        loader.load_state_dict(state)
    seeded = prepared(DataLoader(range(9), 2, generator=torch.Generator()))
    with pytest.raises(ValueError, match="other random generators"):
        seeded.load_state_dict(state)
    assert listed(loader) == [[0, 1], [2, 3]]


def test_a_damaged_state_is_refused():
    state, loader = after_three_batches(DataLoader(range(9), 2)), prepared(DataLoader(range(9), 2))
    before = torch.get_rng_state()
    garbage = [[torch.zeros(3, dtype=torch.uint8)] * 3]
    optional = {"counters", "orders", "offset", "early_looks", "looks_between_epochs"}
    optional |= {"drawn", "start_state", "with_gradients"}
    damaged = [{key: state[key] for key in state if key != lost} for lost in set(state) - optional]
    damaged += [
        {**state, "pass": {key: value for key, value in state["pass"].items() if key != lost}}
        for lost in set(state["pass"]) - optional
    ]
    damaged += [{**state, "epoch": -1}, {**state, "pass": {**state["pass"], "starts": garbage}}]
    for candidate in damaged:
        with pytest.raises(ValueError, match="not the state of a prepared loader"):
            loader.check_state(candidate)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_order_that_cannot_be_replayed_is_refused():
    counter = itertools.count()

    class Rotating:
        def __iter__(self):
            turn = next(counter)
            yield from ((index + turn) % 9 for index in range(9))

    loader = prepared(DataLoader(range(9), 2, sampler=Rotating()))
    loader.load_state_dict(after_three_batches(DataLoader(range(9), 2, sampler=Rotating())))
    with pytest.raises(HalfstepError, match="set_epoch"):
        next(iter(loader))
    loader.set_epoch(loader.epoch + 1)
    assert len(list(loader)) == 5
