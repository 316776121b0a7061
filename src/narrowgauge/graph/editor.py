"""What a pass may know of a model in any format, and the edits that it may make."""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from narrowgauge.graph.tensor import Array, Shape


class Op(Enum):
    """Canonical operators. One with settings that no pass expects is OTHER."""

    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    ELEMENTWISE = auto()
    """Any other elementwise operator."""
    SELECT = auto()
    """A test for NaN or a choice between two operands, position by position."""
    MATMUL = auto()
    """A MatMul of one activation and a constant matrix."""
    PRODUCT = auto()
    """A MatMul of two batches of matrices. Its axes are the one that is summed over in each."""
    SOFTMAX = auto()
    """A softmax along the last axis."""
    ATTENTION = auto()
    """Attention over queries, keys and values, with an optional addend to the scores in slot 3."""
    ALONG_AXES = auto()
    """A normalization or a reduction."""
    PICK = auto()
    """Takes one position of an axis."""
    SLICE = auto()
    CONCAT = auto()
    TRANSPOSE = auto()
    RESHAPE = auto()
    """A reshape, whose target is in slot 1.

    In one that a pass adds, a size of 0 keeps the input's.
    """
    SHAPE = auto()
    """Reads only its input's shape. One that a pass adds gives the sizes as floats."""
    PAD = auto()
    """Pads with zeros. Its amounts are in slot 1, a row for each axis."""
    CONVOLUTION = auto()
    """A 2D convolution with one group and no dilation. Its weights are in slot 1."""
    WINDOW = auto()
    """Any other convolution, or a pool."""
    OTHER = auto()

    # Passes may add the following, but they count as OTHER or ELEMENTWISE when a model is read.
    LOG = auto()
    SQRT = auto()
    FLOOR = auto()
    TO_FLOAT = auto()
    MAXIMUM = auto()
    """Takes the larger of two operands, position by position."""
    EQUAL = auto()
    """Gives 1.0 where its operands are equal, and 0.0 elsewhere."""
    SUM = auto()
    MAX = auto()
    """SUM and MAX keep the axes that they reduce."""
    RANK = auto()
    """An argsort of the last axis, from the largest value down."""
    GATHER_EACH = auto()
    """Gathers along axis 1, with a row of positions for each sample of the batch."""
    RESIZE = auto()
    """Resizes two axes bilinearly: to its sizes, or else to those in slot 1."""
    PACK = auto()
    """Keeps the tokens that the mask in slot 1 marks as real, as a batch of one."""
    UNPACK = auto()
    """Undoes PACK. Padding gets a copy of some real token."""
    TRIM = auto()
    """Cuts axis 1 after the last token that the mask in slot 1 marks as real, in any row.

    Nothing is cut if a row has no real token. A format may keep a few positions more.
    """
    UNTRIM = auto()
    """Undoes TRIM. What was cut gets a copy of the last position."""
    KEEP = auto()
    """Keeps the positions of an axis at which the vector in slot 1 is not zero."""


ELEMENTWISE = (Op.ADD, Op.MULTIPLY, Op.DIVIDE, Op.ELEMENTWISE)


@dataclass(frozen=True)
class Node:
    """One operator, in terms that are the same for every format."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    """The input tensors, in the format's own order."""
    outputs: tuple[str, ...]
    axes: tuple[int, ...] = ()
    """The axes that it works along, a transpose's order, or a convolution's axis of channels."""
    slices: Mapping[int, slice] = field(default_factory=dict, hash=False)
    """The slice that it takes along each axis."""
    sizes: tuple[int, ...] = ()
    """A window's stride along each axis; the target of a RESHAPE or RESIZE that is added."""
    has_activation: bool = False
    """Whether an activation function is fused into it."""

    def __hash__(self) -> int:
        return hash(self.name)  # hashing every input would be slow for a wide concatenation

    @cached_property
    def data(self) -> tuple[str, ...]:
        """Return the inputs whose values reach its outputs."""
        count = {Op.SHAPE: 0, Op.RESHAPE: 1}.get(self.op, len(self.inputs))
        return tuple(filter(None, self.inputs[:count]))


