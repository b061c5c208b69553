"""Contrastive training on every rank, against plain fp32 PyTorch on the joined batches."""

import dataclasses
import itertools
import random
import warnings

import pytest
import torch
from loops import assert_same_update, batches, joined, sgd
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import halfstep


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 4)) for width in (6, 3)
        )
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, left, right):
        return self.towers[0](left) * self.temperature, self.towers[1](right)


def losses(queries, keys, targets=None):
    targets = torch.arange(len(queries), device=keys.device) if targets is None else targets
    return cross_entropy(queries @ keys.T, targets, reduction="none")


def whole_loss(rt, queries, keys):
    return losses(*rt.gather([queries, keys], grad=True)).mean()


def own_rows_loss(rt, queries, keys, mask=1.0):
    owners = torch.full((len(keys),), rt.rank)
    columns = rt.gather({"keys": keys, "owners": (owners,)}, grad=True)
    targets = (columns["owners"][0] == rt.rank).nonzero()[:, 0].to(keys.device)
    mask = torch.full((len(keys),), mask).to(keys.device)
    return (losses(queries, columns["keys"], targets) * mask).sum() / mask.sum()


def plain(windows, whole=False):
    """A window is a list of micro-batches, and each of those has a batch and a weight per rank."""
    model = Towers()
    optimizer = sgd(model, momentum=0.9)
    for window in windows:
        optimizer.zero_grad()
        terms = []
        for parts, weights in window:
            each = losses(*model(*joined(parts)))
            own = [each] * len(parts) if whole else each.split([len(part[0]) for part in parts])
            terms += [w * rows.mean() for w, rows in zip(weights, own, strict=True) if w]
        (sum(terms) / sum(sum(weights) for _, weights in window)).backward()
        optimizer.step()
    return model


def job(precision="fp32", backend="cpu-bf16", **options):
    rt = halfstep.Runtime(backend, precision=precision, scaler={"init_scale": 256}, **options)
    model = Towers()
    return rt, *rt.prepare(model, sgd(model, momentum=0.9))


@dataclasses.dataclass
class Program:
    precision: str
    whole: bool
    manual: bool
    shard: bool
    windows: list


def random_program(seed, ranks):
    draw, size = random.Random(seed), 1 + seed % 3

    def micro_batch():
        rows = draw.sample([draw.randint(2, 6), *draw.choices([0, 1, 3, 5], k=ranks - 1)], ranks)
        weights = [count * draw.choice([0, 1, 1, 1, 1000, 300_000]) for count in rows]
        return batches(*rows, seed=draw.randrange(99)), weights if any(weights) else rows

    return Program(
        precision=draw.choice(["fp32", "fp16", "fp16", "bf16"]),
        whole=draw.random() < 0.4,
        manual=draw.random() < 0.3,
        shard=draw.random() < 0.4,
        windows=[[micro_batch() for _ in range(size)] for _ in range(2)],
    )


def check_program(program, backend="cpu-bf16"):
    size = len(program.windows[0])
    accumulate = "manual" if program.manual else size
    rt, model, optimizer = job(
        program.precision, backend, accumulate=accumulate, shard=program.shard
    )
    for window in program.windows:
        for index, (parts, weights) in enumerate(window):
            features = model(*(tensor.to(rt.device) for tensor in parts[rt.rank]))
            weight, last = weights[rt.rank], program.manual and index == size - 1
            if program.whole:
                loss = whole_loss(rt, *features)
            else:  # With a weight of 0, this loss and all of its gradients are NaN.
                loss = own_rows_loss(rt, *features, mask=float(weight > 0))
            rt.backward(loss, weight=torch.tensor(weight).to(rt.device), last=last)
            if last or not program.manual:
                optimizer.step()
                optimizer.zero_grad()
    assert optimizer.updates == len(program.windows)
    expected = plain(program.windows, program.whole)
    assert_same_update(Towers().to(rt.device), model, expected.to(rt.device), program.precision)


def random_programs(ranks, seeds, backend="cpu-bf16", **fixed):
    for seed in seeds:
        try:
            check_program(dataclasses.replace(random_program(seed, ranks), **fixed), backend)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


class Shares(IterableDataset):
    """Rank 0 runs out first, so its fillers come before the other ranks' rows."""

    def __init__(self, rt):
        self.num_replicas, self.rank = rt.world_size, rt.rank

    def share(self, rank):
        return batches(*[3 + rank] * (1 + rank), seed=rank)

    def __iter__(self):
        return iter(self.share(self.rank))


def fillers_are_left_out():
    for loss, shard, kind in itertools.product(
        (whole_loss, own_rows_loss), (False, True), ("indexed", "stream")
    ):
        rt, model, optimizer = job(accumulate=2, shard=shard)
        ranks = rt.world_size
        if kind == "stream":
            loader = DataLoader(Shares(rt), batch_size=None)
            rounds = itertools.zip_longest(*map(loader.dataset.share, range(ranks)))
            rounds = [[part for part in parts if part] for parts in rounds]
        else:
            loader = DataLoader(TensorDataset(*batches(4 * 3 * ranks + 3)[0]), batch_size=4)
            rounds = [list(loader)[at : at + ranks] for at in range(0, len(loader), ranks)]
        for batch in rt.prepare(loader):
            rt.backward(loss(rt, *model(*batch)), weight=len(batch[0]))
            optimizer.step()
            optimizer.zero_grad()
        steps = [(parts, [len(part[0]) for part in parts]) for parts in rounds]
        expected = plain([steps[at : at + 2] for at in range(0, len(steps), 2)])
        assert_same_update(Towers(), model, expected)


