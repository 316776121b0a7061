"""Presents a TFLite subgraph to the shared passes, in their canonical operators."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from narrowgauge.formats.tflite.flatbuffer import changed
from narrowgauge.formats.tflite.quantizing.editable import (
    ABSENT,
    TfliteNode,
    TfliteSubgraph,
    TfliteValue,
    floats_of,
)
from narrowgauge.formats.tflite.quantizing.spelling import spelled_out
from narrowgauge.formats.tflite.values import values_of
from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.graph.layers import matmul_equation
from narrowgauge.graph.tensor import Array, Shape

# Stored Plans rely on what a pass makes of this: widen it only for a pass with a new name.
_ELEMENTWISE = (
    *("ADD", "SUB", "MUL", "DIV", "POW", "SQUARED_DIFFERENCE", "SQUARE", "SQRT", "RSQRT", "NEG"),
    *("GELU", "RELU", "LOGISTIC", "TANH"),
)
_PLAIN = {
    "ADD": Op.ADD,
    "MUL": Op.MULTIPLY,
    "DIV": Op.DIVIDE,
    "RESHAPE": Op.RESHAPE,
    "SHAPE": Op.SHAPE,
    "SOFTMAX": Op.SOFTMAX,
}
_WINDOWS = ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_TO_THE_END = np.iinfo(np.int32).max


class TfliteEditor(Editor):
    """Edits a subgraph, whose list of nodes is brought up to date by `finish`."""

    has_open_shapes = False

    def __init__(self, subgraph: TfliteSubgraph) -> None:
        self._subgraph, self._constants = subgraph, subgraph.stored_constants()
        self._before = dict(subgraph.values)
        # Each original node starts a run, which the nodes that are added beside it join.
        # So an edit searches one short run, and not the whole subgraph.
        self._runs = [[node] for node in subgraph.nodes]
        self._run_of = {
            name: run
            for run, node in enumerate(subgraph.nodes)
            for name in (node.name, *node.outputs)
        }
        super().__init__(map(self._canonical, subgraph.nodes), subgraph.outputs)

    def shape(self, tensor: str) -> Shape | None:
        if tensor == ABSENT or tensor in self._constants:
            return None
        value = self._before[tensor]
        return tuple(None if n < 0 else n for n in value.table.shape_signature or value.shape)

    def is_row(self, tensor: str) -> bool:
        return tensor in self._constants and set(self._constants[tensor].shape[:-1]) <= {1}

    def constant(self, tensor: str) -> Array | None:
        stored = self._constants.get(tensor)
        if stored is None or stored.data is None:
            return None
        is_float = self._before[tensor].is_float
        return floats_of(stored) if is_float else values_of(stored.table, stored.data)

    def equation(self, node: Node) -> str | None:
        if node.op is not Op.PRODUCT or not all(
            self._before[name].is_float for name in node.inputs
        ):
            return None
        first, second = (len(self._before[name].shape) for name in node.inputs)
        return matmul_equation((first, second), node.axes[0] == -2, node.axes[1] == -1)

    def connect(self, node: Node, slot: int, tensor: str) -> None:
        run, position = self._place(node.name)
        old = run[position]
        inputs = (*old.inputs[:slot], tensor, *old.inputs[slot + 1 :])
        run[position] = replace(old, inputs=inputs)

    def add_constant(self, name: str, values: Array) -> str:
        return self._subgraph.add(name, self._subgraph.constant(values))

    def add_pick(self, before: Node, tensor: str, axis: int, position: int) -> str:
        subgraph, value = self._subgraph, self._before[tensor]
        picked = subgraph.add(f"{tensor}/token", TfliteValue(value.table))
        self.resize(picked, {axis: 1})
        rank = len(value.shape)
        bounds = (np.full(rank, bound, np.int32) for bound in (position, position + 1, 1))
        others = 2**rank - 1 - 2**axis
        ends = others if position >= 0 else 2**rank - 1
        options = subgraph.schema.new("StridedSliceOptions", begin_mask=others, end_mask=ends)
        inputs = (tensor, *(self.add_constant(f"{picked}/bounds", bound) for bound in bounds))
        node = subgraph.node("STRIDED_SLICE", inputs, picked, options=options)
        self._insert(self._run_of[before.name], self._place(before.name)[1], [node])
        return picked

    def add(self, node: Node, shape: Shape) -> str:
        new = spelled_out(self._subgraph, node, shape)
        computed = (name for name in node.inputs if name in self._run_of)
        makers = ((self._run_of[name], self._place(name)[1]) for name in computed)
        run, latest = max(makers, default=(0, -1))
        self._insert(run, latest + 1, new)
        return new[-1].outputs[-1]

    def retarget(self, reshape: Node, sizes: tuple[int, ...], shape: Shape) -> None:
        target = np.array([size or -1 for size in shape], np.int32)
        inputs = reshape.inputs[0], self.add_constant(f"{reshape.name}/target", target)
        run, position = self._place(reshape.name)
        run[position] = self._subgraph.node("RESHAPE", inputs, reshape.name)

    def replace_output(self, old: str, new: str) -> None:
        """Make `new` the output in place of `old`.

        They trade names, since signatures go by name.
        """
        subgraph, names = self._subgraph, {old: new, new: old}
        subgraph.values |= {
            name: TfliteValue(
                changed(subgraph.values[other].table, name=subgraph.values[name].table.name)
            )
            for name, other in names.items()
        }
        for run in self._runs:
            for position, node in enumerate(run):
                if not names.keys().isdisjoint((*node.inputs, *node.outputs)):
                    inputs, outputs = (
                        tuple(names.get(name, name) for name in side)
                        for side in (node.inputs, node.outputs)
                    )
                    run[position] = replace(node, inputs=inputs, outputs=outputs)
        self._run_of |= {names[name]: self._run_of[name] for name in names if name in self._run_of}

    def set_sizes(self, tensor: str, sizes: Mapping[int, int | None]) -> None:
        value = self._subgraph.values[tensor]
        resized = {
            key: [sizes.get(axis, size) for axis, size in enumerate(shape)]
            for key in ("shape", "shape_signature")
            if (shape := getattr(value.table, key))
        }
        self._subgraph.values[tensor] = replace(value, table=changed(value.table, **resized))

    def spread_window(self, convolution: Node, factor: int) -> None:
        run, position = self._place(convolution.name)
        old = run[position]
        strides = {key: factor * old.option(key) for key in ("stride_h", "stride_w")}
        table = changed(old.table, builtin_options=changed(old.table.builtin_options, **strides))
        run[position] = replace(old, table=table)
        # XNNPACK declines new float32 weights beside a bias that is stored in float16.
        if (bias := self.constant(old.input(2))) is not None:
            self.connect(convolution, 2, self.add_constant(f"{convolution.name}/bias", bias))

    def finish(self) -> None:
        """Write the edited nodes back into the subgraph."""
        self._subgraph.nodes = [node for run in self._runs for node in run]

    def _place(self, name: str) -> tuple[list[TfliteNode], int]:
        """Find the run with the node of this name or output, and the node's position in it."""
        run = self._runs[self._run_of[name]]
        holders = (
            position
            for position in reversed(range(len(run)))
            if name in (run[position].name, *run[position].outputs)
        )
        return run, next(holders)

    def _insert(self, run: int, position: int, nodes: list[TfliteNode]) -> None:
        self._runs[run][position:position] = nodes
        self._run_of.update((name, run) for node in nodes for name in node.outputs)

    def _canonical(self, node: TfliteNode) -> Node:
        """Describe an operator as a canonical node. Any that no pass knows becomes `Op.OTHER`."""
        has_activation = node.option("fused_activation_function") not in (None, "NONE")
        other = Node(node.name, Op.OTHER, node.inputs, node.outputs, has_activation=has_activation)
        steps = (1, node.option("stride_h"), node.option("stride_w"), 1)
        match node.type:
            case type if type in _PLAIN and not has_activation:
                return replace(other, op=_PLAIN[type])
            case "BATCH_MATMUL":
                first = bool(node.option("adj_x") or node.option("adjoint_lhs"))
                second = bool(node.option("adj_y") or node.option("adjoint_rhs"))
                return replace(other, op=Op.PRODUCT, axes=(-1 - first, -2 + second))
            case type if type in _ELEMENTWISE:
                return replace(other, op=Op.ELEMENTWISE)
            case "FULLY_CONNECTED" if node.option("keep_num_dims"):
                return replace(other, op=Op.MATMUL)
            case "MEAN" | "SUM":
                return replace(other, op=Op.ALONG_AXES, axes=self._integers(node, 1))
            case "GATHER" if len(index := self._integers(node, 1)) == 1:
                slices = {node.option("axis") or 0: slice(index[0], None)}
                return (
                    other
                    if node.option("batch_dims")
                    else replace(other, op=Op.PICK, slices=slices)
                )
            case "SLICE" | "STRIDED_SLICE" if slices := self._slices(node):
                (taken, *more) = slices.values()
                is_one = not more and (taken.start, taken.stop) in (
                    (0, 1),
                    (-1, 0),
                    (-1, _TO_THE_END),
                )
                return replace(other, op=Op.PICK if is_one else Op.SLICE, slices=slices)
            case "CONCATENATION" if node.option("fused_activation_function") == "NONE":
                return replace(other, op=Op.CONCAT, axes=(node.option("axis"),))
            case "TRANSPOSE" if order := self._integers(node, 1):
                return replace(
                    other, op=Op.TRANSPOSE, axes=tuple(axis % len(order) for axis in order)
                )
            case "PAD":
                return replace(other, op=Op.PAD)
            case "CONV_2D" if self._is_plain(node):
                return replace(other, op=Op.CONVOLUTION, axes=(3,), sizes=steps)
            case type if type in _WINDOWS:
                return replace(other, op=Op.WINDOW, axes=(3,), sizes=steps)
        return other

    def _integers(self, node: TfliteNode, slot: int) -> tuple[int, ...]:
        values = self.constant(node.input(slot))
        return () if values is None else tuple(values.ravel().tolist())

    def _slices(self, node: TfliteNode) -> dict[int, slice]:
        """Return a slice for each axis that the operator does not take whole."""
        shape, starts, stops = (
            self.shape(node.input(0)) or (),
            *(self._integers(node, n) for n in (1, 2)),
        )
        steps = self._integers(node, 3) if node.type == "STRIDED_SLICE" else (1,) * len(starts)
        is_unusual = any(map(node.option, ("ellipsis_mask", "new_axis_mask", "offset")))
        if is_unusual or not len(shape) == len(starts) == len(stops) == len(steps):
            return {}
        slices = {}
        for axis, (size, start, stop, step) in enumerate(
            zip(shape, starts, stops, steps, strict=True)
        ):
            if node.type == "SLICE":
                stop = _TO_THE_END if stop < 0 else start + stop
            start = 0 if (node.option("begin_mask") or 0) >> axis & 1 else start
            stop = _TO_THE_END if (node.option("end_mask") or 0) >> axis & 1 else stop
            if (node.option("shrink_axis_mask") or 0) >> axis & 1:
                stop = start + 1
            if step < 1:
                return {}
            if start or step > 1 or stop < (size or _TO_THE_END):
                slices[axis] = slice(start, stop, step)
        return slices

    def _is_plain(self, conv: TfliteNode) -> bool:
        """Say whether a convolution's window can be widened.

        SAME pads twice as much for twice the window only where it pads both sides alike.
        """
        data, weights = (self._before[conv.input(slot)] for slot in (0, 1))
        steps = [conv.option(key) for key in ("stride_h", "stride_w")]
        is_even = steps == [1, 1] and all(size % 2 for size in weights.shape[1:3])
        return (
            weights.is_float
            and data.shape[-1:] == weights.shape[-1:]
            and conv.option("dilation_h_factor") == conv.option("dilation_w_factor") == 1
            and (conv.option("padding") == "VALID" or is_even)
        )
