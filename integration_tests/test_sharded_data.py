"""Prepared loaders on real ranks, against what one process sees."""

import itertools
import os
import random

import pytest
import torch.distributed as dist
from loader_helpers import (
    IN_PROCESS,
    WITH_WORKERS,
    Augmented,
    Host,
    ReadsAhead,
    Stream,
    check_resume,
    distributed,
    flagged,
    listed,
    prepared,
    restore,
    seed_all,
    snapshot,
)
from torch.utils import data
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.ranks

KINDS = {**IN_PROCESS, **WITH_WORKERS}


def ids(batches):
    return [[row[0] for row in b] if isinstance(b[0], list) else b[:1] for b in batches]


def joined(shards):
    """The ranks' batches in turn, without the fillers."""
    rounds = zip(*(zip(*shard, strict=True) for shard in shards), strict=True)
    return [batch for round_ in rounds for batch, (_, filler) in round_ if not filler]


def one_epoch(kind, seed):
    seed_all(seed)
    loader = prepared(KINDS[kind]())
    batches, flags = flagged(loader)
    if kind in ("shuffled", "drop_last", "sized stream", "subclass"):
        assert len(loader) == len(batches)
    return batches, flags


@pytest.mark.parametrize("nprocs", [2, 3])
def test_ranks_with_different_seeds_share_the_order_of_one_process(nprocs):
    kinds = list(KINDS if nprocs == 2 else IN_PROCESS)
    results = halfstep.launch(
        lambda: [one_epoch(k, int(os.environ["RANK"])) for k in kinds], nprocs
    )
    for kind, shards in zip(kinds, zip(*results, strict=True), strict=True):
        alone, _ = one_epoch(kind, 0)
        assert ids(joined(shards)) == ids(alone), kind
        if kind in WITH_WORKERS or "stream" in kind:
            assert joined(shards) == alone, kind
        for _, flags in shards:
            assert [last for last, _ in flags] == [False] * (-(-len(alone) // nprocs) - 1) + [True]


class Unseedable:
    def __iter__(self):
        while True:
            yield from random.SystemRandom().sample(range(12), 12)


class Numbers(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class ShardsItself(data.IterableDataset):
    def __iter__(self):
        return iter([[0, 1, 2, 3, 4], [5], []][dist.get_rank()])


def gathered(rt, loader):
    return [index for batch in loader for index in rt.gather_for_metrics(batch).tolist()]


def check_metrics():
    rt = halfstep.Runtime(Host(timeout=60))
    for size, batch_size in itertools.product([1, 2, 5, 7, 12], [1, 2, 3]):
        samples = [(index, f"name {index}") for index in range(size)]
        sampler = data.DistributedSampler(samples, shuffle=False)
        for options in ({}, {"sampler": sampler}):
            found = []
            for batch in rt.prepare(DataLoader(samples, batch_size, **options)):
                numbers, names = rt.gather_for_metrics(batch)
                found += zip(numbers.tolist(), names, strict=True)
            assert found == samples
        assert gathered(rt, rt.prepare(DataLoader(Numbers(size), batch_size))) == list(range(size))

    train, evaluation = rt.prepare(DataLoader(range(7)), DataLoader(range(1)))
    seen = []
    for batch in train:
        assert gathered(rt, evaluation) == [0]
        seen += rt.gather_for_metrics(batch.sum()).tolist()
    assert seen == list(range(7))
    with pytest.raises(halfstep.HalfstepError, match="inside the loop"):
        rt.gather_for_metrics(1)


@pytest.mark.parametrize("nprocs", [2, 3])
def test_metrics_see_each_sample_once_and_in_order(nprocs):
    halfstep.launch(check_metrics, nprocs)


def check_samplers():
    rt = halfstep.Runtime(Host(timeout=60))
    seed_all(rt.rank)
    shuffled = rt.prepare(DataLoader(range(200), shuffle=True))
    first, second = gathered(rt, shuffled), gathered(rt, shuffled)
    assert sorted(first) == sorted(second) == list(range(200)) and first != second

    endless = gathered(
        rt, itertools.islice(rt.prepare(DataLoader(range(12), 2, sampler=Unseedable())), 8)
    )
    assert [sorted(endless[at : at + 12]) for at in range(0, 48, 12)] == [list(range(12))] * 4

    sampler = data.DistributedSampler(range(20))
    own = rt.prepare(DataLoader(range(20), 7, sampler=sampler))
    first, second = listed(own), listed(own)
    real = list(sampler)[: 7 - (rt.rank == 2)]
    assert (len(own), second) == (1, [real]) and first != second
    for batch in own:
        assert sorted(rt.gather_for_metrics(batch.repeat(2)).tolist()) == sorted([*range(20)] * 2)

    shares = rt.prepare(DataLoader(ShardsItself(), 2), split=False)
    assert sorted(gathered(rt, shares)) == list(range(6))

    seeds = DataLoader(range(3), num_workers=1, collate_fn=lambda _: data.get_worker_info().seed)
    assert len(set(rt.gather_objects(*rt.prepare(seeds)))) == 3

    with pytest.raises(ValueError, match="length is 3 on rank 0; 4 on rank 1"):
        iter(rt.prepare(DataLoader(range(3 + rt.rank))))
    with pytest.raises(ValueError, match="2 ways, but the job has 3"):
        rt.prepare(DataLoader(range(4), sampler=data.DistributedSampler(range(4), 2, 0)))
    with pytest.raises(ValueError, match="in_order"):
        rt.prepare(DataLoader(range(4), num_workers=1, in_order=False))


def test_any_sampler_is_sharded_once_or_refused_by_name():
    halfstep.launch(check_samplers, 3)


def test_every_rank_resumes_exactly():
    def check():
        seed_all(int(os.environ["RANK"]))
        for kind in ("generator", "lazy sampler", "stream", "bookmarked"):
            check_resume(IN_PROCESS[kind], ReadsAhead(timeout=60), epochs=2)
        check_resume(lambda: distributed(9), epochs=2)
        check_resume(WITH_WORKERS["persistent"], points=[4], epochs=2)

    halfstep.launch(check, 2)


def test_the_first_ranks_state_goes_on_at_another_world_size():
    makers = [
        lambda: DataLoader(Augmented(15), 2, shuffle=True),
        lambda: DataLoader(Stream(15), 2),
        lambda: distributed(16),
    ]

    def begin(make):
        loader = prepared(make())
        batches = iter(loader)
        return listed(itertools.islice(batches, 2)), snapshot(loader)

    def finish(make, saved):
        loader = prepared(make())
        restore(loader, saved)
        return flagged(loader)

    halves = halfstep.launch(lambda: [begin(make) for make in makers], 2)
    states = [saved for _, saved in halves[0]]
    on_three = halfstep.launch(lambda: list(map(finish, makers, states)), 3)
    for index, make in enumerate(makers):
        rest, _ = finish(make, states[index])
        everything = [*halves[0][index][0], *halves[1][index][0], *rest]
        assert sorted(itertools.chain(*ids(everything))) == list(
            range(len(make().sampler) if index == 2 else 15)
        )
        on_ranks = ids(joined([rank[index] for rank in on_three]))
        if index < 2:
            assert on_ranks == ids(rest)
        assert sorted(itertools.chain(*on_ranks)) == sorted(itertools.chain(*ids(rest)))
