"""The manual's samples run, its links lead somewhere, and it covers the public names."""

import contextlib
import inspect
import io
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import halfstep
import halfstep.backends
import halfstep.testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("packages/*/README.md"))


def samples(page, label=""):
    return re.findall(rf"^```python{label}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def each_of(pages):
    return pytest.mark.parametrize(
        "page", list(pages), ids=lambda p: p.relative_to(ROOT).as_posix()
    )


# test_recipes.py runs the recipes, and checks their results too.
@each_of(page for page in PAGES if samples(page) and page.name != "recipes.md")
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), vars(module))
    assert {"halfstep", "EagerBackend"} & vars(module).keys()


@each_of(PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_index_leads_to_every_page():
    index = (ROOT / "docs/README.md").read_text("utf-8")
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")]
    paths = {page.relative_to(ROOT / "docs").as_posix() for page in pages}
    assert {path for path in paths if f"]({path})" not in index} == {"README.md"}


def test_the_tutorial_learns_on_two_ranks_and_resumes_exactly(tmp_path):
    (script,) = samples(ROOT / "docs/tutorial.md", ' title="train.py"')

    def train(folder, epochs):
        (tmp_path / folder).mkdir(exist_ok=True)
        os.chdir(tmp_path / folder)
        sys.argv, names = ["train.py", str(epochs)], {}
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(script, names)
        return output.getvalue(), names["model"].state_dict()

    def rank():
        return train("stopped", 2), train("stopped", 4), train("whole", 4)

    (first, _), (second, resumed), (whole, weights) = halfstep.launch(rank, 2)[0]
    assert first + second == whole
    assert int(re.fullmatch(r"epoch 2: .*\nepoch 3: (\d+) of 200 right\n", second)[1]) > 170
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["chat.py", "finetune.py", "trl_qlora.py", "sharded_llm.py", "diffusion.py"]
)
def test_the_guides_quote_their_examples_as_they_are(name):
    def flush_left(code):
        return re.sub(r"(?m)^ +", "", code)

    source = flush_left((ROOT / "docs/examples" / name).read_text("utf-8"))
    quotes = [quote for page in PAGES for quote in samples(page, f' title="{name}"')]
    assert quotes
    assert [quote for quote in quotes if flush_left(quote) not in source] == []


def test_the_migrated_script_makes_accelerates_updates_and_resumes(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    found = []
    for name in "before.py", "after.py", "after.py":
        (script,) = samples(ROOT / "docs/guides/migrating.md", f' title="{name}"')
        exec(script, names := {"__name__": "script"})
        found.append((names["model"].weight.cpu(), names.get("error")))
    before, after, resumed = found
    torch.testing.assert_close(after, before, rtol=1e-5, atol=1e-6)
    assert torch.equal(resumed[0], after[0]) and resumed[1] is None


def test_the_guide_shows_the_backend_that_the_tests_install():
    source = (ROOT / "docs/examples/halfstep-reference/halfstep_reference.py").read_text()
    assert source in samples(ROOT / "docs/writing-a-backend.md", ".*?")


def test_every_public_name_is_in_the_api_page():
    names = [*halfstep.__all__, *halfstep.backends.__all__, *halfstep.testing.__all__]
    names += [name for name in vars(halfstep.Runtime) if not name.startswith("_")]
    names += inspect.signature(halfstep.Runtime).parameters
    words = set(
        re.findall(
            r"\w+",
            "".join(
                (ROOT / f"docs/{page}.md").read_text("utf-8")
                for page in ("api", "writing-a-backend")
            ),
        )
    )
    assert set(names) - words == set()
