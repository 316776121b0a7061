"""Formats numbers, names and plain tables for people. What was not measured is a dash."""

from collections.abc import Iterable, Sequence

from narrowgauge.terminal import printable

DASH = "–"

_LONGEST_NAME = 64


def short(name: str) -> str:
    """Shorten a layer's name. TFLite joins the names of everything that it fuses into one."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half + 8]}…{name[-half + 9 :]}"


def clipped(text: str, width: int) -> str:
    """Cut a text to `width` characters, ending in three dots where it was cut."""
    return text if len(text) <= width else f"{text[: width - 3]}..."


def number(value: float | None) -> str:
    """Format a number with three significant digits, and no exponent at ordinary sizes."""
    if value is None:
        return DASH
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def score(value: float | None) -> str:
    """Format a score with two decimals, or four digits below 1. None means not finite."""
    if value is None:
        return "not finite"
    return f"{value:.4g}" if 0 < abs(value) < 1 else f"{value:.2f}"


def score_label(name: str) -> str:
    """Name what a metric's scores are, which differs for a metric that is named for its drop."""
    return name.replace("expected-drop", "expected accuracy")


def percent(value: float | None) -> str:
    """Format a value that is already in percent, so that a tiny one does not look like zero."""
    if value is None:
        return DASH
    return "<0.01%" if 0 < value < 0.01 else f"{value:.{2 if 0 < value < 1 else 1}f}%"


def share(value: float | None) -> str:
    """Format a fraction from 0 to 1 as a percentage."""
    return percent(None if value is None else 100 * value)


def milliseconds(value: float | None) -> str:
    """Format a time without its unit, with fewer decimals as it grows."""
    return DASH if value is None else f"{value:.{3 if value < 1 else 2 if value < 100 else 0}f}"


def count(value: int | None) -> str:
    """Format a count, with k, M or G from a thousand on."""
    if value is None:
        return DASH
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.1f} {prefix}"
    return str(value)


def size(value: int | None) -> str:
    """Format a number of bytes in powers of 1000."""
    return DASH if value is None else f"{value} B" if value < 1000 else f"{count(value)}B"


def columns(rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Format rows as a plain table. The first `left` columns align left, and the rest right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
