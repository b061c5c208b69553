import copy
import dataclasses
import itertools
import os
import pickle

import pytest
import torch
from loader_helpers import (
    IN_PROCESS,
    WITH_WORKERS,
    Augmented,
    Host,
    LazySampler,
    Stream,
    flagged,
    listed,
    noise,
    prepared,
    seed_all,
)
from torch.utils import data
from torch.utils.data import DataLoader

import halfstep


def two_epochs(loader):
    seed_all(0)
    return listed(loader), listed(loader), noise()


@pytest.mark.parametrize("kind", [*IN_PROCESS, "stream workers"])
def test_batches_and_random_numbers_are_those_of_the_plain_loader(kind):
    make = {**IN_PROCESS, **WITH_WORKERS}[kind]
    assert two_epochs(prepared(make())) == two_epochs(make())


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_keep_the_plain_order(persistent):
    loader = DataLoader(range(9), 2, shuffle=True, num_workers=1, persistent_workers=persistent)
    assert two_epochs(prepared(loader)) == two_epochs(loader)


@pytest.mark.parametrize("kind", ["weighted", "batch sampler in workers"])
def test_workers_keep_the_order_of_weighted_and_batch_samplers(kind):
    def indices(loader):
        seed_all(0)
        return [batch[:, 0].tolist() for _ in range(2) for batch in loader]

    assert indices(prepared(WITH_WORKERS[kind]())) == indices(WITH_WORKERS[kind]())


def test_two_zipped_loaders_and_dropout_interleave_as_plain_ones_do():
    def loop(wrap):
        seed_all(0)
        first, second = (wrap(IN_PROCESS["shuffled"]()) for _ in range(2))
        return [(a.tolist(), b.tolist(), noise()) for a, b in zip(first, second, strict=True)]

    assert loop(prepared) == loop(lambda loader: loader)


@pytest.mark.parametrize("kind", IN_PROCESS)
def test_only_the_last_batch_is_flagged(kind):
    loader = prepared(IN_PROCESS[kind]())
    _, flags = flagged(loader)
    assert flags == [(False, False)] * (len(flags) - 1) + [(True, False)]
    assert loader.epoch == 1


def test_an_empty_loader_ends_its_pass():
    loader = prepared(DataLoader([], 2))
    assert (list(loader), loader.epoch) == ([], 1)


def test_a_peek_is_not_an_epoch_but_a_broken_off_pass_is():
    loader = prepared(DataLoader(range(9), 2))
    next(iter(loader))
    assert [loader.epoch for _ in itertools.islice(loader, 2)] == [0, 0]
    assert [loader.epoch for _ in itertools.islice(loader, 2)] == [1, 1]


def test_an_endless_random_stream_gives_new_numbers_in_every_pass():
    class Endless(data.IterableDataset):
        def __iter__(self):
            while True:
                yield torch.randint(2**40, ())

    loader, seen = prepared(DataLoader(Endless(), None)), []
    for _ in range(3):
        seen += [int(batch) for batch in itertools.islice(loader, 20)]
        torch.rand(1)
    assert len(set(seen)) == 60


def test_a_sampler_is_read_only_one_batch_ahead():
    drawn = []
    sampler = (drawn.append(index) or index for index in itertools.count())
    batches = iter(prepared(DataLoader(range(999), 2, sampler=sampler)))
    for _ in range(10):
        next(batches)
    assert len(drawn) == 22


def test_batches_move_whole_and_keep_their_dtypes():
    @dataclasses.dataclass
    class Pair:
        image: torch.Tensor
        name: str

    class Graph:
        def to(self, device):
            return f"graph on {device}"

    class Meta(Host):
        device_type = "meta"

    batch = {
        "pair": Pair(torch.zeros(1, dtype=torch.float64), "a"),
        "rest": [torch.tensor(1), Graph()],
    }
    (moved,) = prepared(DataLoader([0], collate_fn=lambda _: batch), Meta())
    assert (moved["pair"].image.device.type, moved["pair"].image.dtype) == ("meta", torch.float64)
    assert (moved["pair"].name, moved["rest"][1]) == ("a", "graph on meta")
    assert moved["rest"][0].is_meta
    assert not batch["pair"].image.is_meta


