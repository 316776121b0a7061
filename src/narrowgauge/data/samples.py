"""Defines samples and their labels, whatever they were read from.

A transcription is a `str`. A question's answers, or the tags of a text's words, are a tuple.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from narrowgauge.graph.tensor import Array

IGNORED = 255
"""The class of mask pixels that no metric counts."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The objects in one image, one row each."""

    xyxy: Array
    """Left, top, right and bottom, in the original image's pixels."""
    classes: Array
    """The class numbers, counted from 0 without gaps."""
    scores: Array | None = None
    crowd: Array | None = None
    difficult: Array | None = None
    area: Array | None = None
    """The annotated areas, where they are not the boxes' own: COCO gives the outlines'."""
    category_ids: tuple[int, ...] | None = None
    """The annotation file's id for each class, for models that predict those (COCO's 1 to 90)."""
    outlines: Array | None = None
    """Each object's polygon, as x and y. A shorter one repeats its last point."""
    keypoints: Array | None = None
    """Each object's points, as x, y and any visibility, which is 0 for an unlabelled one."""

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
    """A class for each pixel of the original image. `read()` gives it, height by width."""

    read: Callable[[], Array]
    path: Path | None = None
    """Its file, if it has one: a grey target image can look like a mask."""


@dataclass(frozen=True, eq=False)
class TargetImage:
    """The image that the model should give. `read()` gives uint8 height, width and channels."""

    read: Callable[[], Array]


@dataclass(frozen=True)
class Annotations:
    """Labels by image, whatever file they came from."""

    labels: dict[str, Any]
    """The labels by each image's name as written, with or without its folders and its suffix."""
    class_names: tuple[str, ...] | None = None
    files: list[Path] = field(default_factory=list)
    groups: dict[str, str] | None = None
    """The groups, by the same names as the labels."""


@dataclass(frozen=True)
class Stream:
    """The steps that follow a sample's first."""

    steps: tuple[Mapping[str, Array], ...]
    """The inputs of each further step, without the state."""
    state: Mapping[str, str]
    """For each input that holds state, the output that gives its next value."""
    unscored: frozenset[str]
    """The outputs that hold state, and so are not scored, unless the model has no others."""


@dataclass(frozen=True)
class Sample:
    """One sample, ready to run: each input has the model's type and a batch axis of 1."""

    name: str
    inputs: Mapping[str, Array]
    label: Any = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """What metrics and views need to know about the sample.

    An image has `path` and `geometry`. Text has `text`, `texts` and `token_mask`. A joined pair has
    `offsets` into its second text, and tagged words have `word_ids`; both are -1 for other tokens.
    `label_text` is the label as written, if it was text. In ranking data, `query` is the first
    text.
    """
    second: "Sample | None" = None
    """The other text of a pair whose two texts run separately."""
    stream: Stream | None = None
    """It is set for a sequence, whose `inputs` are then the first step with the initial state."""


class Samples(Protocol):
    """Samples by position. Memory does not grow with their number."""

    def __len__(self) -> int: ...

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        """Yield the samples in the order asked for, prepared ahead of the caller."""


def spread_positions(total: int, wanted: int) -> list[int]:
    """Pick one position at random from each equal part, since data may be sorted or interleaved."""
    count, rng = min(total, wanted), random.Random(0)
    return [
        rng.randrange(position * total // count, (position + 1) * total // count)
        for position in range(count)
    ]


@dataclass(frozen=True)
class Subset:
    """Some of a set's samples, by their positions in it."""

    samples: Samples
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        return self.samples.read(self.positions[index] for index in indices)
