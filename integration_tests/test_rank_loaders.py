"""Loaders on two ranks: data that is split already, random lengths, and samples that raise."""

import functools
import itertools
import random
import tempfile

import pytest
import resumed_loops
import torch
from loader_helpers import (
    Augmented,
    Bookmarked,
    Corrupt,
    CorruptStream,
    ReadsAhead,
    Stream,
    check_resume,
    forgiving,
    prepared,
    seed_all,
)
from loops import assert_same_update, batches, micro_step, mlp, plain_updates
from loops import prepared as prepared_job
from scenario_runs import fail_on_warnings, launched, require_success
from torch.utils import data
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.ranks

LAYOUTS = {"ddp": {}, "shard": {"shard": True}}


def gathered(rt, loader, values=lambda batch: batch):
    return [int(each) for batch in loader for each in rt.gather_for_metrics(values(batch))]


class Listed(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Batch:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = torch.tensor(values)


class Turns:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(random.sample(self.indices, len(self.indices)))


class Unseedable(Turns):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.indices, len(self.indices)))


def split_loaders(rank, size=8):
    mine = list(range(rank, size, 2))
    return {
        "subset": DataLoader(data.Subset(range(size), mine)),
        "slice": DataLoader(mine, 2, shuffle=True),
        "slice in workers": DataLoader(mine, 2, num_workers=1),
        "sampler": DataLoader(range(size), sampler=data.SubsetRandomSampler(mine)),
        "own sampler": DataLoader(range(size), 2, sampler=Turns(mine)),
        "stream": DataLoader(Listed(mine), 2, collate_fn=Batch),
    }


def values_of(batch):
    return batch.values if isinstance(batch, Batch) else batch


class OwnNoise:
    """Its transform has a generator that nothing can seed."""

    def __init__(self, items):
        self.items, self.transform = items, lambda item: item + random.SystemRandom().random() / 2

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index])


def data_that_is_split_already_is_refused():
    rt = halfstep.Runtime("cpu-bf16")
    for plain in (
        *split_loaders(rt.rank).values(),
        *(split_loaders(rt.rank, 9)[name] for name in ("subset", "sampler")),
        split_loaders(rt.rank, 10_000)["sampler"],
        DataLoader(OwnNoise(list(range(rt.rank, 8, 2)))),
    ):
        with pytest.raises(ValueError, match="split=False"):
            next(iter(rt.prepare(plain)))
    assert len(list(rt.prepare(split_loaders(rt.rank)["subset"], split=True))) == 2


def whole_data_is_taken_however_random_it_is():
    rt = halfstep.Runtime("cpu-bf16")
    seed_all(rt.rank)
    noisy = DataLoader(range(8), collate_fn=lambda row: (row, random.SystemRandom().random()))
    assert gathered(rt, rt.prepare(noisy), lambda batch: batch[0]) == list(range(8))
    assert gathered(rt, rt.prepare(DataLoader(OwnNoise(list(range(8)))))) == list(range(8))
    augmented = rt.prepare(DataLoader(Augmented(8), shuffle=True))
    assert sorted(gathered(rt, augmented, lambda batch: batch[:, 0])) == list(range(8))
    unseedable = rt.prepare(DataLoader(range(8), sampler=Unseedable(range(8))))
    assert sorted(gathered(rt, unseedable)) == list(range(8))


def declared_shares_give_each_sample_once():
    rt = halfstep.Runtime("cpu-bf16")
    for size in (1, 8, 9):
        for name in ("subset", "slice in workers", "own sampler", "stream"):
            mine = list(range(rt.rank, size, 2))
            loader = rt.prepare(
                split_loaders(rt.rank, size)[name] if mine else empty(name), split=False
            )
            assert sorted(gathered(rt, loader, values_of)) == list(range(size)), name


def empty(name):
    return DataLoader(Listed([]) if name == "stream" else [], num_workers=int("workers" in name))


def hugging_face_splits():
    datasets, rt = pytest.importorskip("datasets"), halfstep.Runtime("cpu-bf16")
    from datasets.distributed import split_dataset_by_node

    def loaders(size):
        whole = datasets.Dataset.from_dict({"x": range(size)})
        for each in whole, whole.to_iterable_dataset(2).shuffle(seed=0, buffer_size=3):
            yield DataLoader(split_dataset_by_node(each, rt.rank, 2), 2)

    for plain in loaders(8):
        with pytest.raises(ValueError, match="split=False"):
            list(rt.prepare(plain))
    for plain in loaders(9):
        loader = rt.prepare(plain, split=False)
        assert sorted(gathered(rt, loader, lambda batch: batch["x"])) == list(range(9))