def test_it_has_the_loaders_attributes_and_leaves_the_loader_alone():
    plain = DataLoader(range(9), 2, shuffle=True)
    plain.note = "mine"
    before = dict(vars(plain))
    loader = prepared(plain)
    assert isinstance(loader, DataLoader)
    assert (len(loader), loader.batch_size, loader.note) == (5, 2, "mine")
    assert loader.sampler is plain.sampler and loader.dataset is plain.dataset
    loader.collate_fn = len
    assert list(loader) == [2, 2, 2, 2, 1]
    assert vars(plain) == before
    with pytest.raises(TypeError):
        len(prepared(DataLoader(Stream(3))))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_the_same_batch(clone):
    loader = prepared(DataLoader(range(9), 2, shuffle=True))
    batches = iter(loader)
    next(batches)
    assert listed(clone(loader)) == listed(batches)


def test_a_pickled_loader_leaves_the_model_out():
    rt, model = halfstep.Runtime("cpu-bf16"), torch.nn.Linear(1, 100_000)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = rt.prepare(model, optimizer, DataLoader(torch.ones(3, 1)))
    for batch in loader:
        rt.backward(model(batch).mean())
        assert len(pickle.dumps(loader)) < model.weight.nbytes / 2


def test_split_is_checked_and_changes_nothing_in_one_process():
    rt, plain = halfstep.Runtime("cpu-bf16"), DataLoader(range(5), 2)
    with pytest.raises(TypeError, match="split must be True or False"):
        rt.prepare(plain, split="no")
    with pytest.raises(ValueError, match="split is an option for loaders"):
        rt.prepare(torch.nn.Linear(1, 1), split=False)
    loader = rt.prepare(plain, split=False)
    assert (len(loader), listed(loader)) == (3, listed(plain))
    assert rt.prepare(plain) is loader
    with pytest.raises(ValueError, match="already prepared"):
        rt.prepare(plain, split=True)


def test_set_epoch_is_called_unless_the_user_has():
    sampler = data.DistributedSampler(range(4), num_replicas=1, rank=0)
    loader = prepared(DataLoader(range(4), 4, sampler=sampler))
    assert [sampler.epoch for _ in range(2) for _ in loader] == [0, 1]
    sampler.set_epoch(40)
    assert [sampler.epoch for _ in loader] == [40]
    loader.set_epoch(7)
    assert [sampler.epoch for _ in loader] == [7]
    with pytest.raises(ValueError, match="whole number"):
        loader.set_epoch(-1)


class Observant(Augmented):
    epoch, greeted = 0, False

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.tensor([os.getpid(), self.greeted, self.epoch])


def greet(worker):
    data.get_worker_info().dataset.greeted = True


def test_persistent_workers_persist_and_hear_the_epoch():
    plain = DataLoader(Observant(1), num_workers=1, persistent_workers=True, worker_init_fn=greet)
    loader = prepared(plain)
    [[[pid, *first]]], [[[same_pid, *second]]] = listed(loader), listed(loader)
    assert pid == same_pid != os.getpid()
    assert (first, second) == ([1, 0], [1, 1])
    assert plain._iterator is None


@pytest.mark.parametrize("kind", ["workers", "persistent", "persistent stream"])
def test_workers_never_repeat_their_augmentation(kind):
    loader = prepared(WITH_WORKERS[kind]())
    assert len({row[1] for _ in range(2) for batch in listed(loader) for row in batch}) == 18


def test_metrics_in_one_process_are_the_values_themselves():
    rt = halfstep.Runtime(Host())
    loader = rt.prepare(DataLoader(range(5), 2, sampler=LazySampler(5)))
    for batch in loader:
        gathered = rt.gather_for_metrics({"ids": batch, "names": ["a"] * len(batch)})
        assert torch.equal(gathered["ids"], batch)
        assert gathered["names"] == ["a"] * len(batch)
