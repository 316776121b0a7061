"""Presents an ONNX model to the shared passes, in their canonical operators."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing import editor
from narrowgauge.formats.onnx.quantizing.editor import array_of, attribute, name_of, operand
from narrowgauge.formats.onnx.quantizing.spelling import spelled_out
from narrowgauge.formats.onnx.shapes import infer_shapes
from narrowgauge.formats.onnx.view import values_of
from narrowgauge.graph.editor import Editor, Node, Op, slices_by_axis
from narrowgauge.graph.layers import matmul_equation
from narrowgauge.graph.tensor import Array, Shape

# Stored Plans rely on what a pass makes of this: widen it only for a pass with a new name.
_ELEMENTWISE = (
    *("Sub", "Pow", "Sqrt", "Reciprocal", "Neg", "Cast"),
    *("Erf", "Gelu", "Relu", "Sigmoid", "Tanh"),
)
_PLAIN = {
    "Add": Op.ADD,
    "Mul": Op.MULTIPLY,
    "Div": Op.DIVIDE,
    **dict.fromkeys(("IsNaN", "Where"), Op.SELECT),
    "Reshape": Op.RESHAPE,
    "Shape": Op.SHAPE,
    "Size": Op.SHAPE,
}


class OnnxEditor(Editor):
    """Implements the passes' graph editor for an ONNX model."""

    def __init__(self, model: ir.Model, within: editor.ModelEditor | None = None) -> None:
        """View the main graph, or else the graph that `within` edits."""
        self._editor = within or editor.ModelEditor(model)
        graph = self._editor.graph
        self._model, self._edited = model, list[ir.Node]()
        self._nodes = {name_of(node): node for node in graph}
        self._values = {name_of(value): value for value in values_of(graph)}
        outside = (
            name
            for name, value in self._values.items()
            if value.is_graph_output() or any(use.node.graph is not graph for use in value.uses())
        )
        super().__init__(map(_canonical, graph), outside)

    def shape(self, tensor: str) -> Shape | None:
        return _shape(self._values.get(tensor))

    def is_row(self, tensor: str) -> bool:
        return (shape := self.shape(tensor)) is not None and len(shape) <= 1

    def constant(self, tensor: str) -> Array | None:
        return array_of(self._values[tensor])

    def equation(self, node: Node) -> str | None:
        own = self._nodes[node.name]
        if editor.is_standard(own, "Einsum"):
            return str(attribute(own, "equation"))
        if not editor.is_standard(own, "MatMul"):
            return None
        first, second = map(self.shape, node.inputs)
        if not (first and second) or (len(second) < 3 and array_of(own.inputs[0]) is None):
            return None
        return matmul_equation((len(first), len(second)), False, False)

    def connect(self, node: Node, slot: int, tensor: str) -> None:
        self._editor.set_input(self._nodes[node.name], slot, self._values[tensor])
        self._edited.append(self._nodes[node.name])

    def add_constant(self, name: str, values: Array) -> str:
        return self._known(self._editor.constant(name, values))

    def add_pick(self, before: Node, tensor: str, axis: int, position: int) -> str:
        value = self._values[tensor]
        inputs = [
            value,
            self._editor.constant(f"{tensor}/position", np.array([position], np.int64)),
        ]
        name = f"{name_of(value)}/token"
        picked = self._editor.value(self._nodes[before.name], "Gather", inputs, name, axis=axis)
        picked.type, picked.shape = value.type, _resized(value, {axis: 1})
        return self._known(picked)

    def add(self, node: Node, shape: Shape) -> str:
        inputs = [self._values[name] for name in node.inputs]
        result = spelled_out(self._editor, node, inputs, len(shape))
        result.shape = ir.Shape(shape)
        if node.op in (Op.PRODUCT, Op.TRANSPOSE, Op.RESHAPE):
            result.type = inputs[0].type
        return self._known(result)

    def retarget(self, reshape: Node, sizes: tuple[int, ...], shape: Shape) -> None:
        target = self.add_constant(f"{reshape.name}/target", np.array(sizes, np.int64))
        self.connect(reshape, 1, target)
        self._nodes[reshape.name].attributes.pop("allowzero", None)

    def replace_output(self, old: str, new: str) -> None:
        value = self._values[old]
        own = (use.node for use in value.uses() if use.node.graph is self._editor.graph)
        self._editor.hand_over(value, self._values[new], list(own))

    def set_sizes(self, tensor: str, sizes: Mapping[int, int | None]) -> None:
        """Do nothing, since `finish` infers all shapes anew."""

    def open_outputs(self) -> None:
        for value in self._model.graph.outputs:
            value.shape = None

    def finish(self) -> None:
        """Sort the nodes into running order, and infer the shapes that the edits made stale."""
        graph, stale = self._model.graph, set(self._edited)
        graph.sort()
        for node in graph:
            if node in stale or any(
                source and source.producer() in stale for source in node.inputs
            ):
                stale.add(node)
                for value in (output for output in node.outputs if not output.is_graph_output()):
                    value.shape = None
        editor.drop_unused(self._model)
        ports = [output.shape for output in graph.outputs]
        infer_shapes(self._model)
        for value, shape in zip(graph.outputs, ports, strict=True):
            value.shape = shape or value.shape

    def resize(self, tensor: str, sizes: Mapping[int, int]) -> None:
        value = self._values[tensor]
        value.shape = _resized(value, sizes)
        self._editor.rename(value, f"{tensor}/token")  # no longer the tensor that had this name

    def spread_window(self, convolution: Node, factor: int) -> None:
        node = self._nodes[convolution.name]
        node.attributes.pop("kernel_shape", None)
        for key, default in (("strides", [1, 1]), ("pads", [0] * 4)):
            spread = [factor * size for size in attribute(node, key, default)]
            node.attributes.add(ir.AttrInt64s(key, spread))

    def _known(self, value: ir.Value) -> str:
        self._values[name_of(value)] = value
        return name_of(value)


