"""Samples, whatever they were read from."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from narrowgauge.graph.tensor import Array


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


class Samples(Protocol):
    """Samples by position. Memory does not grow with their number."""

    @property
    def labelled(self) -> bool: ...

    @property
    def labels_unasked(self) -> bool:
        """Whether the labels only lay with the data, and the user did not name them."""

    def __len__(self) -> int: ...

    def fingerprint(self, index: int) -> bytes:
        """Equal for samples with the same decoded content."""

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        """The samples in the order asked for, prepared ahead of the caller."""
