"""What must hold without torch-xla, or before it is imported."""

import subprocess
import sys
from importlib import metadata

import pytest

import halfstep


def test_listing_the_backends_does_not_import_torch_xla():
    script = "import sys, halfstep; halfstep.list_backends(); print('torch_xla' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n"


def test_a_torch_xla_for_another_torch_is_refused_from_its_metadata(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "2.1.0")
    with pytest.raises(halfstep.BackendUnavailableError, match=r"torch-xla 2\.1\.0 does not match"):
        halfstep.get_backend("xla")
