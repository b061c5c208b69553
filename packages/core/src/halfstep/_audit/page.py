"""The report as one HTML page, without scripts or outside files."""

from halfstep._audit import wording
from halfstep._audit.charts import Charts, escape
from halfstep._audit.results import Verdict

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5d6878; --line: #d9dee6; --paper: #fff;
  --shade: #f1f3f7; --blue: #2868c8; --grey: #b6bec9; --red: #d22f27; --amber: #c97a00;
  --green: #1d7f4a; --fits: #e4f3e8; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa5b5; --line: #323a46;
  --paper: #14181e; --shade: #1f252e; --blue: #6aa5ff; --grey: #566070; --red: #ff6b61;
  --amber: #f0a830; --green: #56c288; --fits: #1a2e23; } }
body { margin: 0 auto; padding: 20px; max-width: 1200px; background: var(--paper);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0 0 8px; padding-left: 10px; font-size: 21px; border-left: 6px solid var(--red); }
h1.passed { border-color: var(--green); } h1.mended { border-color: var(--amber); }
ul { margin: 0 0 8px; padding-left: 20px; }
pre { margin: 0 0 12px; padding: 8px 10px; background: var(--shade); white-space: pre-wrap;
  max-height: 5.8em; overflow: auto; user-select: all; font-size: 12.5px; }
.wide { overflow-x: auto; } p { color: var(--soft); }
svg { display: block; width: 100%; min-width: 800px; font-size: 12px; }
text { fill: var(--soft); } text.title { fill: var(--ink); font-size: 14px; font-weight: 600; }
text.end { text-anchor: end; } .grid { stroke: var(--line); } .fits { fill: var(--fits); }
.narrow { fill: var(--blue); } .fp32 { fill: var(--grey); } .faint { opacity: .45; }
.over { fill: var(--red); } .under { fill: var(--amber); } .ink { fill: var(--ink); }
.total, .gradient { fill: none; stroke: var(--ink); stroke-width: 1.4; }
.gradient { stroke: var(--amber); } .marked { fill: var(--red); opacity: .1; }
.column { fill: var(--ink); opacity: 0; } .column:hover { opacity: .12; }
table { width: 100%; border-collapse: collapse; font-size: 12.5px;
  font-variant-numeric: tabular-nums; }
th, td { padding: 2px 6px; text-align: right; border-bottom: 1px solid var(--line);
  overflow-wrap: normal; }
th:first-child, td:first-child, th:last-child, td:last-child { text-align: left; }
th { position: sticky; top: 0; background: var(--paper); vertical-align: bottom; }
tr { scroll-margin-top: 40vh; } tr:target { background: var(--shade); outline: 2px solid; }
tr.problem { color: var(--red); font-weight: 600; }
@media (max-width: 1100px) { .rows { overflow-x: auto; } }
"""

_KEY = (
    "Own error is what a layer's own arithmetic adds; total error includes what it inherits. "
    "Headroom is the bits from the largest value up to the format's limit. Over and flushed are "
    "the shares of non-zero values that become inf and zero. Cosine compares gradients with fp32's."
)


def render(report: Verdict) -> str:
    title = escape(wording.headline(report))
    state = "failed" if not report.verified else "mended" if report.keep_fp32 else "passed"
    findings = "".join(f"<li>{escape(line)}</li>" for line in wording.findings(report))
    fix = f"<pre>{escape(wording.runtime_arguments(report))}</pre>"
    header = "".join(f"<th>{column}</th>" for column in wording.COLUMNS)
    rows = "\n".join(
        f'<tr id="layer-{index}" class="{"problem" if layer.problem else ""}">'
        + "".join(f"<td>{escape(cell)}</td>" for cell in wording.cells(layer))
        + "</tr>"
        for index, layer in enumerate(report.layers)
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1 class="{state}">{title}</h1>
<ul>{findings}</ul>
{fix if report.verified or report.keep_fp32 else ""}
<div class="wide">{Charts(report).svg()}</div>
<p>{_KEY}</p>
<div class="rows"><table><thead><tr>{header}</tr></thead><tbody>
{rows}
</tbody></table></div></body></html>
"""
