"""Datasets and samplers that draw random numbers in every way, and a loop that can be resumed."""

import itertools
import json
import random

import numpy
import torch
from torch.utils import data

from halfstep._data.loader import PreparedLoader
from halfstep._tree import map_tensors
from halfstep.backends import EagerBackend


class Host(EagerBackend):
    name = "host"
    device_type = "cpu"


class ReadsAhead(Host):
    def prefetch(self, batches, move):
        waiting = [move(batch) for batch in itertools.islice(batches, 2)]
        while waiting:
            yield waiting.pop(0)
            waiting += [move(batch) for batch in itertools.islice(batches, 1)]


def prepared(loader, backend=None, split=None):
    return PreparedLoader(loader, backend or Host(), split=split)


def flagged(loader):
    """An epoch's batches, and whether each was the last and a filler."""
    seen = [(batch.tolist(), (loader.is_last, loader.is_filler)) for batch in loader]
    return [batch for batch, _ in seen], [flags for _, flags in seen]


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def noise():
    return torch.rand(()).item() + random.random() + numpy.random.randn()


def listed(loader):
    return [batch.tolist() for batch in loader]


class Augmented(data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, noise()], dtype=torch.float64)


class Stream(data.IterableDataset):
    """Shuffles as it goes, augments, and splits itself between workers."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker = data.get_worker_info()
        left = list(range(self.size))[
            slice(worker.id, None, worker.num_workers) if worker else slice(None)
        ]
        while left:
            yield torch.tensor(
                [left.pop(random.randrange(len(left))), noise()], dtype=torch.float64
            )


class SizedStream(Stream):
    def __len__(self):
        return self.size


class Bookmarked(data.IterableDataset):
    """Knows its own position, and counts what it reads."""

    def __init__(self, size):
        self.size, self.position, self.laps, self.reads = size, 0, 0, 0

    def __iter__(self):
        while self.position < self.size:
            self.position += 1
            self.reads += 1
            yield torch.tensor([self.position - 1, self.laps + noise()], dtype=torch.float64)
        self.position, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"position": self.position, "laps": self.laps}

    def load_state_dict(self, state):
        self.position, self.laps = state["position"], state["laps"]


class LazySampler:
    """Draws for each index, and has no length."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        left = list(range(self.size))
        while left:
            yield left.pop(numpy.random.randint(len(left)))


class EagerBatches:
    """A batch sampler with its own generator, which draws as soon as `iter` is called."""

    def __init__(self, size):
        self.size, self.generator = size, numpy.random.default_rng(3)

    def __iter__(self):
        order = torch.randperm(self.size).numpy()[self.generator.permutation(self.size)].tolist()
        return iter([order[:1], order[1:4], order[4:6], order[6:]])


class CountsEpochs:
    def __init__(self, size):
        self.size, self.turn = size, 0

    def __iter__(self):
        yield from ((index + self.turn) % self.size for index in range(self.size))
        self.turn += 1


class ShufflesInPlace:
    def __init__(self, size):
        self.order, self.turn = list(range(size)), numpy.arange(size)
        self.buckets = {odd: list(range(odd, size, 2)) for odd in (0, 1)}

    def __iter__(self):
        for each in self.order, *self.buckets.values():
            random.shuffle(each)
        numpy.random.shuffle(self.turn)
        joined = [*self.buckets[0], *self.buckets[1]]
        return iter([joined[self.order[at]] for at in self.turn])


class ShuffledFiles(data.IterableDataset):
    def __init__(self, size):
        self.files = [str(index) for index in range(size)]

    def __iter__(self):
        random.shuffle(self.files)
        return (torch.tensor([int(name), noise()]) for name in self.files)


