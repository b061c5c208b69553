import json
import logging
import subprocess
import sys

import pytest
import torch

import halfstep
from halfstep._cli.main import main
from halfstep.backends import _registry

GOOD = """
from halfstep.backends import EagerBackend
class Plugin(EagerBackend):
    name, device_type, priority = "{name}", "cpu", 99
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution with one backend, as pip would."""

    def install(distribution, name, source):
        info = tmp_path / f"{distribution}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            f"[halfstep.backends]\n{name} = {distribution}:Plugin\n"
        )
        (tmp_path / f"{distribution}.py").write_text(source.format(name=name))
        monkeypatch.delitem(sys.modules, distribution, raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("name", ["cpu-bf16", "CPU_BF16", " cpu bf16 "])
def test_names_are_taken_as_people_type_them(name):
    assert halfstep.get_backend(name).name == "cpu-bf16"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (None, "bf16"),
        ("bfloat16", "bf16"),
        ("bf16-mixed", "bf16"),
        ("BF16", "bf16"),
        (torch.float16, "fp16"),
        ("torch.float16", "fp16"),
        ("16-mixed", "fp16"),
        ("no", "fp32"),
        (32, "fp32"),
    ],
)
def test_precisions_are_taken_as_people_type_them(typed, meant):
    assert halfstep.get_backend("cpu-bf16", precision=typed).precision == meant


@pytest.mark.parametrize("precision", ["fp8", "bf16-true", "int8", ""])
def test_a_precision_that_cannot_be_served_lists_the_choices(precision):
    with pytest.raises(ValueError, match="bf16, fp16"):
        halfstep.get_backend("cpu-bf16", precision=precision)


def test_an_unknown_option_suggests_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'timeout'"):
        halfstep.get_backend("cpu-bf16", time_out=3)


def test_an_unknown_name_lists_the_installed_and_suggests_the_nearest():
    with pytest.raises(halfstep.BackendNotFoundError, match=r"mean 'cpu-bf16'.*backends: cpu-bf16"):
        halfstep.get_backend("cpu-bf61")


def test_a_known_but_missing_backend_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(_registry, "GROUP", "nothing.installed")
    with pytest.raises(halfstep.BackendNotFoundError, match=r"pip install .*core\[xla\]"):
        halfstep.get_backend("xla")


def test_the_environment_names_the_backend_or_else_the_error_lists_the_choices(monkeypatch):
    monkeypatch.setenv("HALFSTEP_BACKEND", "cpu_bf16")
    assert halfstep.Runtime().backend.name == "cpu-bf16"
    monkeypatch.delenv("HALFSTEP_BACKEND")
    with pytest.raises(halfstep.BackendNotFoundError, match=r"HALFSTEP_BACKEND.*cpu-bf16"):
        halfstep.Runtime()


def test_auto_takes_the_best_and_says_why(install, caplog):
    install("fast_one", "fast", GOOD)
    with caplog.at_level(logging.INFO, "halfstep"):
        assert halfstep.get_backend("auto").name == "fast"
    assert "auto chose fast" in caplog.text


def test_a_duplicate_name_names_both_distributions(install):
    install("first_owner", "twin", GOOD)
    install("second_owner", "TWIN", GOOD)
    with pytest.raises(halfstep.BackendNotFoundError, match="first_owner and second_owner"):
        halfstep.get_backend("twin")


@pytest.mark.parametrize("source", ["raise OSError('no driver')", "raise SystemExit('no driver')"])
def test_a_broken_plugin_is_listed_with_its_reason_and_harms_nothing(install, source, capsys):
    install("broken_one", "broken", source)
    assert main(["backends", "--json"]) == 0
    listed = {each["name"]: each for each in json.loads(capsys.readouterr().out)}
    assert not listed["broken"]["available"]
    assert "no driver" in listed["broken"]["reason"]
    assert listed["cpu-bf16"]["available"]
    assert listed["cpu-bf16"]["details"]
    assert halfstep.get_backend("auto").name != "broken"
    with pytest.raises(halfstep.BackendUnavailableError, match="no driver"):
        halfstep.get_backend("broken")


def test_a_plugins_text_cannot_drive_the_terminal(install, capsys):
    install("loud_one", "loud", GOOD + "    unavailable = staticmethod(lambda: '\\x1b[2J')\n")
    main(["backends"])
    assert r"\x1b[2J" in capsys.readouterr().out


def test_only_the_chosen_backend_is_imported():
    script = (
        "import sys, halfstep; halfstep.Runtime('cpu-bf16');"
        "print([m for m in sys.modules if m.startswith('halfstep_') and '.' not in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"['halfstep_cpu_bf16']\n"