def unequal_shares_make_exact_updates(options):
    shares = batches(2, 4, 3, 5, 2), batches(6, 3, seed=2)
    rounds = [[each for each in pair if each] for pair in itertools.zip_longest(*shares)]
    windows = [[*itertools.chain(*rounds[at : at + 2])] for at in range(0, 5, 2)]
    for kind in list, Listed:
        rt, model, optimizer = prepared_job(mlp(), accumulate=2, **options)
        loader, flags = rt.prepare(DataLoader(kind(shares[rt.rank]), None), split=False), []
        assert kind is Listed or len(loader) == 5
        for batch in loader:
            flags.append((loader.is_last, loader.is_filler))
            micro_step(rt, model, optimizer, batch)
        assert flags == [(at == 4, at >= len(shares[rt.rank])) for at in range(5)]
        assert_same_update(mlp(), model, plain_updates(mlp(), windows))


def unequal_shares_resume():
    backend = ReadsAhead()
    size = (9, 3)[backend.collectives.rank]
    seed_all(size)
    for make in (
        lambda: DataLoader(Augmented(size), 2, shuffle=True),
        lambda: DataLoader(Stream(size), 2),
    ):
        check_resume(make, backend, epochs=2, split=False)
    check_resume(lambda: DataLoader(Bookmarked(size), 2), backend, range(2), epochs=2, split=False)


def a_share_cannot_go_on_as_part_of_a_whole():
    first, second = (prepared(DataLoader(range(9)), split=split) for split in (False, None))
    next(drawn := iter(first))
    with pytest.raises(ValueError, match="split=False was removed"):
        second.load_state_dict(state := first.state_dict())
    state["setup"]["world_size"] = 3
    with pytest.raises(ValueError, match="world_size was 3"):
        first.load_state_dict(state)
    drawn.close()


def programs_resume(options):
    rt = halfstep.Runtime("cpu-bf16")
    for run, settings in (
        (resumed_loops.plain, {"sizes": (3 - rt.rank * 2, 1), "split": False}),
        (resumed_loops.zipped, {"sizes": (5, 9)}),
        (resumed_loops.listed_each_epoch, {"sizes": (5, 1)}),
        (resumed_loops.look_first, {"sizes": (5, 1)}),
    ):
        with tempfile.TemporaryDirectory() as own:
            folder = rt.broadcast(own)
            resumed_loops.check_program(run, folder, slice(1, 4), **settings, **options)
            rt.barrier()


class RandomBatches:
    """It has to draw its batches to count them."""

    def __iter__(self):
        left = random.sample(range(40), 40)
        while left:
            size = random.randint(1, 9)
            yield left[:size]
            left = left[size:]

    def __len__(self):
        return sum(1 for _ in self)


def a_samplers_length_may_be_random():
    rt = halfstep.Runtime("cpu-bf16")
    seed_all(rt.rank)
    drawn_once = list(iter(RandomBatches())) if rt.rank else [[index] for index in range(40)]
    for sampler in RandomBatches(), drawn_once:
        loader = rt.prepare(DataLoader(range(40), batch_sampler=sampler))
        for _ in range(2):
            assert sorted(gathered(rt, loader)) == list(range(40))
    assert len(loader) == 20
    assert len(rt.prepare(DataLoader(range(40), batch_sampler=drawn_once))) == 20
    check_resume(lambda: DataLoader(range(40), batch_sampler=RandomBatches()), None, [1, 6], 2)


def the_ranks_stay_in_step_when_a_sample_raises():
    rt = halfstep.Runtime("cpu-bf16")
    for kind, (bad, workers), split in itertools.product(
        [Corrupt, CorruptStream], [({0, 1}, 0), ({3, 4}, 0), ({6}, 0), ({1, 6}, 1)], [None, False]
    ):
        errors, copies = [], 2 if split is False else 1
        loader = rt.prepare(DataLoader(kind(7, bad), num_workers=workers), split=split)
        good = [index for index in range(7) if index not in bad]
        assert gathered(rt, forgiving(loader, errors)) == sorted(good * copies)
        assert {int(index) for index in rt.gather(errors)} == bad


def a_batch_that_failed_is_left_out_of_its_window(options):
    rt, model, optimizer = prepared_job(mlp(), accumulate=2, **options)
    whole = batches(2, 4, 3, 5, 2, 6, 3)
    loader = rt.prepare(DataLoader(Corrupt(7, {1, 4}), None, collate_fn=whole.__getitem__))
    for batch in forgiving(loader, []):
        micro_step(rt, model, optimizer, batch)
    windows = [[whole[0], *whole[2:4]], whole[5:]]
    assert_same_update(mlp(), model, plain_updates(mlp(), windows))