def evaluation_refers_to_its_own_loader():
    rt, model, optimizer = job()
    data = TensorDataset(*batches(rt.world_size + 1)[0])
    train, evaluation = rt.prepare(DataLoader(data), DataLoader(data))
    for batch in train:
        rt.backward(whole_loss(rt, *model(*batch)))
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            rows = [len(rt.gather(model(*each)[0], grad=True)) for each in evaluation]
        assert rows == [rt.world_size, 1 if rt.is_main else rt.world_size]


def a_rank_without_rows_may_skip_the_model_and_the_loss():
    rt, model, optimizer = job(ddp={"bucket_cap_mb": 1e-5}, timeout=30)
    parts, empty = batches(3, 0, 4)[: rt.world_size], rt.rank == 1
    weights = [len(part[0]) for part in parts]
    for _ in range(3):
        # A tower's buckets fill between the two gathers' backwards, except on the empty rank.
        queries, keys = (
            rt.gather(torch.tensor([]) if empty else tower(rows), grad=True)
            for tower, rows in zip(model.towers, parts[rt.rank], strict=True)
        )
        loss = torch.zeros(()) if empty else losses(queries * model.temperature, keys).mean()
        rt.backward(loss, weights[rt.rank])
        optimizer.step()
        optimizer.zero_grad()
    assert_same_update(Towers(), model, plain([[(parts, weights)]] * 3))


def gathers_in_a_row_with_padding():
    """The second gather's input depends on the first, and rank 0's own loss is dropped."""

    def loss_of(rows, gather):
        centred = [row - gather(rows).mean() for row in rows]
        return gather([row.sin() for row in centred]).square().mean(0).sqrt().sum()

    rt, model, optimizer = job()
    parts = batches(*range(2, 2 + rt.world_size))
    own = model(*parts[rt.rank])[0][:, : 1 + rt.rank]
    loss = loss_of([own], lambda rows: rt.gather(rows[0], grad=True, pad=0.5))
    rt.backward(loss, weight=rt.rank)
    optimizer.step()

    def join(rows):
        return torch.cat(
            [nn.functional.pad(r, (0, len(rows) - r.shape[1]), value=0.5) for r in rows]
        )

    expected = Towers()
    loss_of([expected(*part)[0][:, : 1 + r] for r, part in enumerate(parts)], join).backward()
    sgd(expected).step()
    assert_same_update(Towers(), model, expected)


def checkpoints_around_a_gather():
    rt, model, optimizer = job()
    parts = batches(*range(2, 2 + rt.world_size))
    loss = rt.checkpoint(whole_loss, rt, *model(*parts[rt.rank]))
    rt.backward(loss, weight=rt.rank)
    optimizer.step()
    optimizer.zero_grad()
    assert_same_update(Towers(), model, plain([[(parts, range(rt.world_size))]], whole=True))
    loss = checkpoint(whole_loss, rt, *model(*parts[rt.rank]), use_reentrant=True)
    with pytest.raises(halfstep.HalfstepError, match="use_reentrant=False"):
        rt.backward(loss)


def mismatches_raise_on_every_rank():
    rt, model, _ = job()
    queries, keys = model(*batches(2)[0])
    with pytest.raises(ValueError, match=r"gather\(grad=True\) on rank 0; gather on"):
        rt.gather(keys, grad=rt.is_main)
    columns = rt.gather(keys, grad=True)
    with pytest.raises(halfstep.HalfstepError, match="loss of rank 1 leaves out"):
        rt.backward(losses(queries, keys if rt.rank == 1 else columns).mean())
    assert rt.reduce(1, "sum") == rt.world_size


def padding():
    rt = halfstep.Runtime("cpu-bf16")
    ranks = range(rt.world_size)
    for dtype, pad in [(torch.int64, -100), (torch.bool, False), (torch.bfloat16, -torch.inf)]:
        parts = [torch.ones(r + 1, 3 - r, 1 + r, dtype=dtype) for r in ranks]
        expected = torch.full((sum(map(len, parts)), 3, len(ranks)), pad, dtype=dtype)
        for rows, part in zip(expected.split(list(map(len, parts))), parts, strict=True):
            rows[:, : part.shape[1], : part.shape[2]] = part
        for gather in (rt.gather, rt.gather_for_metrics):
            gathered = gather({"ids": parts[rt.rank], "rank": rt.rank}, pad=pad)
            assert torch.equal(gathered["ids"], expected) and gathered["ids"].dtype == dtype
            assert gathered["rank"].tolist() == list(ranks)
            with pytest.raises(ValueError, match="Pass pad="):
                gather(parts[rt.rank])
    with pytest.raises(ValueError, match=r"cannot pad x with -100, as it is torch\.bool"):
        rt.gather(torch.ones(1, 1 + rt.rank, dtype=torch.bool), pad=-100)
    with pytest.raises(ValueError, match=r"cannot join x, which is .*\d\.$"):
        rt.gather(torch.ones([1] * (2 + rt.rank)), pad=0)
    for sampler in (None, DistributedSampler(range(7), shuffle=False)):
        found = []
        for batch in rt.prepare(DataLoader(range(7), 2, sampler=sampler)):
            ids = nn.utils.rnn.pad_sequence([torch.ones(n) for n in batch.tolist()], True)
            found += rt.gather_for_metrics(ids, pad=0).sum(1).tolist()
        assert found == list(range(7))


SCENARIOS = [
    fillers_are_left_out,
    evaluation_refers_to_its_own_loader,
    a_rank_without_rows_may_skip_the_model_and_the_loss,
    gathers_in_a_row_with_padding,
    checkpoints_around_a_gather,
    mismatches_raise_on_every_rank,
    padding,
]


def run_all():
    warnings.simplefilter("error", UserWarning)
    for scenario in SCENARIOS:
        scenario()
