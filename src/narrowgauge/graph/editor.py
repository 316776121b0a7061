"""What a pass may know of a model in any format, and the edits that it may make."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from narrowgauge.graph.tensor import Array, Shape


class Op(Enum):
    """Canonical operators. One with settings that no pass expects is OTHER."""

    ELEMENTWISE = auto()
    MATMUL = auto()
    """Its one input, times a matrix."""
    ALONG_AXES = auto()
    """A normalization or a reduction."""
    PICK = auto()
    """Takes one position of an axis."""
    SLICE = auto()
    CONCAT = auto()
    TRANSPOSE = auto()
    PAD = auto()
    """With zeros. Its amounts are in slot 1, a row for each axis."""
    CONVOLUTION = auto()
    """In 2D, with one group and no dilation. Its weights are in slot 1."""
    OTHER = auto()


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    """In the format's slots."""
    outputs: tuple[str, ...]
    axes: tuple[int, ...] = ()
    """Those that it works along; a transpose's order; a convolution's axis of channels."""
    slices: Mapping[int, slice] = field(default_factory=dict, hash=False)
    """By axis."""


class Editor(ABC):
    """What it tells is of the model as it was before any edit."""

    def __init__(self, nodes: Iterable[Node], outputs: Iterable[str]) -> None:
        """`outputs` are all the tensors that something other than these nodes reads."""
        self.nodes, self.outputs = list(nodes), set(outputs)
        self.producers = {tensor: node for node in self.nodes for tensor in node.outputs}
        self.consumers: dict[str, set[Node]] = defaultdict(set)
        for node in self.nodes:
            for tensor in node.inputs:
                self.consumers[tensor].add(node)

    @abstractmethod
    def shape(self, tensor: str) -> Shape | None:
        """None where it is not known."""

    @abstractmethod
    def is_row(self, tensor: str) -> bool:
        """Whether it is broadcast along every axis but the last."""

    @abstractmethod
    def constant(self, tensor: str) -> Array | None:
        """None where it is computed."""

    @abstractmethod
    def connect(self, node: Node, slot: int, tensor: str) -> None:
        """Make the node read this tensor."""

    @abstractmethod
    def add_constant(self, name: str, values: Array) -> str:
        """Gives the name that it got."""

    @abstractmethod
    def add_pick(self, before: Node, tensor: str, axis: int, position: int) -> str:
        """Insert a node that takes one position and keeps the axis. Gives its result."""

    @abstractmethod
    def resize(self, tensor: str, sizes: Mapping[int, int]) -> None:
        """Record that edits have changed these axes."""

    @abstractmethod
    def spread_window(self, convolution: Node, factor: int) -> None:
        """Multiply its strides and its padding, for weights whose window has grown so."""


def slices_by_axis(*settings: Sequence[int] | None) -> dict[int, slice]:
    """From the starts, stops, steps and axes. Empty unless all are constant."""
    known = [each for each in settings if each is not None]
    if len(known) != 4 or len(set(map(len, known))) != 1:
        return {}
    return {axis: slice(start, stop, step) for start, stop, step, axis in zip(*known, strict=True)}
