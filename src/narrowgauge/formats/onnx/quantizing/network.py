"""Describes an ONNX model to the quantizer: which operators have an integer form, and how."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import captures_of, constant_of, subgraphs_of
from narrowgauge.formats.onnx.quantizing.editor import (
    OPEN,
    array_of,
    attribute,
    is_standard,
    name_of,
    open_nodes,
    operand,
    sole_reader,
)
from narrowgauge.formats.onnx.quantizing.fusion import is_zero_padding
from narrowgauge.formats.onnx.quantizing.norms import scaling_slots
from narrowgauge.formats.onnx.quantizing.operands import WITH_WEIGHTS, float_constant, with_weights
from narrowgauge.formats.onnx.quantizing.quantized import is_quantized, rounded_ranges
from narrowgauge.formats.onnx.view import graph_of, graphs_of, values_of
from narrowgauge.formats.onnx.work import other_work
from narrowgauge.graph import Graph, Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.graph.work import entered_at
from narrowgauge.passes.layers import (
    already_quantized,
    assembled,
    convolution,
    embedding,
    weighted,
    with_bias,
    without_idle,
)
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import CONTROL_FLOW, Layer, Network, Role, Weights
from narrowgauge.quantize.subgraphs import with_subgraphs

_FIRST, _ALL = slice(1), slice(None)

WEIGHTLESS: dict[str, tuple[Role, slice]] = {
    **dict.fromkeys(("Add", "Mul"), (Role.ARITHMETIC, _ALL)),
    **dict.fromkeys(
        ("AveragePool", "GlobalAveragePool", "HardSigmoid", "LeakyRelu", "Sigmoid"),
        (Role.ARITHMETIC, _FIRST),
    ),
    "Concat": (Role.MOVE, _ALL),
    **dict.fromkeys(
        (
            *("DepthToSpace", "Expand", "Flatten", "Gather", "MaxPool", "Pad", "Reshape"),
            *("Resize", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
        ),
        (Role.MOVE, _FIRST),
    ),
}
"""The role of each operator type that has no weights, and which of its inputs are data."""

SHAPE_READERS = ("Shape", "Size")


def network_of(model: ir.Model) -> Network:
    """Describe the prepared model as the quantizer's Network."""
    view = graph_of(model)
    views = {graph: entered_at(view, index) for index, graph in enumerate(graphs_of(model))}
    return _network_of(model, views, model.graph)


def _network_of(model: ir.Model, views: Mapping[ir.Graph, Graph], graph: ir.Graph) -> Network:
    """Describe one graph, and the subgraphs in it that were opened."""
    layers = [_layer_of(node) for node in graph if not is_standard(node, *SHAPE_READERS)]
    subgraphs = {
        name_of(node): [_network_of(model, views, subgraph) for subgraph in opened]
        for node in graph
        if (opened := [subgraph for subgraph in subgraphs_of(node) if subgraph.meta.get(OPEN)])
    }
    counted = {
        layer.name for layer in layers if layer.role is Role.WEIGHTED and not layer.runtime_operator
    }
    work = other_work(model, views[graph], {*counted, *subgraphs})
    kept = without_idle(layers, work)
    read = {tensor for layer in kept if layer.role is not Role.OPAQUE for tensor in layer.inputs}
    values = {name_of(value): value for value in values_of(graph) if value.is_initializer()}
    network = Network(
        kept,
        tuple(map(name_of, graph.inputs)),
        tuple(map(name_of, graph.outputs)),
        {name: _reader(value) for name, value in values.items() if name in read},
        work,
        rounded=rounded_ranges(graph),
    )
    clamps = {name_of(node): limits for node in graph if (limits := _clamp_limits(node))}
    fills = {name_of(node): fill for node in graph if (fill := _fill(node))}
    return with_subgraphs(assembled(network, clamps, fills), subgraphs)