class Doubling(data.DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


def own_generator():
    return torch.Generator().manual_seed(5)


def distributed(size, **options):
    rank, ranks = Host().collectives.rank, Host().collectives.world_size
    sampler = data.DistributedSampler(range(size), ranks, rank, **options)
    return data.DataLoader(Augmented(size), 2, sampler=sampler)


IN_PROCESS = {
    "shuffled": lambda: data.DataLoader(Augmented(9), 2, shuffle=True),
    "drop_last": lambda: data.DataLoader(Augmented(9), 2, shuffle=True, drop_last=True),
    "generator": lambda: data.DataLoader(Augmented(9), 2, shuffle=True, generator=own_generator()),
    "unbatched": lambda: data.DataLoader(Augmented(4), None, shuffle=True),
    "lazy sampler": lambda: data.DataLoader(range(9), 2, sampler=LazySampler(9)),
    "batch sampler": lambda: data.DataLoader(Augmented(9), batch_sampler=EagerBatches(9)),
    "counting": lambda: data.DataLoader(range(9), 2, sampler=CountsEpochs(9)),
    "in place": lambda: data.DataLoader(range(9), 2, sampler=ShufflesInPlace(9)),
    "stream of files": lambda: data.DataLoader(ShuffledFiles(9), 2),
    "stream": lambda: data.DataLoader(Stream(9), 2),
    "sized stream": lambda: data.DataLoader(SizedStream(8), 2, drop_last=True),
    "bookmarked": lambda: data.DataLoader(Bookmarked(9), 2),
    "subclass": lambda: Doubling(Augmented(9), 2, shuffle=True),
}
WITH_WORKERS = {
    "weighted": lambda: data.DataLoader(
        Augmented(9), 2, sampler=data.WeightedRandomSampler(range(1, 10), 9), num_workers=2
    ),
    "batch sampler in workers": lambda: data.DataLoader(
        Augmented(9), batch_sampler=EagerBatches(9), num_workers=2
    ),
    "workers": lambda: data.DataLoader(Augmented(9), 2, shuffle=True, num_workers=2),
    "persistent": lambda: data.DataLoader(
        Augmented(9), 2, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "stream workers": lambda: data.DataLoader(Stream(9), 2, num_workers=2),
    "persistent stream": lambda: data.DataLoader(
        Stream(9), 2, num_workers=2, persistent_workers=True
    ),
}


def through_json(state):
    """The state as a file would give it back. It fails on all but tensors and plain values."""
    text = json.dumps(map_tensors(lambda t: {"tensor": [t.tolist(), str(t.dtype)[6:]]}, state))

    def revive(entry):
        if set(entry) != {"tensor"}:
            return entry
        return torch.tensor(entry["tensor"][0], dtype=getattr(torch, entry["tensor"][1]))

    return json.loads(text, object_hook=revive)


def snapshot(loader):
    generators = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    return through_json(loader.state_dict()), generators


def restore(loader, saved):
    state, (from_torch, from_python, from_numpy) = saved
    loader.load_state_dict(state)
    torch.set_rng_state(from_torch)
    random.setstate(from_python)
    numpy.random.set_state(from_numpy)


def train(loader, epochs=3):
    """All that a loop with dropout sees, and a snapshot after each event."""
    events, snapshots = [], []
    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            events.append((epoch, batch.tolist(), loader.is_last, loader.is_filler, noise()))
            snapshots.append(snapshot(loader))
        events.append((epoch, "ended", noise()))
        snapshots.append(snapshot(loader))
    return events, snapshots


def check_resume(make, backend=None, points=None, epochs=3, split=None):
    events, snapshots = train(prepared(make(), backend, split), epochs)
    for point in points or range(len(events)):
        seed_all(1000 + point)
        loader = prepared(make(), backend, split)
        restore(loader, snapshots[point])
        assert train(loader, epochs)[0] == events[point + 1 :], f"resumed after event {point}"


class Corrupt(data.Dataset):
    def __init__(self, size, bad):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"sample {index} is corrupt")
        return index


class CorruptStream(data.IterableDataset):
    """Its iterator is no generator, and so outlives an error."""

    def __init__(self, size, bad):
        self.samples = Corrupt(size, bad)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def forgiving(loader, errors):
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except OSError as error:
            errors.append(str(error).split()[-3])
        except StopIteration:
            return
