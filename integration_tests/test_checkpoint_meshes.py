import pytest
from scenario_runs import launched, require_success

pytest.importorskip("peft")

import mesh_checkpoint_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, mesh_checkpoint_ranks, 4)


@pytest.mark.parametrize("name", mesh_checkpoint_ranks.SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)
