import pytest
from divergence_ranks import every_fault

import halfstep


@pytest.fixture(scope="module")
def ranks():
    return halfstep.launch(every_fault, 2)


@pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp2"])
def test_all_ranks_raise_together_and_name_the_rank(ranks, shard):
    expected = {
        "input": ("", "input", 1, 20),
        "forward": ("body.middle", "forward", 1, 20),
        "backward": ("body.middle", "backward", 1, 20),
        "mended": "applied",
    }
    assert [rank[shard] for rank in ranks] == [expected, expected]
