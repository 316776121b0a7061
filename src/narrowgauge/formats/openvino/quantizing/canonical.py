"""Presents an IR to the shared passes, in their canonical operators."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from narrowgauge.formats.openvino.document import End, data_of
from narrowgauge.formats.openvino.quantizing import editor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.formats.openvino.quantizing.spelling import spelled_out
from narrowgauge.graph import Operator
from narrowgauge.graph.editor import Editor, Node, Op, slices_by_axis
from narrowgauge.graph.layers import matmul_equation
from narrowgauge.graph.tensor import Array, Shape

# Stored Plans rely on what a pass makes of this: widen it only for a pass with a new name.
_ELEMENTWISE = (
    *("Subtract", "Power", "Sqrt", "Erf", "Clamp", "Gelu"),
    *("ReLU", "Sigmoid", "Swish", "Tanh"),
)
_PLAIN = {
    "Add": Op.ADD,
    "Multiply": Op.MULTIPLY,
    "Divide": Op.DIVIDE,
    **dict.fromkeys(("IsNaN", "Select"), Op.SELECT),
    "Reshape": Op.RESHAPE,
    "ShapeOf": Op.SHAPE,
}
_WINDOWS = ("Convolution", "GroupConvolution", "MaxPool", "AvgPool")


class IrEditor(Editor):
    """Implements the passes' graph editor for an IR."""

    def __init__(self, model: Prepared, edited: editor.LayerEditor | None = None) -> None:
        """View the top level or a subgraph. `edited` is the subgraph's part of the edited copy."""
        self._model, self._ends, self._given = model, dict(model.ends), edited
        self._operators = {operator.name: operator for operator in model.graph.operators}
        self._indices = {name: index for index, name in enumerate(model.names)}
        outputs = (model.names[index] for index in model.graph.outputs)
        super().__init__(map(self._canonical, model.graph.operators), outputs)

    @cached_property
    def edited(self) -> editor.LayerEditor:
        """Return the copy of the IR that takes the edits."""
        return self._given or editor.LayerEditor(self._model.document)

    def shape(self, tensor: str) -> Shape | None:
        index, graph = self._indices[tensor], self._model.graph
        return None if index in graph.fixed else graph.tensors[index].shape

    def is_row(self, tensor: str) -> bool:
        shape = self._model.fixed_shape(index := self._indices[tensor])
        return index in self._model.graph.fixed and shape is not None and set(shape[:-1]) <= {1}

    def constant(self, tensor: str) -> Array | None:
        read = self._model.constant(index := self._indices[tensor])
        return self._model.graph.tensors[index].buffer if read is None else read()

    def equation(self, node: Node) -> str | None:
        own, model = self._operators[node.name], self._model
        if not all(map(model.is_float, own.inputs)):
            return None
        if own.type == "Einsum":
            return str(own.options["equation"])
        shapes = [model.graph.tensors[position].shape for position in own.inputs]
        if own.type != "MatMul" or node.op is Op.MATMUL or not (shapes[0] and shapes[1]):
            return None
        swaps = (own.options.get(f"transpose_{operand}") for operand in "ab")
        return matmul_equation((len(shapes[0]), len(shapes[1])), *swaps)

    def connect(self, node: Node, slot: int, tensor: str) -> None:
        self.edited.set_input(self._model.ids[node.name], slot, self._ends[tensor])

    def add_constant(self, name: str, values: Array) -> str:
        return self._known(self.edited.constant(name, values))

    def add_pick(self, before: Node, tensor: str, axis: int, position: int) -> str:
        name, source, edited = f"{tensor}/token", self._ends[tensor], self.edited
        settings = (
            edited.constant(f"{name}/{what}", np.array(value, np.int64))
            for what, value in (("index", [position]), ("axis", axis))
        )
        precision = edited.network.port(source).attrib["precision"]
        picked = edited.add("Gather", name, [source, *settings], None, precision, batch_dims="0")
        edited.resize(picked, axis, 1)
        return self._known(picked)

    def add(self, node: Node, shape: Shape) -> str:
        inputs = [self._ends[name] for name in node.inputs]
        return self._known(spelled_out(self.edited, node, inputs, [size or -1 for size in shape]))

    def retarget(self, reshape: Node, sizes: tuple[int, ...], shape: Shape) -> None:
        target = self.add_constant(f"{reshape.name}/target", np.array(sizes, np.int64))
        self.connect(reshape, 1, target)
        self.edited.set_option(self._model.ids[reshape.name], "special_zero", "true")

    def replace_output(self, old: str, new: str) -> None:
        for target in self.edited.readers(self._ends[old]):
            if self.edited.type_of(target[0]) == "Result":
                self.edited.connect(self._ends[new], target)
        self.edited.move_names(self._ends[old], self._ends[new])

    def set_sizes(self, tensor: str, sizes: Mapping[int, int | None]) -> None:
        for axis, size in sizes.items():
            self.edited.resize(self._ends[tensor], axis, size or -1)

    def spread_window(self, convolution: Node, factor: int) -> None:
        options = data_of(self.edited.network.layers[self._model.ids[convolution.name]])
        for key in ("strides", "pads_begin", "pads_end"):
            options[key] = ",".join(str(factor * int(size)) for size in options[key].split(","))

    def _known(self, end: End) -> str:
        self._ends[str(end)] = end
        return str(end)

    def _canonical(self, operator: Operator) -> Node:
        """Describe a layer as a canonical node. Any that no pass knows becomes `Op.OTHER`."""
        model, options, operands = self._model, operator.options, operator.inputs
        inputs, outputs = (
            tuple(model.names[position] for position in side)
            for side in (operands, operator.outputs)
        )
        other = Node(operator.name, Op.OTHER, inputs, outputs)
        match operator.type:
            case type if type in _ELEMENTWISE:
                return replace(other, op=Op.ELEMENTWISE)
            case "MatMul" if operands[1] in model.graph.fixed and not options.get("transpose_a"):
                is_matrix = len(model.graph.tensors[operands[1]].shape or ()) == 2
                return replace(other, op=Op.MATMUL) if is_matrix else other
            case type if type in _PLAIN:
                return replace(other, op=_PLAIN[type])
            case "MatMul":
                first, second = (bool(options.get(f"transpose_{operand}")) for operand in "ab")
                return replace(other, op=Op.PRODUCT, axes=(-1 - first, -2 + second))
            case "SoftMax" | "Softmax" if options.get("axis") in (-1, _rank(model, operator) - 1):
                return replace(other, op=Op.SOFTMAX)
            case "ScaledDotProductAttention" if not options.get("causal"):
                return replace(other, op=Op.ATTENTION)
            case "Transpose" if order := model.integers(operands[1]):
                return replace(other, op=Op.TRANSPOSE, axes=tuple(order))
            case "MVN" | "ReduceMean" if len(operands) == 2:
                return replace(
                    other, op=Op.ALONG_AXES, axes=tuple(model.integers(operands[1]) or ())
                )
            case "Gather" if not options.get("batch_dims"):
                match [model.integers(position) for position in operands[1:]]:
                    case [[int(index)], [int(axis)]]:
                        return replace(other, op=Op.PICK, slices={axis: slice(index, None)})
            case "Slice":
                slices = slices_by_axis(*map(model.integers, operands[1:]))
                return replace(other, op=Op.SLICE, slices=slices)
            case "Concat":
                return replace(other, op=Op.CONCAT, axes=(options["axis"],))
            case type if type in _WINDOWS:
                steps = (1, 1, *np.atleast_1d(options["strides"]).tolist())
                is_plain = options.get("auto_pad", "explicit") == "explicit"
                is_plain &= type == "Convolution" and np.array_equal(options["dilations"], [1, 1])
                op = Op.CONVOLUTION if is_plain else Op.WINDOW
                return replace(other, op=op, axes=(1,), sizes=steps)
        return other


def _rank(model: Prepared, operator: Operator) -> int:
    return len(model.graph.tensors[operator.inputs[0]].shape or ())
