import default_ranks
import pytest
from scenario_runs import launched, require_success

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, default_ranks, 2)


@pytest.mark.parametrize("name", default_ranks.SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
