"""Defines what a report holds, as plain text and numbers. Nothing here is markup."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Literal, NamedTuple

from narrowgauge import __version__
from narrowgauge.platforms.cpu import this_cpu, usable_cores
from narrowgauge.report.pages.charts import Chart

Tone = Literal["good", "bad", "plain"]

MEASURED_ON = "Measured on"
_PACKAGES = ("numpy", "onnxruntime", "openvino", "ai-edge-litert")


class Tile(NamedTuple):
    """One headline figure at the top of a page."""

    label: str
    value: str
    detail: str = ""


class Cell(NamedTuple):
    """One cell of a page's table."""

    text: str
    value: float | None = None
    """The number by which its column is sorted, and as which it is exported."""


@dataclass(frozen=True)
class Table:
    """A table on a page."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int = 1
    """This many columns on the left hold text, and the rest hold numbers."""
    caption: str = ""

    def worst(self, heading: str, count: int) -> "Table":
        """Return a table of only the rows that are greatest in one column."""
        position = self.headings.index(heading)
        rows = sorted(self.rows, key=lambda row: -(row[position].value or 0))[:count]
        caption = f"The {count} of {len(self.rows):,} with the greatest value under “{heading}”."
        return replace(self, rows=rows, caption=caption if len(self.rows) > count else "")


@dataclass(frozen=True)
class Gauge:
    """A drop and its bound, against the threshold if there is one."""

    metric: str
    word: str
    """What to call the drop. It is a "rise" for a score that is better when lower."""
    unit: str
    drop: float
    bound: float
    threshold: float | None

    @property
    def drop_text(self) -> str:
        return f"{self.word} {self.drop:.2f}{self.unit}, 95% bound {self.bound:.2f}"

    @property
    def sentence(self) -> str:
        limit = "" if self.threshold is None else f", threshold {self.threshold:g}"
        return f"{self.metric}: {self.drop_text}{limit}."

    def place(self, value: float) -> float:
        """Return a value's position along the axis, in percent."""
        low = min(0.0, self.drop)
        high = max(self.bound, self.threshold or 0.0, 0.0)
        return round(2 + 90 * (value - low) / ((high - low) or 1), 2)

    @property
    def tone(self) -> Tone:
        if self.threshold is None:
            return "plain"
        return "bad" if self.drop > self.threshold + 1e-9 else "good"


@dataclass(frozen=True)
class Histogram:
    """The counts of a tensor's values in equal bins."""

    low: float
    high: float
    counts: Sequence[int]


@dataclass(frozen=True)
class ShownSample:
    """One sample in a gallery."""

    name: str
    facts: Mapping[str, str]
    text: str | None = None
    image: str | None = None
    """A thumbnail, as a data URL."""


@dataclass(frozen=True)
class Gallery:
    """The samples that a report shows under `--samples`."""

    title: str
    caption: str
    samples: Sequence[ShownSample]


@dataclass(frozen=True)
class Colouring:
    """One way to colour the graph: by a precision's name, or by a quantity."""

    name: str
    values: Sequence[str | float | None]
    texts: Sequence[str]


@dataclass(frozen=True)
class Layers:
    """The table, graph and details of a model's layers, each indexed by the layer's position."""

    table: Table
    ranked_by: str
    inputs: Sequence[Sequence[int]]
    colourings: Sequence[Colouring]
    details: Sequence[Mapping[str, str]]
    histograms: Mapping[int, Histogram] = field(default_factory=dict)
    ranges: Mapping[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Page:
    """Everything that one report shows."""

    kind: str
    subject: str
    headline: str
    verdict: str = ""
    tone: Tone = "plain"
    gauges: Sequence[Gauge] = ()
    tiles: Sequence[Tile] = ()
    findings: Sequence[str] = ()
    next_command: str | None = None
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    layers: Layers | None = None
    latency: Chart | None = None
    galleries: Sequence[Gallery] = ()
    notes: Sequence[str] = ()
    setting: Mapping[str, str] = field(default_factory=dict)
    command: str = ""


def whole_setting(page: Page) -> dict[str, str]:
    """Return the page's setting, followed by this machine's versions and hardware."""
    versions = [f"narrowgauge {__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    system = f"{platform.system()} {platform.machine()}"
    whose = " of the controlling machine" if MEASURED_ON in page.setting else ""
    return {
        **page.setting,
        f"Versions{whose}": ", ".join(versions),
        f"Hardware{whose}": f"{this_cpu().name}, usable cores: {usable_cores()}; {system}",
    }