def _canonical(node: ir.Node) -> Node:
    """Describe an ONNX node as a canonical one. Any that no pass knows becomes `Op.OTHER`."""
    inputs, outputs = (tuple(map(name_of, values)) for values in (node.inputs, node.outputs))
    other = Node(name_of(node), Op.OTHER, inputs, outputs)
    shapes = [_shape(value) for value in node.inputs if value is not None]
    ranks = [None if shape is None else len(shape) for shape in shapes]
    match "" if node.domain else node.op_type:
        case type if type in _ELEMENTWISE:
            return replace(other, op=Op.ELEMENTWISE)
        case type if type in _PLAIN:
            return replace(other, op=_PLAIN[type])
        case "MatMul" if ranks[1] == 2:
            return replace(other, op=Op.MATMUL)
        case "MatMul":
            return replace(other, op=Op.PRODUCT, axes=(-1, -2))
        case "Softmax" if attribute(node, "axis", -1) in (-1, (ranks[0] or 4) - 1):
            return replace(other, op=Op.SOFTMAX)
        case "Transpose" if order := attribute(node, "perm"):
            return replace(other, op=Op.TRANSPOSE, axes=tuple(order))
        case "ReduceMean":
            axes = attribute(node, "axes") or _integers(node, 1)
            return replace(other, op=Op.ALONG_AXES, axes=tuple(axes or ()))
        case "LayerNormalization" if ranks[1:] in ([1], [1, 1]):
            return replace(other, op=Op.ALONG_AXES, axes=(attribute(node, "axis", -1),))
        case "Gather" if (index := array_of(node.inputs[1])) is not None and index.size == 1:
            slices = {attribute(node, "axis", 0): slice(index.item(), None)}
            return replace(other, op=Op.PICK, slices=slices)
        case "Slice":
            slices = slices_by_axis(*(_integers(node, slot) for slot in (1, 2, 4, 3)))
            return replace(other, op=Op.SLICE, slices=slices)
        case "Concat":
            return replace(other, op=Op.CONCAT, axes=(attribute(node, "axis"),))
        case "Conv" if ranks[1] == 4 and _is_plain(node):
            return replace(other, op=Op.CONVOLUTION, axes=(1,))
    return other


def _is_plain(conv: ir.Node) -> bool:
    """Say whether a Conv has float32 weights, one group, no dilation and explicit padding."""
    weights = conv.inputs[1]
    return (
        attribute(conv, "group", 1) == 1
        and set(attribute(conv, "dilations", [1])) == {1}
        and attribute(conv, "auto_pad", "NOTSET") == "NOTSET"
        and weights is not None
        and weights.dtype is ir.DataType.FLOAT
    )


def _integers(node: ir.Node, slot: int) -> list[int] | None:
    values = array_of(operand(node, slot))
    return None if values is None else list(values.ravel().tolist())


def _shape(value: ir.Value | None) -> Shape | None:
    if value is None or (shape := (value.const_value or value).shape) is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in shape)


def _resized(value: ir.Value, sizes: Mapping[int, int]) -> ir.Shape:
    return ir.Shape([sizes.get(axis, size) for axis, size in enumerate(value.shape or ())])
