"""Describes an IR to the quantizer: which layers have an integer form, and how."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from narrowgauge.formats.openvino.operator_table import KEEP_VALUES, RECURRENT, layer_of
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.graph import Kind, Operator
from narrowgauge.graph.tensor import Shape
from narrowgauge.graph.work import Work, WorkCounter, open_operands, resized
from narrowgauge.passes.layers import (
    already_quantized,
    assembled,
    convolution,
    embedding,
    storable,
    weighted,
    with_bias,
    with_stored,
    without_idle,
)
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import CONTROL_FLOW, Layer, Network, OtherWork, Role, Weights

POOLS = frozenset({"AvgPool", "ReduceMean"})
"""These read integers, and their result has a scale of its own."""
ELEMENTWISE = frozenset(
    {
        *("Add", "Subtract", "Multiply", "Clamp", "Elu", "Gelu", "HSigmoid", "HSwish", "Mish"),
        *("PReLU", "ReLU", "Sigmoid", "Swish", "Tanh"),
    }
)
"""The integer kernel before them applies these to its sums, so they need no rounded input."""
MOVERS = frozenset(KEEP_VALUES - {"Broadcast"} | {"Interpolate", "Pad"})

_BINARY = ("Add", "Subtract", "Multiply")
_CONVOLUTIONS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData")
_EITHER = (-1, -2)
# Where each type may have weights: by slot, the axes whose channels can each have a scale.
_SLOTS: dict[str, dict[int, tuple[int, ...]]] = {
    **{type: {slot: (-2,), slot + 1: (-2,)} for type, slot in RECURRENT.items()},
    **{type: {1: (0,)} for type in _CONVOLUTIONS},
    **{type: {0: _EITHER, 1: _EITHER} for type in ("MatMul", "Einsum")},
    "GroupConvolutionBackpropData": {1: (0, 1, 2)},
    "DeformableConvolution": {2: (0,)},
}


def network_of(model: Prepared) -> Network:
    """Describe the top level or one subgraph of the prepared IR as the quantizer's Network."""
    graph = model.graph
    layers = [
        _layer_of(model, operator) for operator in graph.operators if operator.type != "ShapeOf"
    ]
    work = _other_work(model, {layer.name for layer in layers if layer.role is Role.WEIGHTED})
    inputs, outputs = (
        tuple(model.names[position] for position in ends) for ends in (graph.inputs, graph.outputs)
    )
    clamps = {
        operator.name: (
            float(operator.options.get("min", 0)),
            float(operator.options.get("max", math.inf)),
        )
        for operator in graph.operators
        if operator.type in ("ReLU", "Clamp")
    }
    has_state = any(operator.type == "Assign" for operator in graph.operators)
    network = Network(without_idle(layers, work), inputs, outputs, {}, work, has_state)
    network = replace(network, rounded=_rounded_ranges(model), witness=model.witness)
    fills = {
        operator.name: float(fill().item())
        for operator in graph.operators
        if operator.type == "Pad"
        and operator.options.get("pad_mode") == "constant"
        and operator.inputs[3:]
        if (fill := model.constant(operator.inputs[3]))
    }
    return assembled(network, clamps, fills)


def _rounded_ranges(model: Prepared) -> dict[str, tuple[float, float]]:
    """Return the range of each activation that comes from a FakeQuantize, or goes only to one."""
    ranges = {}
    for operator in model.graph.operators:
        if operator.type == "FakeQuantize" and operator.options.get("levels") == 256:
            limits = [
                read() for position in operator.inputs[1:] if (read := model.constant(position))
            ]
            if [limit.size for limit in limits] == [1] * 4:
                ranges[model.names[operator.outputs[0]]] = limits[2].item(), limits[3].item()
                if model.sole_reader(operator.inputs[0]):
                    ranges[model.names[operator.inputs[0]]] = limits[0].item(), limits[1].item()
    return ranges


def _other_work(model: Prepared, counted: set[str]) -> OtherWork:
    """Return a counter for the work of the operators that are not already `counted`."""
    names = (
        WorkCounter(model.with_subgraphs).by_operator().keys() - counted - model.subgraphs.keys()
    )
    sized_by = {
        model.names[tensor.index]: tensor.index
        for operator in model.graph.operators
        if operator.name in names
        for tensor in open_operands(model.graph, operator)
        if model.is_float(tensor.index)
    }

    def count(shapes: Mapping[str, Shape]) -> dict[str, Work]:
        by_index = {sized_by[name]: shape for name, shape in shapes.items()}
        return WorkCounter(resized(model.with_subgraphs, by_index, layer_of)).by_operator()

    return OtherWork(frozenset(names), tuple(sized_by), count)


def _activations(model: Prepared, indices: tuple[int, ...]) -> tuple[str, ...]:
    """Name those of the tensors that are float and depend on the inputs."""
    return tuple(
        model.names[position]
        for position in indices
        if model.is_float(position)
        and position not in model.graph.fixed
        and model.constant(position) is None
    )


