"""Renders a Page as Markdown that is short enough for a comment on a pull request."""

import html
import re
from collections.abc import Iterable, Sequence

from narrowgauge.report.pages.page import Page, Table, whole_setting
from narrowgauge.terminal import printable

_MOST_ROWS = 10
_SPECIAL = re.compile(r"[\\`*_\[\]|~$#!]")


def as_markdown(page: Page) -> str:
    """Render the page without charts and images, and with only the first rows of each table."""
    verdict = f"**{page.verdict}:** " if page.verdict else ""
    parts = [f"### narrowgauge {page.kind}: {_text(page.subject)}", verdict + _text(page.headline)]
    if page.tiles:
        figures = [
            f"{tile.value} ({tile.detail})" if tile.detail else tile.value for tile in page.tiles
        ]
        parts.append(_grid([tile.label for tile in page.tiles], [figures], len(figures)))
    parts.append(_list([*(gauge.sentence for gauge in page.gauges), *page.findings]))
    if page.next_command:
        parts += ["Try next:", _code(page.next_command)]
    tables = list(page.tables)
    if page.layers:
        tables.insert(0, page.layers.table.worst(page.layers.ranked_by, _MOST_ROWS))
    parts += map(_table, tables)
    parts.append(
        _list([*(f"{gallery.title}: {gallery.caption}" for gallery in page.galleries), *page.notes])
    )
    setting = _list(f"{name}: {text}" for name, text in whole_setting(page).items())
    command = _code(page.command) if page.command else ""
    parts += ["<details><summary>Reproduce</summary>", command, setting, "</details>"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _text(text: str) -> str:
    """Escape a text, so that a name from a file cannot become markup, a link or a mention."""
    escaped = _SPECIAL.sub(lambda special: "\\" + special[0], printable(text))
    return html.escape(escaped, quote=False).replace("@", "@&#8203;")


def _code(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in ("", *re.findall("`+", text))))
    return f"{fence}\n{printable(text)}\n{fence}"


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _table(table: Table) -> str:
    """Render a table's title and first rows."""
    rows = [[cell.text for cell in row] for row in table.rows[:_MOST_ROWS]]
    cut = f"The first {_MOST_ROWS} of {len(table.rows):,}." if len(table.rows) > _MOST_ROWS else ""
    title = f"**{_text(table.title)}.** {_text(table.caption or cut)}".strip()
    return f"{title}\n\n{_grid(table.headings, rows, table.text_columns)}"


def _grid(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    rule = ["---" if position < left else "---:" for position in range(len(headings))]
    lines = [map(_text, headings), rule, *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
