"""Turns labels as people write them into class indices, numbers, boxes and masks."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, Self

import numpy as np

from narrowgauge.data.dataset import Dataset
from narrowgauge.data.samples import IGNORED, Boxes, Mask, TargetImage
from narrowgauge.data.tables import TextTable, is_numeric, key, numbers, spelling
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.terminal import some

_FORMS: tuple[Callable[[str], str], ...] = (str, spelling, key)
_TRUTH = {"true": 1, "false": 0}
_HANDFUL = 20
_NFKC = partial(unicodedata.normalize, "NFKC")

log = logging.getLogger(__name__)


class LabelCell(str):
    """A label as a table holds it. Only the model tells whether 007 is a class or a text."""

    place: str

    @classmethod
    def at(cls, text: str, place: str) -> Self:
        """Make a cell whose `place` names its file and line."""
        cell = cls(text)
        cell.place = place
        return cell


class ClassName(str):
    """A label that can only be a class, as a folder's name is."""


class OutputContent(Enum):
    """What a model's first output holds, as far as its shape and name tell."""

    CLASS_SCORES = auto()
    SEQUENCE = auto()
    OTHER = auto()
    UNKNOWN = auto()


def model_gives(inputs: Sequence[Port], outputs: Sequence[Port]) -> OutputContent:
    """Work out what the first output holds. With none to go by, assume a classifier."""
    if not outputs:
        return OutputContent.CLASS_SCORES
    shape, name = outputs[0].shape, outputs[0].name.lower()
    if shape is None:
        return OutputContent.UNKNOWN
    batch = (inputs[0].shape or (None,))[0] if inputs else None
    time_first = len(shape) == 3 and shape[0] not in (None, 1, batch)
    axes = [size for size in shape[0 if time_first else 1 :] if size != 1]
    if len(axes) < 2:
        token_ids = bool(axes) and outputs[0].dtype in (np.int32, np.int64)
        return OutputContent.SEQUENCE if token_ids else OutputContent.CLASS_SCORES
    embeds = any(word in name for word in ("hidden", "embed", "feature"))
    return OutputContent.SEQUENCE if len(shape) == 3 and not embeds else OutputContent.OTHER


def column_cells(table: TextTable, column: int) -> list[LabelCell]:
    """Return each row's label as written, which is empty where it has none."""
    return [LabelCell.at(row.cells[column], table.place(row)) for row in table.rows]


def cell_values(cells: Sequence[LabelCell]) -> list[Any]:
    """Return the cells as numbers if they are numbers or booleans, and else as text."""
    texts = [str(cell) for cell in cells]
    if all(text.lower() in _TRUTH for text in texts):
        return [_TRUTH[text.lower()] for text in texts]
    if not is_numeric(texts):
        return texts
    values = numbers(texts)
    for cell, value in zip(cells, values, strict=True):
        if value is None:
            raise DataError(
                f"{cell.place}: the label {cell!r} is not a plain number like the others. "
                "Correct or remove that line."
            )
    return plain_labels(values)


def plain_labels(values: Sequence[Any]) -> list[Any]:
    """Convert labels to plain values, with whole numbers and one-hot rows as class indices."""
    labels = [_plain(value, index) for index, value in enumerate(values)]
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        return [int(label) for label in labels]
    if all(isinstance(label, np.ndarray) and _is_one_hot(label) for label in labels):
        return [int(label.argmax()) for label in labels]
    return labels


def _plain(value: Any, index: int) -> Any:
    """Convert one label to a plain value, or refuse it."""
    if isinstance(value, Boxes | Mask | TargetImage | str):
        return value
    if isinstance(value, tuple | list) and len(value) > 1 and isinstance(value[0], str):
        return tuple(value)
    if isinstance(value, Mapping):
        return _boxes(value, index)
    array = np.asarray(value)
    if array.dtype.kind in "SU" and array.size == 1:
        return str(array.astype(str).item())
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise DataError(f"The label of sample {index} is {value!r}. Correct or remove that sample.")
    return float(array.item()) if array.size == 1 else array


def _boxes(label: Mapping[str, Any], index: int) -> Boxes:
    """Read a label that is a dict of boxes and classes."""
    try:
        classes = label["classes"] if "classes" in label else label["labels"]
        crowd = label.get("crowd", label.get("iscrowd"))
        return Boxes(
            label["boxes"], classes, None, crowd, label.get("difficult"), label.get("area")
        )
    except (KeyError, ValueError, TypeError) as cause:
        raise DataError(
            f"The label of sample {index} is a dict, so it needs `boxes` (left, top, right and "
            "bottom of each) and as many `classes`."
        ) from cause


def _is_one_hot(label: Array) -> bool:
    return bool(label.ndim == 1 and np.count_nonzero(label) == 1 and label.sum() == 1)


