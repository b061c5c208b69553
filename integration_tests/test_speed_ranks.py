import pytest
import speed_ranks
from scenario_runs import launched, require_success

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, speed_ranks, 2)


@pytest.mark.parametrize("name", speed_ranks.SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
