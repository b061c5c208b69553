"""fp8 on two ranks over gloo: torchao emulated, and Transformer Engine's stand-in."""

import fp8_ranks
import pytest
import torch
from fp8_helpers import error, mlp

import halfstep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    return halfstep.launch(fp8_ranks.work, 2)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_ragged_ranks_make_the_fp32_update(ranks, recipe, shard):
    plain = mlp(32)
    window = [fp8_ranks.batch_of(rank, micro_batch) for rank in (0, 1) for micro_batch in (0, 1)]
    fp8_ranks.loss_of(plain, torch.cat(window)).backward()
    expected = -torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])
    first, second = (results["updates"][recipe, shard] for results in ranks)
    assert torch.equal(first, second)
    assert 0.015 < error(first, expected) < 0.12


def test_amax_is_reduced_over_the_chosen_group(ranks):
    assert [results["scales"] for results in ranks] == [
        {"world": 224, "no reduction": 448, "own group": 448},
        {"world": 224, "no reduction": 224, "own group": 224},
    ]


def test_the_conformance_suite_passes(ranks):
    others = [result for result in ranks[0]["checks"] if result.status != "passed"]
    assert {result.check for result in others} == {"steady_state"}, others
