"""Finds a model's feed-forward and attention blocks, by how their channels flow."""

from collections.abc import Set
from dataclasses import dataclass

from narrowgauge.graph import Kind
from narrowgauge.graph.editor import ELEMENTWISE, Editor, Node, Op
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import Layer, Network, Role

_CORES = (Op.SOFTMAX, Op.ATTENTION)
_QUERY_KEY_VALUE = 3


@dataclass(frozen=True)
class Attention:
    """The parts of an attention block that a pass has to adapt."""

    core: Node
    """The softmax, or a fused attention operator."""
    query: Layer
    key: Layer
    """The key projection.

    It is the same layer as `query` where one makes queries, keys and values.
    """
    splits: tuple[Node, ...]
    join: Node
    """The reshapes into heads (`splits`) and back (`join`)."""
    idle: tuple[Node, ...]
    """Reshapes that leave the heads' results as they are, which PyTorch's SDPA exports."""


@dataclass(frozen=True)
class Block:
    """A feed-forward or attention block: neurons or heads that only its last layer reads."""

    projections: tuple[Layer, ...]
    inner: tuple[Node, ...]
    last: Layer
    width: int
    """The channels of each neuron or head."""
    residual: Node | None
    """The addition that joins its result to the residual stream, perhaps after a scaling."""
    stream: str | None
    """That addition's other input."""
    attention: Attention | None = None

    @property
    def name(self) -> str:
        return self.last.name

    @property
    def units(self) -> int:
        assert self.last.weights is not None
        return self.last.weights.inputs // self.width

    def tails(self, heads: int) -> dict[Node, tuple[int, ...]]:
        """Return each reshape's sizes after the second axis, for so many heads.

        A 0 keeps a size.
        """
        if self.attention is None:
            return {}
        parts = (_QUERY_KEY_VALUE,) if len(self.projections) == 1 else ()
        splits = dict.fromkeys(self.attention.splits, (*parts, heads, self.width))
        idle = dict.fromkeys(self.attention.idle, (0, self.width))
        return splits | idle | {self.attention.join: (heads * self.width,)}


def blocks_of(editor: Editor, network: Network) -> list[Block]:
    """Find the blocks, in running order."""
    linear = {
        layer.outputs[0]: layer
        for layer in network.layers
        if layer.role is Role.WEIGHTED and layer.kind is Kind.MATMUL
        if Precision.INT8 in layer.precisions and layer.subgraph is None
    }
    of_linear = {node for layer in linear.values() for node in nodes_of(layer, editor)}
    between = set(editor.downstream(linear, until=of_linear))
    blocks = (_ending_in(last, editor, linear, between) for last in linear.values())
    return [block for block in blocks if block]


def nodes_of(layer: Layer, editor: Editor) -> list[Node]:
    """Return a layer's MatMul, and then the addition of its bias if that is a node of its own."""
    return [editor.by_name[name] for name in (layer.name, *layer.folded) if name in editor.by_name]


def _ending_in(
    last: Layer, editor: Editor, linear: dict[str, Layer], between: Set[Node]
) -> Block | None:
    """Find the block that ends in this layer.

    `between` holds the nodes that a linear layer's values reach before the next linear layer.
    """

    def stays_inside(tensors: tuple[str, ...], region: Set[Node]) -> bool:
        readers = (
            node for tensor in tensors for node in editor.consumers[tensor] if tensor in node.data
        )
        first = next(readers, None)
        is_enclosed = first in region and all(node in region for node in readers)
        return is_enclosed and editor.outputs.isdisjoint(tensors)

    own = editor.by_name[last.name]
    inner = tuple(
        editor.region_before(
            own, lambda node, region: node in between and stays_inside(node.outputs, region)
        )
    )
    region = {*inner, own}
    read = dict.fromkeys([*(tensor for node in inner for tensor in node.data), *last.inputs])
    projections = tuple(linear[tensor] for tensor in read if tensor in linear)
    made = [layer.outputs[0] for layer in projections]
    makers = (editor.producers.get(tensor) for tensor in read)
    is_closed = all(maker in region for maker in makers if maker in between) and all(
        stays_inside((tensor,), region) for tensor in made
    )
    if not (projections and is_closed) or own.has_activation:
        return None
    tensors = {*made, *(tensor for node in inner for tensor in node.outputs)}
    assert last.weights is not None
    widths = {
        projection.weights.outputs / last.weights.inputs
        for projection in projections
        if projection.weights
    }
    residual = _residual(editor, last.outputs[0])
    if widths == {1} and all(_keeps_channels(editor, node, tensors) for node in inner):
        return Block(projections, inner, last, 1, *residual)
    if widths != {_QUERY_KEY_VALUE / len(projections)}:
        return None
    attention = _attention(editor, projections, inner, last)
    return attention and Block(projections, inner, last, attention[0], *residual, attention[1])


