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
from torch.utils.data import DataLoader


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


def test_another_batch_size_goes_on_from_the_same_sample_and_says_so():
    state, loader = after_three_batches(DataLoader(range(9), 2)), prepared(DataLoader(range(9), 3))
    assert "batch size changed" in loader.check_state(state)[0]
    loader.load_state_dict(state)
    assert listed(loader) == [[6, 7, 8]]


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
    optional = {"counters", "early_looks", "looks_between_epochs"}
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


def test_an_order_that_cannot_be_replayed_is_reported():
    counter = itertools.count()

    class Rotating:
        def __iter__(self):
            turn = next(counter)
            yield from ((index + turn) % 9 for index in range(9))

    loader = prepared(DataLoader(range(9), 2, sampler=Rotating()))
    loader.load_state_dict(after_three_batches(DataLoader(range(9), 2, sampler=Rotating())))
    with pytest.warns(UserWarning, match="does not replay"):
        list(loader)
