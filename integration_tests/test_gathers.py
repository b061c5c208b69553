"""Gathers inside a loss, with padding, and of one result per sample."""

import warnings

import gather_ranks
import numpy
import pytest
import torch
from loader_helpers import Host
from pretend_gpu import PretendBackend
from pretend_gpu_runner import launch_on_pretend_gpus, needs_pretend_gpu
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import halfstep

pytestmark = pytest.mark.ranks


def on_ranks(function, nprocs, *args):
    return function(*args) if nprocs == 1 else halfstep.launch(function, nprocs, args=args)


@pytest.mark.parametrize("nprocs", [1, 2, 3])
def test_random_contrastive_programs_equal_plain_pytorch(nprocs):
    on_ranks(gather_ranks.random_programs, nprocs, nprocs, range(100 * nprocs, 100 * nprocs + 15))


def programs_with_weights_on_the_device():
    backend = PretendBackend("fp16")
    gather_ranks.random_programs(2, range(4), backend, precision="fp16", shard=False)


@needs_pretend_gpu
def test_weights_that_the_host_cannot_see():
    launch_on_pretend_gpus(programs_with_weights_on_the_device, 2, [])


@pytest.mark.parametrize("nprocs", [2, 3])
def test_scenarios(nprocs):
    halfstep.launch(gather_ranks.run_all, nprocs)


def test_only_a_result_that_could_enter_a_loss_by_mistake_needs_a_gradient():
    rt, features = halfstep.Runtime(Host()), torch.ones(3, 2, requires_grad=True) * 2
    both = rt.gather({"attached": features, "detached": features.detach()})
    assert [each.requires_grad for each in both.values()] == [True, False]
    assert not rt.gather_for_metrics(features).requires_grad
    assert not rt.gather(features, grad=False).requires_grad
    assert not torch.no_grad()(rt.gather)(features).requires_grad


def test_a_pad_that_is_no_number_is_named():
    with pytest.raises(TypeError, match="pad must be a number"):
        halfstep.Runtime(Host()).gather(torch.ones(1, 1), pad="<pad>")


RESULTS = {
    "detections": lambda n: {"boxes": torch.ones(n % 3, 4), "name": str(n), "tags": [n] * n},
    "pairs": lambda n: (n, torch.ones(n), numpy.arange(n)),
    "lists": lambda n: [torch.tensor(n), torch.ones(2)],
    "mixed": lambda n: [None, (torch.tensor(n),), "text", numpy.ones(n), {"a": torch.ones(n)}][
        n % 5
    ],
}


class Numbers(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def loaders(size, batch_size):
    yield DataLoader(range(size), batch_size)
    yield DataLoader(range(size), batch_sampler=[[0], *torch.arange(1, size).split(3)][:size])
    if torch.distributed.is_initialized():
        yield DataLoader(
            range(size), batch_size, sampler=DistributedSampler(range(size), shuffle=False)
        )
    if size > 3 * batch_size:
        yield DataLoader(Numbers(size), batch_size)


def check_results_per_sample():
    warnings.simplefilter("error", UserWarning)
    rt = halfstep.Runtime(Host(timeout=60))
    for size, batch_size in [(1, 3), (4, 1), (7, 2), (11, 3)]:
        for loader in loaders(size, batch_size):
            found = {name: [] for name in RESULTS}
            for batch in rt.prepare(loader):
                own = {name: list(map(make, batch.tolist())) for name, make in RESULTS.items()}
                for name, results in rt.gather_for_metrics(own).items():
                    found[name] += results
            expected = {name: list(map(make, range(size))) for name, make in RESULTS.items()}
            assert repr(found) == repr(expected)


def check_fields():
    """A last round of two samples does not turn a list of two fields into results."""
    rt = halfstep.Runtime(Host(timeout=60))
    size = 3 * rt.world_size + 2
    for dataset in (range(size), Numbers(size)):
        labels, total = [], 0
        for batch in rt.prepare(DataLoader(dataset, 3)):
            labels += rt.gather_for_metrics([batch * 2, batch])[1].tolist()
            total += rt.gather_for_metrics([batch.sum(), batch.max()])[0].sum()
        assert labels == list(range(size)) and total == sum(labels)
    for batch in rt.prepare(DataLoader(range(2 * rt.world_size), 2)):
        assert rt.gather_for_metrics([batch, batch])[1].tolist() == list(range(2 * rt.world_size))


def check_lists():
    with warnings.catch_warnings():
        check_results_per_sample()
        check_fields()


@pytest.mark.parametrize("nprocs", [1, 2, 3])
def test_lists_are_the_same_on_any_number_of_ranks(nprocs):
    on_ranks(check_lists, nprocs)