class Editor(ABC):
    """Lets a pass read and edit a model. What it reads is the model before any edit."""

    has_open_shapes = True
    """Whether a size may be left for the runtime to find."""

    def __init__(self, nodes: Iterable[Node], outputs: Iterable[str]) -> None:
        """Index the nodes. `outputs` are all the tensors that something else reads."""
        self.nodes, self.outputs = list(nodes), set(outputs)
        self.by_name = {node.name: node for node in self.nodes}
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self.producers = {tensor: node for node in self.nodes for tensor in node.outputs}
        self.consumers: dict[str, set[Node]] = defaultdict(set)
        for node in self.nodes:
            for tensor in node.inputs:
                self.consumers[tensor].add(node)

    def readers(self, tensor: str) -> list[Node]:
        """List the nodes that read the tensor's values, in a fixed order."""
        nodes = (node for node in self.consumers[tensor] if tensor in node.data)
        return sorted(nodes, key=lambda node: node.name)

    def downstream(self, tensors: Iterable[str], until: Container[Node] = ()) -> list[Node]:
        """List the nodes that these values reach without passing `until`, in running order."""
        reached, waiting = set[Node](), list(tensors)
        while waiting:
            tensor = waiting.pop()
            for node in self.consumers[tensor]:
                if node not in reached and node not in until and tensor in node.data:
                    reached.add(node)
                    waiting += node.outputs
        return sorted(reached, key=self._positions.__getitem__)

    def region_before(self, last: Node, admits: Callable[[Node, Set[Node]], bool]) -> list[Node]:
        """Grow a region backward from `last`, and list it in running order, without `last`.

        `admits` gets each node that feeds the region, and the region so far. Later nodes are
        asked first, so all of a node's readers have been decided. The walk goes no further than
        the nodes that are refused, so its cost follows the region's size and not the model's.
        """
        region, asked, latest_first = {last}, set[Node](), list[int]()

        def queue_makers(node: Node) -> None:
            for tensor in filter(None, node.inputs):
                if (maker := self.producers.get(tensor)) and maker not in asked:
                    asked.add(maker)
                    heapq.heappush(latest_first, -self._positions[maker])

        queue_makers(last)
        while latest_first:
            node = self.nodes[-heapq.heappop(latest_first)]
            if admits(node, region):
                region.add(node)
                queue_makers(node)
        return sorted(region - {last}, key=self._positions.__getitem__)

    def redirect(self, old: str, new: str, readers: Iterable[Node] | None = None) -> None:
        """Make these nodes, or else all that read the old tensor, read the new one."""
        for node in self.consumers[old] if readers is None else readers:
            for slot in (position for position, tensor in enumerate(node.inputs) if tensor == old):
                self.connect(node, slot, new)

    @abstractmethod
    def shape(self, tensor: str) -> Shape | None:
        """Return the tensor's shape, or None if it is not known."""

    @abstractmethod
    def is_row(self, tensor: str) -> bool:
        """Say whether the tensor is broadcast along every axis but the last."""

    @abstractmethod
    def constant(self, tensor: str) -> Array | None:
        """Return the tensor's values, or None if it is computed."""

    @abstractmethod
    def equation(self, node: Node) -> str | None:
        """Return an Einsum equation for a product that is not just an activation times a matrix."""

    @abstractmethod
    def connect(self, node: Node, slot: int, tensor: str) -> None:
        """Make the node read this tensor."""

    @abstractmethod
    def add_constant(self, name: str, values: Array) -> str:
        """Add a constant, and return the name that it got."""

    @abstractmethod
    def add_pick(self, before: Node, tensor: str, axis: int, position: int) -> str:
        """Insert a node that takes one position and keeps the axis. Return its result."""

    @abstractmethod
    def add(self, node: Node, shape: Shape) -> str:
        """Insert a node with one result of this shape. Return the name that the result got."""

    @abstractmethod
    def retarget(self, reshape: Node, sizes: tuple[int, ...], shape: Shape) -> None:
        """Make it reshape to these sizes, where 0 keeps the input's. That comes to `shape`."""

    @abstractmethod
    def replace_output(self, old: str, new: str) -> None:
        """Make the model give `new`, which is computed from `old`, under the port's name."""

    @abstractmethod
    def set_sizes(self, tensor: str, sizes: Mapping[int, int | None]) -> None:
        """Record that edits have changed these axes. None is for `has_open_shapes` only."""

    def open_outputs(self) -> None:  # noqa: B027
        """Let the outputs take other sizes, in a format that holds them to the declared ones."""

    def resize(self, tensor: str, sizes: Mapping[int, int]) -> None:
        """Record new sizes for a tensor that no longer stands for what it did."""
        self.set_sizes(tensor, sizes)

    @abstractmethod
    def spread_window(self, convolution: Node, factor: int) -> None:
        """Multiply its strides and its padding, for weights whose window has grown so."""


def slices_by_axis(*settings: Sequence[int] | None) -> dict[int, slice]:
    """Build slices from starts, stops, steps and axes, or none unless all are constant."""
    known = [setting for setting in settings if setting is not None]
    if len(known) != 4 or len(set(map(len, known))) != 1:
        return {}
    return {axis: slice(start, stop, step) for start, stop, step, axis in zip(*known, strict=True)}
