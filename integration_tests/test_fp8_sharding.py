import pytest
from fp8_helpers import error
from scenario_runs import launched, require_success

import halfstep

fp8_sharding_ranks = pytest.importorskip("fp8_sharding_ranks")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, fp8_sharding_ranks, 2)


@pytest.mark.parametrize("name", fp8_sharding_ranks.SCENARIOS)
def test_scenario(failures, name):
    require_success(failures, name)


def test_meshes_gather_in_fp8_and_make_the_same_update():
    for in_fp8, in_fp32 in halfstep.launch(fp8_sharding_ranks.on_four_ranks, 4)[0]:
        (few, update, expected), (many, same, _) = in_fp8, in_fp32
        assert few < 0.45 * many
        assert error(update, same) < 1e-6
        assert 0.015 < error(update, expected) < 0.12
