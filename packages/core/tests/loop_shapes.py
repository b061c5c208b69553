"""Ways of drawing batches. Each calls `train(batch)` on this rank's batches of one epoch."""

import itertools

import torch
from loops import assert_same_update, batches, loss_of, mlp, plain_updates, prepared
from torch.utils.data import DataLoader


class Loop:
    """With `transform`, the model never sees a loader's own tensors."""

    def __init__(self, transform, rounds=5, accumulate=2, **options):
        self.rt, self.model, self.optimizer = prepared(mlp(), accumulate=accumulate, **options)
        size = self.rt.world_size
        # On several ranks, the last round has fillers.
        self.data = batches(*(2 * (2 + at % 3) for at in range((rounds - 1) * size + 1)))
        self.rounds = [self.data[at : at + size] for at in range(0, len(self.data), size)]
        self.other = batches(*[3] * (2 * size + 1), seed=2)
        loaders = (DataLoader(each, batch_size=None) for each in (self.data, self.other))
        self.loader, self.second = self.rt.prepare(*loaders)
        self.forward = (lambda x: self.model(x * 1)) if transform else self.model
        self.endless = (batch for _ in itertools.count() for batch in self.second)

    def train(self, batch, extra=0):
        self.rt.backward(loss_of(self.forward, batch) + extra, weight=len(batch[0]))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, rounds, epochs):
        size = self.rt.accumulate
        windows = [
            [*itertools.chain(*rounds[at : at + size])] for at in range(0, len(rounds), size)
        ]
        assert self.optimizer.updates == len(windows) * epochs
        assert_same_update(mlp(), self.model, plain_updates(mlp(), windows * epochs))


def drawn_under_no_grad(loop):
    drawn = iter(loop.loader)
    while (batch := torch.no_grad()(next)(drawn, None)) is not None:
        loop.train(batch)


def validation_in_mid_window(loop):
    for batch in loop.loader:
        loop.train(batch)
        for held_out in loop.second:
            with torch.no_grad():
                loop.forward(held_out[0])


def a_kept_validation_iterator(loop):
    for batch in itertools.chain([None], loop.loader):
        if batch is not None:
            loop.train(batch)
        held_out = next(loop.endless)
        with torch.no_grad():
            loop.forward(held_out[0])


def a_measure_on_the_training_loader(loop):
    for batch in loop.loader:
        loop.train(batch)
        with torch.no_grad():
            assert [loop.forward(each[0]) for each in loop.loader]


def a_second_loader_in_the_loss(loop):
    for batch, replayed in zip(loop.loader, loop.endless, strict=False):
        loop.train(batch, 0 * loop.model(replayed[0]).sum())


def passing_over(index):
    def shape(loop):
        for at, batch in enumerate(loop.loader):
            if at != index:
                loop.train(batch)
        return [each for at, each in enumerate(loop.rounds) if at != index]

    return shape


def slices(loop):
    def halves(batch):
        return list(zip(*(tensor.chunk(2) for tensor in batch), strict=True))

    for batch in loop.loader:
        for half in halves(batch):
            loop.train(half)
    return [[halves(batch)[at] for batch in each] for each in loop.rounds for at in range(2)]


def groups_drawn_ahead(loop):
    drawn = iter(loop.loader)
    while group := list(itertools.islice(drawn, 3)):
        for batch in group:
            loop.train(batch)


def one_batch_ahead(loop):
    for batch, _ in itertools.pairwise(itertools.chain(loop.loader, [None])):
        loop.train(batch)


def cached(loop):
    loop.cache = getattr(loop, "cache", None) or list(loop.loader)
    for batch in loop.cache:
        loop.train(batch)


IN_ORDER = {
    **{
        shape.__name__: shape
        for shape in (
            drawn_under_no_grad,
            validation_in_mid_window,
            a_kept_validation_iterator,
            a_measure_on_the_training_loader,
            a_second_loader_in_the_loss,
            slices,
        )
    },
    **{f"passing_over_{index}": passing_over(index) for index in (0, 1, 4)},
}
AHEAD = {shape.__name__: shape for shape in (groups_drawn_ahead, one_batch_ahead, cached)}
EXACT = [(name, False) for name in IN_ORDER | AHEAD] + [(name, True) for name in IN_ORDER]


def check_shape(name, transform, accumulate=3, **options):
    loop = Loop(transform, accumulate=accumulate, **options)
    for _ in range(2):
        rounds = (IN_ORDER | AHEAD)[name](loop)
    loop.check(rounds or loop.rounds, epochs=2)