def _layer_of(model: Prepared, operator: Operator) -> Layer:
    """Describe an operator as a layer, with its role and any obstacle to quantizing it."""
    opaque = Layer(
        operator.name,
        operator.type,
        Role.OPAQUE,
        _activations(model, operator.inputs),
        tuple(model.names[position] for position in operator.outputs if model.is_float(position)),
        obstacle=CONTROL_FLOW if operator.subgraphs else "has no integer form",
    )
    if operator.is_custom or len(opaque.outputs) == 0:
        return opaque
    if operator.type == "Gather" and not (opaque.inputs or model.only_stores):
        return _embedding(model, operator, opaque)
    if not opaque.inputs:
        return opaque
    if operator.type in _SLOTS and len(operator.inputs) > 1:
        layer = opaque
        if any(_is_rounded(model, operator.inputs[slot]) for slot in _SLOTS[operator.type]):
            return already_quantized(opaque)
        if model.only_stores:
            layer = replace(opaque, obstacle="its loop may run no step, which would crash a kernel")
        elif operator.type in _CONVOLUTIONS:
            layer = _convolution(model, operator, replace(opaque, kind=operator.kind))
        elif operator.type == "MatMul":
            layer = _matmul(model, operator, replace(opaque, kind=Kind.MATMUL))
        return layer if layer.weights else with_stored(layer, _operands(model, operator))
    data = operator.inputs if operator.type in (*_BINARY, "Concat") else operator.inputs[:1]
    if opaque.inputs != _activations(model, data):
        return opaque
    if operator.type in ELEMENTWISE | POOLS:
        return replace(opaque, role=Role.ARITHMETIC, obstacle="")
    if len(opaque.inputs) == len(data) and _only_moves(model, operator):
        return replace(opaque, role=Role.MOVE, obstacle="")
    return opaque


def _is_rounded(model: Prepared, index: int) -> bool:
    """Say whether a tensor is weights that the model already holds, or rounds, in integers."""
    while index in model.graph.fixed and (maker := model.graph.producers.get(index)):
        if maker.type in ("FakeQuantize", "FakeConvert"):
            return True
        index = maker.inputs[0]
    return index in model.graph.fixed and model.constant(index) is None


def _operands(model: Prepared, operator: Operator) -> Iterator[Weights | None]:
    """Yield the weights that an operator has among its inputs."""
    for slot, axes in _SLOTS[operator.type].items():
        index = operator.inputs[slot]
        if (read := model.constant(index)) and (shape := model.fixed_shape(index)):
            yield storable(model.names[index], shape, axes, read)


def _only_moves(model: Prepared, operator: Operator) -> bool:
    """Say whether an operator only moves values about, and so can do it in integers."""
    if operator.type == "Interpolate":
        return bool(operator.options.get("mode") == "nearest")
    if operator.type == "Pad" and len(operator.inputs) > 3:
        fill = model.constant(operator.inputs[3])
        return fill is not None and not fill().any()
    return operator.type in MOVERS


def _convolution(model: Prepared, operator: Operator, opaque: Layer) -> Layer:
    """Describe a convolution, starting from its description as an opaque layer."""
    read, shape = model.constant(operator.inputs[1]), model.fixed_shape(operator.inputs[1])
    if read is None or shape is None or 0 in shape:
        return replace(opaque, obstacle="its weights are not float constants")
    groups, axes = 1, (1, 0) if operator.type == "ConvolutionBackpropData" else (0, 1)
    if operator.type == "GroupConvolution":
        groups, shape = shape[0], (shape[0] * shape[1], *shape[2:])
    weights = Weights(model.names[operator.inputs[1]], shape, *axes, read, groups)
    opaque = replace(opaque, stride=operator.window.stride if operator.window else ())
    return _with_following_bias(model, operator, convolution(opaque, opaque.inputs[0], weights))


def _matmul(model: Prepared, operator: Operator, opaque: Layer) -> Layer:
    """Describe a MatMul, starting from its description as an opaque layer."""
    read, shape = model.constant(operator.inputs[1]), model.fixed_shape(operator.inputs[1])
    if len(opaque.inputs) == 2:
        obstacle = "a product of two activations is left to the runtime's attention kernels"
        return replace(
            opaque, role=Role.ACTIVATION_MATMUL, precisions=frozenset(), obstacle=obstacle
        )
    if read is None or shape is None or len(shape) != 2 or 0 in shape:
        return replace(opaque, obstacle="its second operand is not a float matrix")
    if operator.options.get("transpose_a"):
        return replace(opaque, obstacle="its input is transposed")
    axes = (0, 1) if operator.options.get("transpose_b") else (1, 0)
    weights = Weights(model.names[operator.inputs[1]], shape, *axes, read)
    precisions = (Precision.INT8, Precision.INT4_WEIGHTS)
    layer = weighted(opaque, Kind.MATMUL, opaque.inputs[0], weights, precisions)
    return _with_following_bias(model, operator, layer)


def bias_shape(layer: Layer) -> tuple[int, ...]:
    """Return the shape of a layer's bias, from the channel axis on."""
    assert layer.weights is not None
    return layer.weights.outputs, *(1 for _ in layer.weights.window)


def _with_following_bias(model: Prepared, operator: Operator, layer: Layer) -> Layer:
    """Take a constant Add after an operator into the layer, as its bias."""
    result, wanted = operator.outputs[0], bias_shape(layer)
    add = model.sole_reader(result)
    if add is None or add.type != "Add" or add.options.get("auto_broadcast") == "pdpd":
        return layer
    other = add.inputs[add.inputs[0] == result]
    read, shape = model.constant(other), model.fixed_shape(other)
    if read is None or shape is None or shape[-len(wanted) :] != wanted:
        return layer
    if math.prod(shape) != wanted[0]:
        return layer
    return with_bias(layer, add.name, model.names[add.outputs[0]], read().ravel())


def _embedding(model: Prepared, operator: Operator, opaque: Layer) -> Layer:
    """Describe a Gather as an embedding, if it looks up the rows of a constant matrix."""
    table, _, axis = operator.inputs
    read, shape = model.constant(table), model.fixed_shape(table)
    if read is None or shape is None or model.integers(axis) not in ([0], [-2]):
        return opaque
    return embedding(opaque, model.names[table], shape, read) or opaque
