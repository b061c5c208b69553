import mesh_ranks
import pytest
from scenario_runs import launched, require_success

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, mesh_ranks, 4)


@pytest.mark.parametrize("name", mesh_ranks.SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
