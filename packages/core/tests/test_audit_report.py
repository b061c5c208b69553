import html
import json
import sys
from html.parser import HTMLParser

import planted_faults as planted
import pytest
from torch import nn

import halfstep
from halfstep._cli.main import main

ODD_NAME = '</title><b id="odd">&\x1b[2J'


@pytest.fixture(scope="module")
def report():
    model = planted.network(nn.Sequential(*(nn.Identity() for _ in range(30))))
    model.add_module(ODD_NAME, planted.Excursion())
    return halfstep.audit(model, planted.regression)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_terminal_shows_the_troubled_layers_and_the_fix(report):
    text = str(report)
    assert "20 of 39 layers" in text
    assert "forward overflow" in text
    assert f"keep_fp32={[ODD_NAME]!r}" in text
    assert "\x1b" not in text
    assert all(f"body.middle.{index} " in report.table() for index in range(30))


def test_json_is_strict(report, tmp_path):
    text = report.to_json(tmp_path / "audit.json")
    assert (tmp_path / "audit.json").read_text() == text
    values = json.loads(text, parse_constant=pytest.fail)
    assert values["keep_fp32"] == [ODD_NAME]
    assert values["plain"]["gradient_error"] == "inf"
    assert values["layers"][0]["activations"]["headroom"] == report.layers[0].activations.headroom


def test_the_page_stands_alone_and_names_stay_text(report):
    page = Page(report.to_html())
    assert not {"b", "script", "link", "img"} & {tag for tag, _ in page.tags}
    assert '</title><b id="odd">&\\x1b[2J' in page.text
    links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
    rows = [f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes]
    assert links == rows
    assert len(rows) == len(report.layers)


def test_a_notebook_gets_the_page_in_a_frame(report):
    assert html.escape(report.to_html()) in report._repr_html_()


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8"])
@pytest.mark.parametrize("factory", [planted.nan_in_the_data, planted.gradient_underflow])
def test_charts_have_only_finite_coordinates(factory, precision):
    page = Page(halfstep.audit(*factory(), precision).to_html())
    boxes = [attributes for tag, attributes in page.tags if tag == "rect"]
    assert boxes
    assert all(0 <= float(box[key]) <= 1200 for box in boxes for key in ("x", "y", "height"))


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    page, values = tmp_path / "a.html", tmp_path / "a.json"
    command = ["audit", "planted_faults:forward_overflow", "--precision", "fp16"]
    assert main([*command, "--html", str(page), "--json", str(values)]) == 0
    assert "keep_fp32=['body.middle']" in capsys.readouterr().out
    assert "needs 1 module in fp32" in page.read_text(encoding="utf-8")
    assert json.loads(values.read_text())["verified"]
    assert main([*command, "--strict"]) == 1
    assert main([*command, "--html", str(tmp_path / "absent" / "a.html")]) == 1
    assert "folder that exists" in capsys.readouterr().err
