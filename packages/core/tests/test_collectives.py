import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from loader_helpers import Host

import halfstep
from halfstep._ranks.faults import waiting
from halfstep.backends import ProcessGroupCollectives


def test_alone_it_opens_nothing_and_returns_copies():
    collectives = pickle.loads(pickle.dumps(copy.deepcopy(ProcessGroupCollectives("gloo", "cpu"))))
    assert isinstance(collectives, halfstep.Collectives)
    assert (collectives.rank, collectives.local_rank, collectives.world_size) == (0, 0, 1)
    x = torch.tensor([1.0, 2.0])
    for result in (
        collectives.all_reduce(x),
        collectives.broadcast(x),
        collectives.all_gather(x)[0],
    ):
        assert result.tolist() == [1, 2]
        result.zero_()
    assert x.tolist() == [1, 2]
    collectives.barrier()
    collectives.close()
    assert not dist.is_initialized()


def test_one_rank_gives_results_of_the_same_form_as_many():
    rt = halfstep.Runtime(Host())
    gathered = rt.gather({"loss": torch.tensor(2.0), "count": 3, "names": ["a"], "unused": None})
    assert (gathered["loss"].tolist(), gathered["count"].tolist()) == ([2.0], [3])
    assert (gathered["names"], gathered["unused"]) == (["a"], None)
    assert rt.reduce(torch.tensor(3)).dtype == torch.float32
    assert rt.reduce((1, 2.5), "sum") == (1, 2.5)
    assert rt.gather_objects("a") == ["a"]
    assert rt.broadcast({"a": 1}) == {"a": 1}


def test_wrong_arguments_are_named(monkeypatch):
    rt = halfstep.Runtime(Host())
    with pytest.raises(ValueError, match="sum, mean, min, max"):
        rt.reduce(1, "average")
    with pytest.raises(ValueError, match="from 0 to 0"):
        rt.broadcast(1, source=1)
    with pytest.raises(TypeError, match=r"x\['a'\], which is a set. Use gather_objects"):
        rt.gather({"a": {1}})
    with pytest.raises(ValueError, match="seconds"):
        Host(timeout=0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(halfstep.HalfstepError, match="lacks RANK, MASTER_ADDR"):
        Host()


def test_a_models_own_error_is_not_blamed_on_another_rank():
    with pytest.raises(RuntimeError, match=r"^my timeout$"), waiting("backward", 5):
        raise RuntimeError("my timeout")
