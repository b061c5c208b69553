import contextlib

import pytest
from loop_machine import check_loops
from loop_ranks import RankProcesses

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(("shard", "seeds"), [(False, 3), (True, 3)], ids=["ddp", "sharded"])
def test_any_loop_on_two_ranks_makes_the_updates_of_plain_fp32(shard, seeds, tmp_path):
    with contextlib.closing(RankProcesses(2, shard, tmp_path)) as ranks:
        check_loops(ranks, seeds)
