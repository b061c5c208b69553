import pytest
import rank_steps
from scenario_runs import launched, require_success

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module", params=[2, 3], ids="{}ranks".format)
def failures(request):
    return launched(request, rank_steps, request.param)


@pytest.mark.parametrize("name", rank_steps.SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
