import mesh_checkpoint_ranks
import pytest
from scenario_runs import launched


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, mesh_checkpoint_ranks, 4)


@pytest.mark.parametrize("name", mesh_checkpoint_ranks.SCENARIOS)
def test_scenario(failures, name):
    if name in failures:
        pytest.fail(failures[name], pytrace=False)
