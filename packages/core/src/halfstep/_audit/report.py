"""An audit's report, and the forms that it takes."""

import dataclasses
import html
import json
import math
import os
from typing import Any

from halfstep._arguments import local_path
from halfstep._audit import page, wording
from halfstep._audit.results import Layer, Verdict
from halfstep._text import printable, table
from halfstep._tree import map_leaves

_SHOWN_LAYERS = 20


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport(Verdict):
    """What `audit` found. Print it, or show it in a notebook."""

    def table(self, limit: int | None = None) -> str:
        """The verdict and the layers; with `limit`, only that many of the most troubled."""
        ranked = sorted(self.layers, key=self._trouble, reverse=True)
        chosen = {layer.name for layer in ranked[:limit]}
        rows = [wording.cells(layer) for layer in self.layers if layer.name in chosen]
        lines = [table([wording.COLUMNS, *rows])]
        if len(rows) < len(self.layers):
            lines.append(f"These are {len(rows)} of {len(self.layers)} layers, the most troubled.")
        summary = [f"{wording.headline(self)}.", *wording.findings(self)]
        if self.verified or self.keep_fp32:
            summary.append(wording.runtime_arguments(self))
        return "\n".join([*lines, "", *map(printable, summary)])

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Strict JSON, also written to `path` if given. Non-finite numbers become strings."""
        verdict = {key: getattr(self, key) for key in ("keep_fp32", "loss_scale", "verified")}
        values = map_leaves(_json_value, verdict | dataclasses.asdict(self))
        return _write(json.dumps(values, indent=1, allow_nan=False) + "\n", path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file, also written to `path` if given."""
        return _write(page.render(self), path)

    def __repr__(self) -> str:
        return self.table(_SHOWN_LAYERS)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        style, content = "width:100%;height:900px;border:0", html.escape(self.to_html())
        return f'<iframe title="Audit" style="{style}" srcdoc="{content}"></iframe>'

    def _trouble(self, layer: Layer) -> tuple[bool, bool, float]:
        return layer.problem is not None, layer.name in self.keep_fp32, layer.own_error or 0.0


def _json_value(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        local_path(path).write_text(text, encoding="utf-8")
    return text
