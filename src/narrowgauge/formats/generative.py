"""A generative model's folder as Optimum exports it, and what each of its files offers."""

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
    """Constant weights, where one operator multiplies by them or looks up their rows."""

    name: str
    key: str
    """The same wherever these weights are used in this way, in any file."""
    weights: Array
    """(outputs, inputs), or a row for each token. It is a view of the file."""
    source: Hashable
    """What it reads, within its file."""
    is_embedding: bool
    reads_encoder_states: bool = False
    """In a decoder, it runs once on the encoder's output, and not on each token."""

    @property
    def outputs(self) -> int:
        """The width of what it gives."""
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
        """The number of weights."""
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
    integers, scales = zip(*((part.integers, part.scales) for part in parts), strict=True)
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
        """The matrices that the first step runs and that can be encoded, in running order."""

    def stored_matrices(self, first_step_only: bool) -> Sequence[StoredMatrix]:
        """List every constant matrix that is multiplied by or looked up, once for each use.

        `first_step_only` leaves out the branch of a merged decoder that reads the KV cache.
        """

    @property
    def fusions(self) -> Collection[str]:
        """Return the names of the fusions that find something to fuse in it."""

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
