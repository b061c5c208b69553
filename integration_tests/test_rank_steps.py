import pytest
from rank_steps import SCENARIOS, run_all

import halfstep


@pytest.fixture(scope="module", params=[2, 3], ids="{}ranks".format)
def outcomes(request):
    return halfstep.launch(run_all, request.param)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(outcomes, name):
    failures = [by_rank[name] for by_rank in outcomes if by_rank[name]]
    assert not failures, failures[0]
