"""Renders a Page as one self-contained HTML file, or as a notebook's cell."""

import math
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from narrowgauge.report.pages.layout import laid_out
from narrowgauge.report.pages.page import Layers, Page, whole_setting

_ROWS_IN_A_CELL = 10
_SCRIPTS = ("tables.js", "graph.js", "charts.js", "page.js")
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "assets"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def as_html(page: Page) -> str:
    """Render the page with its style, scripts and data inline, so that it opens offline."""
    charts = [*page.charts, *([page.latency] if page.latency else [])]
    data = {
        "charts": [asdict(chart) for chart in charts],
        "layers": page.layers and _for_scripts(page.layers),
    }
    return _TEMPLATES.get_template("page.html.j2").render(
        page=page,
        setting=whole_setting(page),
        data=_finite(data),
        style=_asset("page.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
    )


def as_cell(page: Page) -> str:
    """Render the page without scripts or style sheets, which notebooks strip."""
    tables = list(page.tables)
    if page.layers:
        tables.append(page.layers.table.worst(page.layers.ranked_by, _ROWS_IN_A_CELL))
    template = _TEMPLATES.get_template("cell.html.j2")
    return template.render(page=page, tables=tables, most_rows=_ROWS_IN_A_CELL)


def _for_scripts(layers: Layers) -> dict[str, Any]:
    """Collect the data that the page's scripts need to draw the graph of layers."""
    ranked = layers.table.headings.index(layers.ranked_by)
    values = [row[ranked].value or 0 for row in layers.table.rows]
    return {
        "graph": laid_out(layers.inputs),
        "colourings": [asdict(colouring) for colouring in layers.colourings],
        "details": [list(detail.items()) for detail in layers.details],
        "histograms": {
            position: asdict(histogram) for position, histogram in layers.histograms.items()
        },
        "ranges": dict(layers.ranges),
        "first": values.index(max(values)),
    }


def _finite(value: Any) -> Any:
    """Round the floats in nested data, and replace those that JSON cannot hold with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")
