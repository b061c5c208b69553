"""The manual's samples run, its links lead somewhere, and it covers the public names."""

import inspect
import re
import sys
import types
from pathlib import Path

import pytest

import halfstep
import halfstep.backends
import halfstep.testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples(page, label=""):
    return re.findall(rf"^```python{label}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), vars(module))
    assert "halfstep" in vars(module)


@every_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_guide_shows_the_backend_that_the_tests_install():
    source = (ROOT / "docs/examples/halfstep-reference/halfstep_reference.py").read_text()
    assert source in samples(ROOT / "docs/backends.md", ".*?")


def test_every_public_name_is_in_the_api_page():
    names = [*halfstep.__all__, *halfstep.backends.__all__, *halfstep.testing.__all__]
    names += [name for name in vars(halfstep.Runtime) if not name.startswith("_")]
    names += inspect.signature(halfstep.Runtime).parameters
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    assert set(names) - words == set()