def ranks_that_are_seeded_alike_draw_other_noise_for_each_sample():
    rt = halfstep.Runtime("cpu-bf16")
    rt.seed(0)
    loader = rt.prepare(DataLoader(Augmented(8), 2))
    rows = [row for _ in range(2) for batch in loader for row in rt.gather_for_metrics(batch)]
    assert len({float(noise) for _, noise in rows}) == 16
    assert len(set(rt.gather_objects(random.random()))) == 1


def a_distributed_samplers_padding_never_trains(options):
    for size, batch_size in (3, 2), (5, 2), (7, 1), (9, 3):
        rt, model, optimizer = prepared_job(mlp(), accumulate=9, **options)
        whole = batches(size)
        samples = data.TensorDataset(*whole[0])
        sampler = data.DistributedSampler(samples)
        for batch in rt.prepare(DataLoader(samples, batch_size, sampler=sampler)):
            micro_step(rt, model, optimizer, batch)
        assert_same_update(mlp(), model, plain_updates(mlp(), [whole]))


def a_distributed_sampler_goes_on_with_another_batch_size():
    rt, seen, state = halfstep.Runtime("cpu-bf16"), [], None
    for size, count in (3, 1), (2, 2), (5, None):
        loader = rt.prepare(DataLoader(range(25), size, sampler=data.DistributedSampler(range(25))))
        if state:
            loader.load_state_dict(state)
        seen += gathered(rt, itertools.islice(drawn := iter(loader), count))
        state = loader.state_dict()
        drawn.close()
    assert seen == list(data.DistributedSampler(range(25), 1, 0))


def metrics_follow_the_batch_and_not_the_loader():
    rt = halfstep.Runtime("cpu-bf16")
    model, loader = rt.prepare(torch.nn.Flatten(0), DataLoader(torch.arange(5.0)))
    ahead = (one for one, _ in itertools.pairwise(itertools.chain(loader, [None])))
    for drawn in ahead, list(loader):
        assert gathered(rt, drawn, lambda batch: model(batch) * 1) == list(range(5))


def metrics_after_a_loop_with_fillers_are_refused():
    rt = halfstep.Runtime("cpu-bf16")
    outer, uneven, even = rt.prepare(*(DataLoader(range(size)) for size in (2, 3, 4)))
    assert sorted(rt.gather_for_metrics(torch.cat(list(even))).tolist()) == list(range(4))
    for _ in itertools.chain(outer, [None]):
        with pytest.raises(halfstep.HalfstepError, match="inside the loop"):
            rt.gather_for_metrics(torch.cat(list(uneven)))


def a_list_of_tensors_is_fields_at_any_batch_size():
    rt = halfstep.Runtime("cpu-bf16")
    for size in 1, 2, 3:
        for x in rt.prepare(DataLoader(torch.ones(2 * size), size)):
            loss, accuracy = rt.gather_for_metrics([x.mean() + rt.rank, x.mean() / 2])
            assert (loss.tolist(), accuracy.tolist()) == ([1, 2], [0.5, 0.5])
    for x in rt.prepare(DataLoader(range(4), 2)):
        with pytest.raises(ValueError, match="a dict or a tuple of its own"):
            rt.gather_for_metrics([torch.zeros(count, 4) for count in x.tolist()])


SCENARIOS = {
    **{
        scenario.__name__: scenario
        for scenario in (
            data_that_is_split_already_is_refused,
            whole_data_is_taken_however_random_it_is,
            declared_shares_give_each_sample_once,
            hugging_face_splits,
            unequal_shares_resume,
            a_share_cannot_go_on_as_part_of_a_whole,
            a_samplers_length_may_be_random,
            ranks_that_are_seeded_alike_draw_other_noise_for_each_sample,
            a_distributed_sampler_goes_on_with_another_batch_size,
            metrics_follow_the_batch_and_not_the_loader,
            metrics_after_a_loop_with_fillers_are_refused,
            a_list_of_tensors_is_fields_at_any_batch_size,
            the_ranks_stay_in_step_when_a_sample_raises,
        )
    },
    **{
        f"{scenario.__name__}-{layout}": functools.partial(scenario, options)
        for scenario in (
            unequal_shares_make_exact_updates,
            a_distributed_samplers_padding_never_trains,
            programs_resume,
            a_batch_that_failed_is_left_out_of_its_window,
        )
        for layout, options in LAYOUTS.items()
    },
}


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, request.module, 2, fail_on_warnings)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
