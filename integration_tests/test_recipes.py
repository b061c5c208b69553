"""The recipes give plain PyTorch's results, on one rank and on two."""

import pytest
import recipe_checks
import scenario_runs

every_recipe = pytest.mark.parametrize("name", recipe_checks.SCENARIOS)


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("recipes"))
        return scenario_runs.launched(request, recipe_checks, 2)


@every_recipe
def test_on_one_rank(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe_checks.SCENARIOS[name]()


@every_recipe
def test_on_two_ranks(name, failures):
    assert name not in failures, failures[name]
