"""The collectives between real gloo processes. Each test is one launch that checks much."""

import copy
import dataclasses
import math
import pickle
import threading
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from loader_helpers import Host

import halfstep
from halfstep.backends import ProcessGroupCollectives

DTYPES = [torch.bool, torch.int8, torch.int16, torch.int64, torch.bfloat16, torch.float64]


class SumsInFp32(ProcessGroupCollectives):
    """Moves all data by summing it in fp32, as some accelerators do."""

    def all_reduce(self, tensor, op="sum"):
        return super().all_reduce(tensor.float(), op).to(tensor.dtype)

    def all_gather(self, tensor):
        stack = tensor.new_zeros(self.world_size, *tensor.shape)
        stack[self.rank] = tensor
        return self.all_reduce(stack)

    def broadcast(self, tensor, source=0):
        return self.all_reduce(tensor * (self.rank == source))


class Fp32Device(Host):
    def connect(self, timeout):
        return SumsInFp32("gloo", self.device, timeout)


@dataclasses.dataclass
class Output:
    rows: torch.Tensor
    cache: None = None


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_primitives():
    collectives = ProcessGroupCollectives("gloo", "cpu", 60)
    ranks, rank = range(collectives.world_size), collectives.rank
    for dtype in DTYPES:
        stack = torch.stack([torch.tensor([[r, 0], [100, r % 2]]).to(dtype) for r in ranks])
        mine = stack[rank].T.contiguous().T
        same(collectives.all_gather(mine), stack)
        same(collectives.all_gather(mine[0, 0]), stack[:, 0, 0])
        same(collectives.broadcast(mine, 1), stack[1])
        same(collectives.all_reduce(mine, "sum"), stack.sum(0))
        same(collectives.all_reduce(mine, "min"), stack.amin(0))
        same(collectives.all_reduce(mine, "max"), stack.amax(0))
        mean = collectives.all_reduce(mine, "mean")
        same(mean, stack.double().mean(0).to(dtype if dtype.is_floating_point else torch.float32))
        same(mine, stack[rank])
    assert collectives.all_reduce(torch.tensor(6e4).half(), "mean") == 6e4
    assert collectives.all_gather(torch.zeros(0, 3, dtype=torch.bool)).shape == (len(ranks), 0, 3)


def check_operations(backend):
    rt = halfstep.Runtime(backend(timeout=60))
    ranks, rank, big = range(rt.world_size), rt.rank, 2**53 + 1

    for dtype in DTYPES:
        parts = [torch.arange(r * 4).view(r * 2, 2).to(dtype) for r in ranks]
        same(rt.gather(Output(parts[rank])).rows, torch.cat(parts))
        same(rt.broadcast(parts[1] if rank == 1 else None, 1), parts[1])
    same(rt.gather(torch.ones(0, 3)), torch.ones(0, 3))
    same(rt.gather(torch.tensor([[big]] * rank)), torch.tensor([[big]] * sum(ranks)))
    same(rt.gather(numpy.arange(2)), torch.arange(2).repeat(len(ranks)))
    entries = [
        ("loss", torch.tensor(rank / 2, requires_grad=True)),
        ("n", rank),
        ("s", ["a"] * rank),
    ]
    gathered = rt.gather(dict(entries[::-1] if rank else entries))
    same(gathered["loss"], torch.tensor([r / 2 for r in ranks]))
    assert (gathered["n"].tolist(), gathered["s"]) == (list(ranks), ["a"] * sum(ranks))

    total = rt.reduce({"exact": (big, torch.tensor(big)), "flag": torch.tensor(rank > 0)}, "sum")
    assert total["exact"][0] == total["exact"][1].item() == big * len(ranks)
    assert total["flag"] == len(ranks) - 1
    mean = sum(ranks) / len(ranks)
    assert rt.reduce([rank, torch.tensor(rank), torch.tensor(rank).bfloat16()]) == [mean] * 3
    for op in ("min", "max"):
        value = math.nan if rank == 1 else 0.0
        assert all(map(math.isnan, rt.reduce([value, torch.tensor(value)], op)))

    assert rt.gather_objects({"text": "é" * 900 * rank}) == [{"text": "é" * 900 * r} for r in ranks]
    received = rt.broadcast({"at": [torch.tensor(big), torch.ones(0, 2)], "rank": rank})
    same(received, {"at": [torch.tensor(big), torch.ones(0, 2)], "rank": 0})


@pytest.mark.parametrize("nprocs", [2, 3])
def test_collectives_equal_the_same_arithmetic_in_one_process(nprocs):
    def check():
        check_primitives()
        check_operations(Host)
        check_operations(Fp32Device)

    halfstep.launch(check, nprocs)


def check_mismatches():
    rt = halfstep.Runtime(Host(timeout=60))
    odd = rt.rank == 1
    for usual, other, message in [
        (torch.ones(2, 3), torch.ones(3, 2), r"\(2, 3\) on ranks 0, 2; .*\(3, 2\) on rank 1"),
        (torch.ones(2), torch.ones(2).half(), r"float32.* on ranks 0, 2; float16.* on rank 1"),
        ({"a": 1, "b": 2}, {"a": 1}, r"x\['b'\].* nothing on rank 1"),
        (torch.ones(()), None, "None on rank 1"),
        (torch.ones(0), 1, "a number on rank 1"),
    ]:
        for operation in (rt.gather, rt.reduce):
            with pytest.raises(ValueError, match=message):
                operation(other if odd else usual)
    with pytest.raises(ValueError, match=r"gather on ranks 0, 2; reduce\(mean\) on rank 1"):
        (rt.reduce if odd else rt.gather)(1)
    with pytest.raises(ValueError, match=r"source=1\) on rank 1"):
        rt.broadcast(1, rt.rank)
    with pytest.raises(TypeError, match="cannot pickle the value of rank 1"):
        rt.gather_objects(threading.Lock() if odd else 1)
    return rt.reduce(1, "sum")


def test_what_cannot_be_joined_raises_on_every_rank_and_the_job_goes_on():
    assert halfstep.launch(check_mismatches, 3) == [3, 3, 3]


def test_main_first(tmp_path):
    def check():
        rt = halfstep.Runtime(Host(timeout=60))
        with rt.main_first():
            if rt.is_main:
                time.sleep(0.1)
                (tmp_path / "cache").write_text("made")
            assert (tmp_path / "cache").read_text() == "made"
        expected = OSError if rt.is_main else halfstep.HalfstepError
        with pytest.raises(expected, match="no download"), rt.main_first():
            raise OSError("no download" if rt.is_main else "went ahead")

    halfstep.launch(check, 2)


def check_ownership():
    first, second = halfstep.Runtime(Host()), halfstep.Runtime(Host())
    for clone in (copy.deepcopy(first.backend), pickle.loads(pickle.dumps(first.backend))):
        assert clone.collectives.all_reduce(torch.tensor(1)) == 2
        clone.collectives.close()
    first.close()
    first.close()
    assert second.reduce(1, "sum") == 2
    second.close()
    assert not dist.is_initialized()
    with pytest.raises(halfstep.HalfstepError, match="closed"):
        second.barrier()

    again = halfstep.Runtime(Host())
    assert again.gather_objects(again.local_rank) == [0, 1]
    again.close()

    dist.init_process_group("gloo")
    adopter = halfstep.Runtime(Host())
    assert adopter.reduce(1, "sum") == 2
    adopter.close()
    dist.barrier()


def test_a_group_is_closed_only_by_the_last_user_of_one_that_halfstep_opened():
    halfstep.launch(check_ownership, 2)
