"""Defines what each file of a generative model offers, whatever its format."""

import hashlib
import math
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
Value = TypeVar("Value", bound=Hashable)

LEAST_WIDTH = 16
"""A narrower matrix is a bias table or a router, not a part of the work."""
ENCODER_STATES, TOKEN_PORTS = "encoder_hidden_states", ("input_ids", "decoder_input_ids")
FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_NARROW_TYPES = ("float8", "float4", "nf4", "int8", "uint8", "int4", "uint4", "int2", "uint2")


@dataclass(frozen=True, eq=False)
class Matrix:
    """One use of constant weights, by a MatMul or as an embedding."""

    name: str
    key: str
    """It is the same wherever these weights are used in this way, in any file."""
    weights: Array
    """A view of the file, as (outputs, inputs). An embedding has a row for each token."""
    source: Hashable
    """Identifies the tensor that it reads, within its file."""
    is_embedding: bool
    reads_encoder_states: bool = False
    """Whether a decoder runs it once on the encoder's output, and not on each token."""

    @property
    def outputs(self) -> int:
        """Return the width of its output."""
        return int(self.weights.shape[self.is_embedding])


@dataclass(frozen=True)
class StoredMatrix:
    """Describes constant weights as a file holds them, whether or not they could be encoded."""

    name: str
    digest: str
    shape: tuple[int, ...]
    """Packed weights are counted one by one. A stack of matrices has further dimensions."""
    storage: str
    """An encoding's name, such as `int4-blocks`, or else an element type, such as `float16`."""
    is_embedding: bool
    is_in_subgraph: bool
    obstacle: str | None = None
    """Why calibration cannot encode it. Only `FolderSource.stored_matrices` fills this in."""

    @property
    def key(self) -> str:
        return matrix_key(self.digest, self.is_embedding)

    @property
    def size(self) -> int:
        """Count its weights."""
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.storage in FLOAT_TYPES


def is_weight_matrix(element_type: str, shape: Sequence[int]) -> bool:
    """Tell weights from the other constants that operators read: vectors, masks and indices."""
    is_weight_type = element_type in FLOAT_TYPES or element_type.startswith(_NARROW_TYPES)
    return is_weight_type and sum(size > 1 for size in shape) >= 2


def weights_digest(stored: Array) -> str:
    """Identify weights by their content, since exports name them differently in each file."""
    digest = hashlib.sha256(np.ascontiguousarray(stored).view(np.uint8).data).hexdigest()
    return f"{digest}{stored.shape}"


def matrix_key(digest: str, is_embedding: bool) -> str:
    """Identify a use of weights. An embedding and the output layer tied to it are two uses."""
    return f"{digest}{is_embedding}"


def computed_from_encoder_alone(
    ports: Mapping[str, Value], operators: Iterable[tuple[Sequence[Value], Sequence[Value]]]
) -> set[Value]:
    """Find a decoder's values that depend on the encoder's states and on none of its own tokens.

    `operators` gives the inputs and outputs of each, in running order. Leave out those that read
    only a shape, through which everything would depend on the tokens.
    """
    if ENCODER_STATES not in ports:
        return set()
    from_encoder = {ports[ENCODER_STATES]}
    from_tokens = {ports[name] for name in TOKEN_PORTS if name in ports}
    for inputs, outputs in operators:
        for dependents in (from_encoder, from_tokens):
            if not dependents.isdisjoint(inputs):
                dependents.update(outputs)
    return from_encoder - from_tokens


Encoder: TypeAlias = Callable[[Matrix], Encoded | None]
"""Encodes a matrix, or returns None to leave it in float."""


def encoded_alike(
    matrices: Iterable[tuple[Node, Matrix]], encoder: Encoder
) -> Iterator[dict[Node, Encoded]]:
    """Encode the matrices, and group those that can run as one.

    They must read one input and get one encoding, as the query, key and value projections do.
    """
    readers: dict[Hashable, list[tuple[Node, Matrix]]] = defaultdict(list)
    for node, matrix in matrices:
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
    """Concatenate encoded matrices along their outputs."""
    if len(parts) == 1:
        return parts[0]
    integers, scales = zip(*((part.integers, part.scales) for part in parts), strict=True)
    return replace(parts[0], integers=np.concatenate(integers), scales=np.concatenate(scales))


class Part(Protocol):
    """One model file of a folder."""

    @property
    def files(self) -> Sequence[Path]:
        """List the model file first, and then the files of its weights."""

    @property
    def port_names(self) -> Collection[str]: ...

    @property
    def matrices(self) -> Sequence[Matrix]:
        """List the encodable matrices that the first step runs, in running order."""

    def stored_matrices(self, first_step_only: bool) -> Sequence[StoredMatrix]:
        """List every constant matrix that is multiplied by or looked up, once for each use.

        `first_step_only` leaves out the branch of a merged decoder that reads the KV cache.
        """

    @property
    def fusions(self) -> Collection[str]:
        """Return the names of the fusions that find something to fuse in it."""

    def write(self, path: Path, plan: FolderPlan, encoder: Encoder, is_trial: bool) -> None:
        """Write the file. A trial may keep its weights in a separate file, to save memory."""

    def write_probe(
        self,
        path: Path,
        plan: FolderPlan,
        taps: Mapping[str, str],
        offsets: Mapping[str, str],
    ) -> None:
        """Write the float model's first step, with extra ports for the matrices of these keys.

        It has the plan's rewrites and trim. A tap gives what the matrix reads. An offset, as
        (rows, outputs), is added to its result.
        """
