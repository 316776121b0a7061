"""A generative model's folder as Optimum exports it, and what each of its files offers."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from narrowgauge.formats.beside import release_all
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.folder_plan import Encoded, FolderPlan

Node = TypeVar("Node", bound=Hashable)

LEAST_WIDTH = 16
"""A narrower matrix is a bias table or a router, not a part of the work."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """Constant weights, where one operator multiplies by them or looks up their rows."""

    name: str
    key: str
    """The same wherever these weights are used in this way, in any file."""
    weights: Array
    """(outputs, inputs), or a row for each token. It is a view of the file."""
    source: Hashable
    """What it reads, within its file."""
    is_embedding: bool

    @property
    def outputs(self) -> int:
        """The width of what it gives."""
        return int(self.weights.shape[self.is_embedding])


def matrix_key(stored: Array, is_embedding: bool) -> str:
    """Exports name the same weights differently in each file, so they go by their content."""
    digest = hashlib.sha256(np.ascontiguousarray(stored).view(np.uint8).data).hexdigest()
    return f"{digest}{stored.shape}{is_embedding}"


Encoder: TypeAlias = Callable[[Matrix], Encoded | None]
"""None leaves it in float."""


def encoded_alike(
    found: Iterable[tuple[Node, Matrix]], encoder: Encoder
) -> Iterator[dict[Node, Encoded]]:
    """Those that read one input alike, as the query, key and value do, and can become one."""
    readers: dict[Hashable, list[tuple[Node, Matrix]]] = defaultdict(list)
    for node, matrix in found:
        readers[(node,) if matrix.is_embedding else matrix.source].append((node, matrix))
    for members in readers.values():
        alike: dict[Hashable, dict[Node, Encoded]] = defaultdict(dict)
        for node, matrix in members:
            if encoded := encoder(matrix):
                smoothing = None if encoded.smoothing is None else encoded.smoothing.tobytes()
                alike[encoded.encoding, smoothing][node] = encoded
        yield from alike.values()
        release_all()


def joined(parts: Sequence[Encoded]) -> Encoded:
    """With the outputs of each, one after another."""
    if len(parts) == 1:
        return parts[0]
    integers, scales = zip(*((each.integers, each.scales) for each in parts), strict=True)
    return replace(parts[0], integers=np.concatenate(integers), scales=np.concatenate(scales))


class Part(Protocol):
    """One model file of a folder."""

    @property
    def files(self) -> Sequence[Path]:
        """Itself first, and then its weights."""

    @property
    def port_names(self) -> Collection[str]: ...

    @property
    def matrices(self) -> Sequence[Matrix]:
        """In running order."""

    @property
    def rewrites(self) -> Sequence[tuple[str, ...]]:
        """The sets that are worth trying, the boldest first."""

    def write(self, path: Path, plan: FolderPlan, encoder: Encoder, is_trial: bool) -> None:
        """A trial may keep its weights in a further file, which takes far less memory."""

    def write_probe(
        self,
        path: Path,
        rewrites: Sequence[str],
        taps: Mapping[str, str],
        offsets: Mapping[str, str],
    ) -> None:
        """The float model's first step, with further ports that are named by matrix key.

        A tap gives what the matrix reads. An offset, as (rows, outputs), is added to its result.
        """