def settle_labels(
    samples: Dataset,
    model_classes: Callable[[], Sequence[str]],
    class_count: int | None,
    offset: int | None,
    gives: OutputContent,
) -> None:
    """Leave transcriptions as text, number the named classes, and make the numbers the model's."""
    if not samples.labels:
        return
    labels = list(samples.labels)
    if all(isinstance(label, str) for label in labels):
        samples.label_texts = [str(label) for label in labels]
        if not samples.class_names and are_transcriptions(labels, gives, model_classes):
            labels = list(samples.label_texts)
        else:
            labels = (
                cell_values(labels) if isinstance(labels[0], LabelCell) else samples.label_texts
            )
            if isinstance(labels[0], str):
                is_listed = bool(samples.class_names)
                samples.class_names = _class_order(labels, samples, model_classes(), class_count)
                if offset is None and class_count and gives is OutputContent.CLASS_SCORES:
                    _check_numbering(samples.class_names, is_listed, class_count)
                labels, class_count = _positions(labels, samples.class_names), None
    if offset is None and class_count and all(isinstance(label, int) for label in labels):
        offset = _needed_offset(min(labels), max(labels), class_count)
    samples.labels = [_shifted(label, offset) for label in labels] if offset else labels


def are_transcriptions(
    labels: Sequence[Any], gives: OutputContent, model_classes: Callable[[], Sequence[str]]
) -> bool:
    """Tell whether the labels are texts that the model should write, and not names of classes."""
    if not labels or not all(isinstance(label, str) for label in labels):
        return False
    if gives is OutputContent.CLASS_SCORES or isinstance(labels[0], ClassName):
        return False
    distinct = {spelling(label) for label in labels}
    if 2 * len(distinct) <= len(labels) and (
        len(distinct) <= _HANDFUL or gives is OutputContent.UNKNOWN
    ):
        return False
    if isinstance(labels[0], LabelCell) and is_numeric(list(labels)):
        padded = any(label[:1] == "0" and label[1:].isdecimal() for label in labels)
        return gives is OutputContent.SEQUENCE or (padded and gives is OutputContent.UNKNOWN)
    return not {key(label) for label in labels} <= {*_TRUTH, *map(key, model_classes())}


def _positions(labels: list[str], names: Sequence[str]) -> list[int]:
    """Find each label's place among the names, by the strictest comparison that finds it."""
    indexes = [
        (form, {form(name): position for position, name in enumerate(names)}) for form in _FORMS
    ]
    places = {
        label: next(index[form(label)] for form, index in indexes if form(label) in index)
        for label in set(labels)
    }
    return [places[label] for label in labels]


def distinct_names(written: Iterable[str], expected: int | None = None) -> tuple[str, ...]:
    """Sort the distinct names, each in its commonest spelling unless all spellings are expected."""
    counts = Counter(written)
    usual = {spelling(name): name for name, _ in reversed(counts.most_common())}
    return tuple(sorted(counts if len(counts) == expected else usual.values(), key=_NFKC))


def _class_order(
    labels: list[str], samples: Dataset, model_classes: Sequence[str], class_count: int | None
) -> tuple[str, ...]:
    """Choose the class names in the model's order, and warn where that had to be guessed."""
    if samples.class_names:
        return samples.class_names
    if {key(label) for label in labels} <= {key(name) for name in model_classes}:
        return tuple(model_classes)
    names = distinct_names(labels, class_count)
    if class_count != len(names) or len({key(name) for name in names}) < len(names):
        log.warning(
            "The %d classes were numbered in the order of their names (%s)%s. If the model's order "
            "differs, give numbers as labels, or list its classes in a file as --labels. If they "
            "are not its classes, give --labels none.",
            len(names),
            some(names),
            f", but the model has {class_count}" if class_count not in (None, len(names)) else "",
        )
    return names


def _check_numbering(names: Sequence[str], is_listed: bool, class_count: int) -> None:
    """Refuse a name too many or too few, which shifts the numbers of the classes after it.

    The score then stays well above chance, so nothing else would notice. With far fewer names than
    outputs, the output may be an embedding, and a classifier's score falls to chance.
    """
    as_they_are = "If the numbers are right as they are, give --label-offset 0."
    if is_listed and len(names) > class_count:
        raise DataError(
            f"The class list has {len(names)} names ({some(names)}), but the model scores "
            f"{class_count} classes. Remove any line that is no class. {as_they_are}"
        )
    if not is_listed and class_count / 2 < len(names) < class_count:
        raise DataError(
            f"The data has {len(names)} classes ({some(names)}) and the model {class_count}, so "
            "the order of their names does not give their numbers. List the model's classes in a "
            f"file as --labels, give numbers as labels, or give --labels none. {as_they_are}"
        )


def _needed_offset(low: int, high: int, class_count: int) -> int:
    """Return −1 for labels that count from 1, and else 0. Warn of any that do not fit the model."""
    if low >= 1 and high == class_count:
        log.warning(
            "The labels run from %d to %d, so they were read as counting from 1.", low, high
        )
        return -1
    if low < 0 or high >= class_count:
        log.warning(
            "The labels run from %d to %d, but the model scores %d classes.", low, high, class_count
        )
    elif class_count == 1001 and low == 0:
        log.warning("The model has 1,001 classes. If 0 is the background, give --label-offset 1.")
    return 0


def _shifted(label: Any, offset: int) -> Any:
    """Add an offset to the class numbers in a label."""
    if isinstance(label, Boxes):
        return replace(label, classes=label.classes + offset, category_ids=None)
    if isinstance(label, Mask):
        return Mask(partial(_shifted_mask, label, offset), label.path)
    if isinstance(label, str | tuple | TargetImage):
        raise DataError("The labels are not class numbers. Leave --label-offset out.")
    return label + offset


def _shifted_mask(mask: Mask, offset: int) -> Array:
    classes = mask.read().astype(np.int32)
    return np.where((classes == IGNORED) | (classes + offset < 0), IGNORED, classes + offset)