def _keeps_channels(editor: Editor, node: Node, inside: set[str]) -> bool:
    """Say whether the node works on each channel alone, with at most a constant for each."""

    def is_constant(tensor: str) -> bool:
        return (values := editor.constant(tensor)) is not None and set(values.shape[:-1]) <= {1}

    return node.op in ELEMENTWISE and all(
        operand in inside or is_constant(operand) for operand in node.data
    )


def _residual(editor: Editor, tensor: str) -> tuple[Node | None, str | None]:
    """Find the addition that takes this result into the residual stream, and its other input."""
    while len(readers := editor.readers(tensor)) == 1 and tensor not in editor.outputs:
        (node,) = readers
        others = [
            operand
            for operand in node.data
            if operand != tensor and editor.constant(operand) is None
        ]
        if node.op is Op.ADD and others and len(editor.shape(others[0]) or "??") > 1:
            return node, others[0]
        if node.op not in (Op.ADD, Op.MULTIPLY) or others:
            break
        tensor = node.outputs[0]
    return None, None


def _attention(
    editor: Editor, projections: tuple[Layer, ...], inner: tuple[Node, ...], last: Layer
) -> tuple[int, Attention] | None:
    """Recognise attention among the inner nodes. Return the width of a head, and its parts."""
    cores = [node for node in inner if node.op in _CORES]
    reshapes = [node for node in inner if node.op is Op.RESHAPE]
    if len(cores) != 1 or not reshapes:
        return None
    (core,), join = cores, reshapes[-1]
    own = editor.by_name[last.name]
    paths = (editor.downstream(layer.outputs, until={core, own}) for layer in projections)
    first_reshapes = (next((node for node in path if node in reshapes), None) for path in paths)
    splits = tuple(filter(None, first_reshapes))
    matmuls = [node for node in inner[: inner.index(core)] if node.op is Op.PRODUCT]
    scores = core if core.op is Op.ATTENTION else matmuls[0] if len(matmuls) == 1 else None
    tails = {_target(editor, node)[2:] for node in splits}
    if scores is None or len(set(splits) - {join}) != len(projections) or len(tails) != 1:
        return None
    assert last.weights is not None
    (tail,), channels = tails, last.weights.inputs
    parts = (_QUERY_KEY_VALUE,) if len(projections) == 1 else ()
    if len(_target(editor, join)) != 3 or len(tail) != len(parts) + 2 or tail[:-2] != parts:
        return None
    if not (width := tail[-1] or (tail[-2] and channels // tail[-2])) or channels % width:
        return None
    query, key = (
        [layer for layer in projections if _reaches(editor, layer, tensor, until={scores, own})]
        for tensor in scores.inputs[:2]
    )
    if len(query) != 1 or len(key) != 1:
        return None
    idle = tuple(reshape for reshape in reshapes[:-1] if _restates(editor, reshape, width))
    return width, Attention(core, query[0], key[0], splits, join, idle)


def _restates(editor: Editor, reshape: Node, width: int) -> bool:
    """Say whether a reshape of the heads' results leaves their shape as it is."""
    maker = editor.producers.get(reshape.inputs[0])
    before, after = (editor.shape(ends[0]) or () for ends in (reshape.inputs, reshape.outputs))
    is_result = maker is not None and maker.op in (Op.PRODUCT, Op.ATTENTION)
    return is_result and before == after and after[3:] == (width,)


def _reaches(editor: Editor, source: Layer, tensor: str, until: Set[Node]) -> bool:
    return any(tensor in node.outputs for node in editor.downstream(source.outputs[:1], until))


def _target(editor: Editor, reshape: Node) -> tuple[int | None, ...]:
    """Return a reshape's target, as far as it is fixed. Exporters join it from single numbers."""
    shape, maker = editor.shape(reshape.outputs[0]), editor.producers.get(reshape.inputs[-1])
    if maker is None or maker.op is not Op.CONCAT or (shape and shape[-1]):
        return shape or ()
    sizes: list[int | None] = []
    for part in map(editor.constant, maker.inputs):
        sizes += [None] if part is None else [n if n > 0 else None for n in part.ravel().tolist()]
    return tuple(sizes)
