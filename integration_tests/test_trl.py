import pytest
from scenario_runs import launched, require_success

pytest.importorskip("trl")
import trl_runs


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, trl_runs, 2)


@pytest.mark.parametrize("name", [name for name in trl_runs.SCENARIOS if not name.endswith("True")])
def test_on_one_rank(name):
    trl_runs.SCENARIOS[name]()


TWO_RANKS = [n for n in trl_runs.SCENARIOS if n.endswith(("True", "SFT-False", "bit-bf16-False"))]
MARKS = {
    n: pytest.mark.ranks if n.endswith(("SFT-True", "reference-bf16-True")) else pytest.mark.slow
    for n in TWO_RANKS
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in MARKS.items()])
def test_on_two_ranks(failures, name):
    require_success(failures, name)
