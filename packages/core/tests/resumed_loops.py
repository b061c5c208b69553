"""Whole training programs, each of which must go on from every one of its checkpoints."""

import itertools

import torch
from loader_helpers import CountsEpochs, LazySampler, ShufflesInPlace
from loops import weights
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import halfstep

EPOCHS = 3


def rows(count):
    return torch.arange(float(count))[:, None]


LOADERS = {
    "shuffled": lambda size: DataLoader(rows(size), shuffle=True),
    "generator": lambda size: DataLoader(rows(size), shuffle=True, generator=torch.Generator()),
    "lazy": lambda size: DataLoader(rows(size), sampler=LazySampler(size)),
    "counting": lambda size: DataLoader(rows(size), sampler=CountsEpochs(size)),
    "in place": lambda size: DataLoader(rows(size), sampler=ShufflesInPlace(size)),
    "set_epoch": lambda size: DataLoader(rows(size), sampler=DistributedSampler(rows(size), 1, 0)),
    "persistent": lambda size: DataLoader(
        rows(size), shuffle=True, num_workers=1, persistent_workers=True
    ),
}


class Program:
    """It has dropout, shuffles, and windows that do not fit its epochs."""

    def __init__(self, seed, kind="shuffled", sizes=(3, 3), split=None, **options):
        self.rt = rt = halfstep.Runtime("cpu-bf16", precision="fp32", accumulate=2, **options)
        rt.seed(seed, per_rank=True)
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.3), nn.Linear(4, 1))
        self.model, self.optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        self.loader, self.second = rt.prepare(*map(LOADERS[kind], sizes), split=split)
        self.seen, self.saved, self.folder = [], [], None

    def epochs(self):
        for epoch in range(self.loader.epoch, EPOCHS):
            yield
            self.seen.append(f"end of {epoch}")
            self.save()

    def train(self, x, y=0):
        self.rt.backward((self.model(x) - y).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seen.append((float(x), float(torch.as_tensor(y).detach())))

    def measure(self, loader):
        """Without dropout, so that only the loader draws random numbers."""
        self.model.eval()
        count = len([torch.no_grad()(self.model)(x) for x in loader])
        self.model.train()
        assert count == len(loader.dataset)

    def save(self):
        if self.folder:
            self.saved.append((self.rt.save(self.folder), len(self.seen)))


def plain(job):
    for _ in job.epochs():
        for x in job.loader:
            job.train(x)
            job.save()


def zipped(job):
    for _ in job.epochs():
        for x, y in zip(job.loader, job.second, strict=False):
            job.train(x, y)
            job.save()


def zip_in_a_variable(job):
    for _ in job.epochs():
        pairs = zip(job.loader, job.second, strict=False)
        for x, y in pairs:
            job.train(x, y)
            job.save()


def endless(loader):
    while True:
        yield from loader


def second_loader_runs_on(job):
    targets = endless(job.second)
    for _ in job.epochs():
        for x, y in zip(job.loader, targets, strict=False):
            job.train(x, y)
            job.save()


def second_loader_starts_anew(job):
    for _ in job.epochs():
        for x, y in zip(job.loader, endless(job.second), strict=False):
            job.train(x, y)
            if not job.loader.is_last:  # From there, nothing shows that the generator is dropped.
                job.save()


def look_first(job):
    next(iter(job.loader))
    plain(job)


def look_at_both_and_keep_the_iterators(job):
    kept = [iter(job.second), iter(job.loader)]
    for batches in kept:
        next(batches)
    plain(job)


def measure_first(job):
    with torch.no_grad():
        job.measure(job.loader)
    plain(job)


def measure_inside(job):
    for _ in job.epochs():
        for x in job.loader:
            job.train(x)
            job.measure(job.loader)
            job.save()


def measure_before_each_step(job):
    for _ in job.epochs():
        for x in job.loader:
            with torch.no_grad():
                job.measure(job.loader)
            job.train(x)
            job.save()


def look_inside_and_keep_the_iterator(job):
    for _ in job.epochs():
        for x in job.loader:
            job.train(x)
            job.kept = iter(job.loader)
            next(job.kept)
            job.save()


def measure_after_each_epoch(job):
    for _ in job.epochs():
        for x in job.loader:
            job.train(x)
            job.save()
        job.measure(job.loader)


def passing_over(job):
    for _ in job.epochs():
        for x in job.loader:
            if not job.loader.is_last:
                job.train(x)
            job.save()


def one_ahead(job):
    for _ in job.epochs():
        pairs = zip(job.loader, job.second, strict=False)
        for (x, y), _ in itertools.pairwise(itertools.chain(pairs, [None])):
            job.train(x, y)
            if job.loader.epoch == job.second.epoch and not job.loader.is_last:
                job.save()


def listed_each_epoch(job):
    for _ in job.epochs():
        for x in (kept := list(job.loader)):
            job.train(x)
            if x is not kept[-1]:  # The loader's epoch is over, so the code below would not run.
                job.save()


def saving_first(job):
    for _ in job.epochs():
        for x, y in zip(job.loader, job.second, strict=False):
            if job.seen:  # Before any loss, it looks like a batch that the loop passes over.
                job.save()
            job.train(x, y)


def statistics_first(job):
    with torch.no_grad():
        assert sum(x.sum() for x in job.loader) == 3
    plain(job)


def as_many_as_it_has(job):
    for _ in job.epochs():
        for x in itertools.islice(job.loader, len(job.loader)):
            job.train(x)


def check_program(run, folder, points=slice(None), **options):
    whole = Program(0, **options)
    whole.folder = folder
    run(whole)
    assert whole.loader.epoch == EPOCHS
    assert whole.saved
    for checkpoint, done in whole.saved[points]:
        resumed = Program(7, **options)
        resumed.rt.load(checkpoint)
        run(resumed)
        assert resumed.seen == whole.seen[done:], f"after {whole.seen[:done]}"
        assert torch.equal(weights(resumed.model), weights(whole.model))
    return whole