def _fill(node: ir.Node) -> float | None:
    """Return the value that a constant Pad fills with, or None for any other node."""
    if not is_standard(node, "Pad") or attribute(node, "mode", "constant") != "constant":
        return None
    fill = array_of(operand(node, 2))
    return float(fill.item()) if fill is not None and fill.dtype == np.float32 else None


def _clamp_limits(node: ir.Node) -> tuple[float, float] | None:
    """Return the limits of a Relu or Clip that can be fused into the node before it."""
    # A Shape of its input is no layer, but keeps the runtime from fusing it all the same.
    if not is_standard(node, "Relu", "Clip") or not (
        node.inputs[0] and sole_reader(node.inputs[0])
    ):
        return None
    if node.op_type == "Relu":
        return 0.0, math.inf
    low, high = (
        np.array(default) if operand(node, slot) is None else array_of(operand(node, slot))
        for slot, default in ((1, -math.inf), (2, math.inf))
    )
    return None if low is None or high is None else (float(low.item()), float(high.item()))


def _layer_of(node: ir.Node) -> Layer:
    """Describe a node as a layer, with its role and any obstacle to quantizing it."""
    reads = [value for value in (*node.inputs, *captures_of(node)) if value is not None]
    opaque = Layer(
        name_of(node),
        node.op_type,
        Role.OPAQUE,
        tuple(name_of(read) for read in reads if _may_be_float(read) and not read.is_initializer()),
        tuple(name_of(output) for output in node.outputs if output.name),
        obstacle=CONTROL_FLOW if subgraphs_of(node) else "has no integer form",
        absorbs_equalization=bool(node.outputs and scaling_slots(node.outputs[0])),
    )
    if is_quantized(node):
        return already_quantized(opaque)
    if node.op_type in WITH_WEIGHTS:
        layer = opaque
        if is_standard(node, "Conv", "ConvTranspose"):
            layer = _convolution(node, opaque)
        elif is_standard(node, "MatMul", "Gemm"):
            layer = _matmul(node, opaque)
        return layer if layer.weights else with_weights(node, layer)
    if is_standard(node, "Gather") and (table := float_constant(node.inputs[0])) is not None:
        rows = embedding(opaque, name_of(node.inputs[0]), tuple(table.shape.numpy()), table.numpy)
        return rows if rows and not attribute(node, "axis", 0) else replace(opaque, inputs=())
    if is_standard(node, *WEIGHTLESS) and _has_integer_form(node):
        role, slots = WEIGHTLESS[node.op_type]
        data = node.inputs[slots]
        if all(value is not None and value.dtype is ir.DataType.FLOAT for value in data):
            layer = replace(opaque, role=role, inputs=tuple(map(name_of, data)), obstacle="")
            return replace(layer, output_limits=(0, 1)) if node.op_type == "HardSigmoid" else layer
    return opaque


def _has_integer_form(node: ir.Node) -> bool:
    """Say whether a weightless node has an integer kernel with its present attributes."""
    match node.op_type:
        case "Resize":
            return bool(attribute(node, "mode", "nearest") == "nearest")
        case "Pad":
            return is_zero_padding(node) or attribute(node, "mode", "constant") != "constant"
        case "HardSigmoid":
            return min(slope_and_offset(node)) > 0
        case "MaxPool":
            return len(node.outputs) == 1
        case "AveragePool":
            # The integer kernel divides an overhanging window by its full size; float does not.
            overhangs = attribute(node, "ceil_mode", 0) and attribute(node, "count_include_pad", 0)
            return not overhangs and not is_dilated(node)
    return True


def slope_and_offset(node: ir.Node) -> tuple[float, float]:
    """Return a HardSigmoid's slope and offset."""
    return attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)


def is_dilated(node: ir.Node) -> bool:
    """Say whether a node's window skips positions."""
    return any(step != 1 for step in attribute(node, "dilations", ()))


