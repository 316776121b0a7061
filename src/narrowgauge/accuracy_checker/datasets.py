"""Parses a config's dataset entry: its annotations, steps and metrics."""

import re
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field, PositiveInt

from narrowgauge.accuracy_checker import tables
from narrowgauge.accuracy_checker.adapters import Adapter
from narrowgauge.accuracy_checker.converters import Converter, VocSegmentation
from narrowgauge.accuracy_checker.document import Section
from narrowgauge.accuracy_checker.entries import Entry, Parser
from narrowgauge.accuracy_checker.metrics import MetricEntry
from narrowgauge.accuracy_checker.postprocessing import EncodeMask, Postprocessor
from narrowgauge.accuracy_checker.preprocessing import Preprocessor, Reader

_PARTS = ("annotation_conversion", "reader", "preprocessing", "postprocessing", "metrics")


def subset_size(written: str) -> str:
    """Return the text if it is a count or a percentage above 0, and raise ValueError if not."""
    if not re.fullmatch(r"\d+|\d*\.?\d+%", written) or not float(written.rstrip("%")):
        raise ValueError("give a number of samples such as 300, or a share such as 10%")
    return written


class DatasetSettings(Entry):
    """The plain keys of a dataset entry."""

    name: str
    data_source: str = "."
    segmentation_masks_source: str | None = None
    additional_data_source: str | None = None
    batch: PositiveInt | None = None
    subsample_size: Annotated[str, AfterValidator(subset_size)] | None = None
    subsample_seed: Annotated[int, Field(ge=0, lt=2**32)] = 666
    shuffle: bool = True
    # These are Accuracy Checker's caches of the conversion. Neither is ever opened.
    annotation: str | None = None
    dataset_meta: str | None = None

    def subset(self, count: int) -> list[int]:
        """Return the positions that Accuracy Checker would draw."""
        size = self.subsample_size or str(count)
        wanted = int(float(size[:-1]) * (count / 100)) or 1 if size.endswith("%") else int(size)
        if wanted >= count or not self.shuffle:
            return list(range(min(wanted, count)))
        drawn = np.random.RandomState(self.subsample_seed).choice(count, wanted, replace=False)
        return [int(position) for position in drawn]


@dataclass(frozen=True)
class DatasetEntry:
    """A parsed dataset entry."""

    settings: DatasetSettings
    converter: Converter
    reader: Reader
    preprocessing: tuple[Preprocessor, ...]
    postprocessing: tuple[Postprocessor, ...]
    metrics: dict[str, MetricEntry]


def parse_dataset(parser: Parser, section: Section, adapter: Adapter | None) -> DatasetEntry | None:
    """Parse a dataset entry, and check it against the adapter's task. The parser gets problems."""
    settings = parser.build(DatasetSettings, section, "the dataset", _PARTS)
    converter = _converter(parser, section)
    reader: Reader | None = Reader()
    if section.get("reader"):
        reader = parser.child(tables.READERS, section, "reader", "reader")
    before = parser.for_each(tables.PREPROCESSING, section, "preprocessing", "preprocessing step")
    after = parser.for_each(tables.POSTPROCESSING, section, "postprocessing", "postprocessing step")
    metrics = parser.for_each(tables.METRICS, section, "metrics", "metric")
    if "annotation_conversion" in section:
        parser.sections(section, "metrics", required=True)
    for part in (converter, *after, *metrics):
        if adapter and part and part.task != adapter.task:
            parser.note(
                part.place,
                f"this is for {part.task}, but the adapter at {adapter.place} "
                f"is for {adapter.task}.",
            )
    if not (settings and converter and reader):
        return None
    if isinstance(converter, VocSegmentation) and EncodeMask not in map(type, after):
        # Without that step the masks hold class numbers, whatever colours the metadata lists.
        converter = converter.model_copy(update={"dataset_meta_file": None})
    return DatasetEntry(settings, converter, reader, before, after, _by_name(metrics))


def _converter(parser: Parser, section: Section) -> Converter | None:
    """Parse the dataset's converter, or note that it has none."""
    if "annotation_conversion" in section:
        return parser.child(
            tables.CONVERTERS, section, "annotation_conversion", "converter", "converter"
        )
    lacks = f"the dataset `{section.get('name')}` has no `annotation_conversion`"
    if "annotation" in section:
        parser.note(
            section.place_of("annotation"),
            f"{lacks}, only the cache {section['annotation']}. A pickle can run code, so it is "
            "never opened: add the conversion from the original annotations.",
        )
    else:
        parser.note(
            section.place, f"{lacks}. Add one, or name the file that defines it with --definitions."
        )
    return None


def _by_name(metrics: tuple[MetricEntry, ...]) -> dict[str, MetricEntry]:
    """Name each metric, with its position added where a name repeats."""
    named: dict[str, MetricEntry] = {}
    for position, metric in enumerate(metrics, 1):
        name = metric.name or metric.type
        named[f"{name}#{position}" if name in named else name] = metric
    return named
