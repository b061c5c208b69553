"""Checkpoints on several ranks, replicated and sharded."""

import checkpoint_jobs as jobs
import pytest
import torch

import halfstep

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("shard", [False, True], ids=["DDP", "FSDP2"])
def test_two_ranks_resume_bit_for_bit_and_export(tmp_path, shard):
    halfstep.launch(jobs.resume_on_ranks, 2, (tmp_path, shard, False))


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True], ids=["DDP", "FSDP2"])
def test_two_ranks_resume_from_every_micro_batch(tmp_path, shard):
    halfstep.launch(jobs.resume_on_ranks, 2, (tmp_path, shard, True))


def test_a_run_moves_between_world_sizes_and_sharding_in_mid_window(tmp_path):
    expected = jobs.advance(tmp_path / "straight", 24)
    run = tmp_path / "moving"
    jobs.advance(run, 8)
    legs = [
        ((run, 10, run), {"shard": True}),
        ((run, 14, run), {}),
        ((run, 20, run), {"shard": True}),
    ]
    halfstep.launch(jobs.advance_in_turn, 2, [legs])
    torch.testing.assert_close(jobs.advance(run, 24, run), expected)


@pytest.mark.slow
def test_shards_are_cut_anew_for_three_ranks(tmp_path):
    expected = jobs.advance(tmp_path / "straight", 24)
    run = tmp_path / "moving"
    for ranks, arguments in (2, (run, 6)), (3, (run, 18, run)), (2, (run, 24, run)):
        results = halfstep.launch(jobs.advance_in_turn, ranks, [[(arguments, {"shard": True})]])
    torch.testing.assert_close(results[1][0], expected)


def test_a_failure_on_one_rank_raises_on_all_and_costs_nothing(tmp_path):
    assert halfstep.launch(jobs.fail_on_one_rank, 2, [tmp_path]) == [0, 1]