def _convolution(node: ir.Node, opaque: Layer) -> Layer:
    """Describe a Conv or ConvTranspose, starting from its description as an opaque layer."""
    transposed, groups = node.op_type == "ConvTranspose", attribute(node, "group", 1)
    kind = Kind.TRANSPOSED_CONVOLUTION if transposed else Kind.CONVOLUTION
    tensor, bias = float_constant(node.inputs[1]), operand(node, 2)
    if tensor is None or (bias is not None and float_constant(bias) is None):
        return replace(opaque, kind=kind, obstacle="its weights are not float32 constants")
    if transposed and groups > 1:
        return replace(opaque, kind=kind)
    shape = tuple(tensor.shape.numpy())
    axes = (1, 0) if transposed else (0, 1)
    weights = Weights(name_of(node.inputs[1]), shape, *axes, tensor.numpy, groups)
    return convolution(opaque, name_of(node.inputs[0]), weights, array_of(bias))


def _matmul(node: ir.Node, opaque: Layer) -> Layer:
    """Describe a MatMul or Gemm, starting from its description as an opaque layer."""
    opaque = replace(opaque, kind=Kind.MATMUL)
    tensor = float_constant(node.inputs[1])
    if tensor is None or len(tensor.shape) != 2:
        floats = all(
            value is not None and value.dtype is ir.DataType.FLOAT for value in node.inputs
        )
        if node.op_type == "Gemm" or not floats:
            return replace(opaque, obstacle="its weights are not float32 constants")
        operands = tuple(map(name_of, node.inputs))
        has_weights = any(constant_of(value) is not None for value in node.inputs)
        obstacle = "its weights are not a matrix in second place" if has_weights else ""
        return replace(opaque, role=Role.ACTIVATION_MATMUL, inputs=operands, obstacle=obstacle)
    axes = (0, 1) if attribute(node, "transB", 0) else (1, 0)
    weights = Weights(name_of(node.inputs[1]), tuple(tensor.shape.numpy()), *axes, tensor.numpy)
    precisions = (Precision.INT8, Precision.DYNAMIC, Precision.INT4_WEIGHTS)
    layer = weighted(opaque, Kind.MATMUL, name_of(node.inputs[0]), weights, precisions)
    if node.op_type == "MatMul":
        return _with_following_bias(node, layer, weights.outputs)
    given = np.zeros(1, np.float32) if operand(node, 2) is None else array_of(node.inputs[2])
    if given is None or attribute(node, "transA", 0) or (given.ndim == 2 and len(given) > 1):
        return replace(opaque, obstacle="its input is transposed, or its bias is not a row")
    return replace(layer, bias=np.broadcast_to(given.ravel(), weights.outputs))


def _with_following_bias(node: ir.Node, layer: Layer, outputs: int) -> Layer:
    """Take a constant Add after a MatMul into the layer, as its bias."""
    add = sole_reader(node.outputs[0])
    if add is None or not is_standard(add, "Add"):
        return layer
    for bias in map(array_of, add.inputs):
        if bias is not None and bias.shape == (outputs,):
            return with_bias(layer, name_of(add), name_of(add.outputs[0]), bias)
    return layer


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _reader(value: ir.Value) -> Callable[[], Array]:
    assert value.const_value is not None
    return value.const_value.numpy


def spread_float_type(model: ir.Model) -> None:
    """Infer float32 from an operator's weights, where an unknown operator stopped inference."""
    for node in open_nodes(model):
        if is_standard(node, "Conv", "Gemm", "MatMul"):
            operands = [*node.inputs, *node.outputs]
        elif is_standard(node, *WEIGHTLESS):
            data = node.inputs[WEIGHTLESS[node.op_type][1]]
            operands = [*data, *node.outputs[: None if node.op_type == "Split" else 1]]
        elif is_standard(node, "Relu", "Clip"):
            operands = [node.inputs[0], node.outputs[0]]
        else:
            continue
        values = [value for value in operands if value is not None]
        if any(value.dtype is ir.DataType.FLOAT or float_constant(value) for value in values):
            for untyped in values:
                untyped.type = untyped.type or ir.TensorType(ir.DataType.FLOAT)
