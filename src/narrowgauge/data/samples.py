"""Samples and their labels, whatever they were read from.

A transcription is a `str`. A question's answers, or the tags of a text's words, are a tuple.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from narrowgauge.graph.tensor import Array

IGNORED = 255
"""The class of mask pixels that no metric counts."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The objects in one picture, one row each."""

    xyxy: Array
    """Left, top, right and bottom, in the original picture's pixels."""
    classes: Array
    """Counted from 0, without gaps."""
    scores: Array | None = None
    crowd: Array | None = None
    difficult: Array | None = None
    area: Array | None = None
    """As annotated, where that is not the box's own: COCO gives the outline's."""
    category_ids: tuple[int, ...] | None = None
    """The annotation file's id for each class, for models that predict those (COCO's 1 to 90)."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "xyxy", np.asarray(self.xyxy, np.float64).reshape(-1, 4))
        types = {"classes": np.int64, "scores": float, "crowd": bool, "difficult": bool}
        for name, dtype in {**types, "area": float}.items():
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, np.asarray(values, dtype).reshape(len(self)))

    def __len__(self) -> int:
        return len(self.xyxy)


@dataclass(frozen=True, eq=False)
class Mask:
    """A class for each pixel of the original picture. `read()` gives it, height by width."""

    read: Callable[[], Array]
    path: Path | None = None
    """Its file, if it has one: a grey target picture can look like a mask."""


@dataclass(frozen=True, eq=False)
class Picture:
    """The picture that the model should give. `read()` is uint8: height, width and channels."""

    read: Callable[[], Array]


@dataclass(frozen=True)
class Annotations:
    """Labels by picture, whatever file they came from."""

    labels: dict[str, Any]
    """By the picture's name as written: with or without its folders and its suffix."""
    class_names: tuple[str, ...] | None = None
    files: list[Path] = field(default_factory=list)
    groups: dict[str, str] | None = None
    """By the same names as the labels."""


@dataclass(frozen=True)
class Stream:
    """What follows a sample's first step."""

    steps: tuple[Mapping[str, Array], ...]
    """The inputs of each further step, without the state."""
    state: Mapping[str, str]
    """For each input that holds state, the output that gives its next value."""
    unscored: frozenset[str]
    """Those outputs, unless the model has no others."""


@dataclass(frozen=True)
class Sample:
    """One sample, ready to run: each input has the model's type and a batch axis of 1."""

    name: str
    inputs: Mapping[str, Array]
    label: Any = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """For metrics and views. A picture has `path` and `geometry`. Text has `text`, `texts` and
    `token_mask`; a joined pair, `offsets` into its second text; tagged words, `word_ids`. Those two
    are -1 for other tokens. `label_text` is the label as written, if it was text. In ranking
    data, `query` is the first text."""
    second: "Sample | None" = None
    """The other text of a pair whose two texts run separately."""
    stream: Stream | None = None
    """Where the sample is a sequence. `inputs` are then its first step, with the initial state."""


class Samples(Protocol):
    """Samples by position. Memory does not grow with their number."""

    def __len__(self) -> int: ...

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        """The samples in the order asked for, prepared ahead of the caller."""


def spread_positions(total: int, wanted: int) -> list[int]:
    """Pick one position at random from each equal part, since data may be sorted or interleaved."""
    count, rng = min(total, wanted), random.Random(0)
    return [
        rng.randrange(position * total // count, (position + 1) * total // count)
        for position in range(count)
    ]
