"""Presents an ONNX model as a neutral Graph."""

from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import captures_of, constant_of, subgraphs_of
from narrowgauge.formats.onnx.operator_table import SETTING_SLOTS, STATEFUL, layer_of
from narrowgauge.formats.onnx.shapes import declared_shape, shape_of
from narrowgauge.formats.onnx.weights import SPARSE_BYTES
from narrowgauge.graph import Graph, Kind, Operator, Port, Quantization, Subgraph, Tensor
from narrowgauge.graph.elements import byte_size
from narrowgauge.graph.layers import described
from narrowgauge.graph.naming import unique_names

_KNOWN_DOMAINS = ("", "com.microsoft")
_SHOWN_ELEMENTS = 8
# For each quantized input or output, the position of its scale; the zero point follows it.
_INPUT_SCALES = {
    "DequantizeLinear": {0: 1},
    **{name: {0: 1, 3: 4} for name in ("QLinearConv", "QLinearMatMul", "QLinearAdd", "QGemm")},
}
_OUTPUT_SCALES = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6}


def graph_of(model: ir.Model, assumed: bool = False) -> Graph:
    """Build the Graph, in which operator i is node i and subgraphs follow the main graph.

    With `assumed`, the input shapes given to `infer_shapes` count only toward costs.
    """
    graphs = graphs_of(model)
    buffers: dict[ir.Value, int] = {}
    numbers = {graph: index for index, graph in enumerate(graphs)}
    subgraphs = tuple(_subgraph(graph, numbers, buffers, assumed) for graph in graphs)
    outputs = tuple(map(_port, model.graph.outputs))
    return Graph("onnx", subgraphs, input_ports(model), outputs, metadata=_metadata(model))


def input_ports(model: ir.Model) -> tuple[Port, ...]:
    """List the inputs to feed, without the initializers that older files list as inputs."""
    return tuple(_port(value) for value in model.graph.inputs if not value.is_initializer())


def _port(value: ir.Value) -> Port:
    return _tensor(0, value, {}, assumed=True).as_port()


def name_nodes(model: ir.Model) -> None:
    """Give every node the name that its Operator has."""
    for graph in graphs_of(model):
        for node, name in zip(graph, _node_names(graph), strict=True):
            node.name = name


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """List the model's graphs, in the order of the Graph's subgraphs."""
    graphs = [model.graph]
    for graph in graphs:
        graphs += [subgraph for node in graph for subgraph in subgraphs_of(node)]
    return graphs


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """List a graph's values, in the order of its Subgraph's tensors."""
    values: list[ir.Value | None] = [*graph.inputs, *graph.initializers.values()]
    for node in graph:
        values += [*node.inputs, *captures_of(node), *(out for out in node.outputs if out.name)]
    return [value for value in dict.fromkeys([*values, *graph.outputs]) if value is not None]


def _node_names(graph: ir.Graph) -> list[str]:
    return unique_names([_text(node.name) for node in graph], [node.op_type for node in graph])


def _metadata(model: ir.Model) -> dict[str, str]:
    """Collect the model's producer, versions, description and own metadata."""
    opsets = (f"{domain or 'ai.onnx'} {number}" for domain, number in model.opset_imports.items())
    fields = {
        "producer": f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        "ir_version": model.ir_version,
        "opsets": ", ".join(opsets),
        "description": model.doc_string,
    }
    named = {name: value for name, value in fields.items() if value} | model.metadata_props
    return {str(name): str(value) for name, value in named.items()}


def _subgraph(
    graph: ir.Graph, numbers: dict[ir.Graph, int], buffers: dict[ir.Value, int], assumed: bool
) -> Subgraph:
    """Describe one graph as a Subgraph."""
    places = {value: index for index, value in enumerate(values_of(graph))}
    tensors = tuple(_tensor(index, value, buffers, assumed) for value, index in places.items())

    def find(values: Any) -> tuple[int, ...]:
        return tuple(places.get(value, -1) for value in values)

    operators = []
    for index, (node, name) in enumerate(zip(graph, _node_names(graph), strict=True)):
        operator = Operator(
            index=index,
            name=name,
            type=_text(node.op_type),
            kind=Kind.OTHER,
            inputs=find(node.inputs),
            outputs=find(node.outputs),
            options={
                _text(key): _plain(position.value, numbers)
                for key, position in node.attributes.items()
            },
            is_custom=node.domain not in ("", "ai.onnx.ml"),
            is_stateful=node.op_type in STATEFUL,
            subgraphs=tuple(numbers[subgraph] for subgraph in subgraphs_of(node)),
            setting_slots=SETTING_SLOTS.get(node.op_type, ()),
        )
        known = node.domain in _KNOWN_DOMAINS
        operators.append(described(operator, tensors, layer_of) if known else operator)
    # A subgraph's inputs include what it reads from the graphs around it.
    inputs = find([*graph.inputs, *(value for value in places if value.graph is not graph)])
    return Subgraph(
        numbers[graph],
        str(graph.name or ""),
        tensors,
        tuple(operators),
        tuple(index for index in dict.fromkeys(inputs) if not tensors[index].is_constant),
        find(graph.outputs),
        {
            position: find(captures_of(node))
            for position, node in enumerate(graph)
            if subgraphs_of(node)
        },
    )


def _text(name: str | bytes | None) -> str:
    """Return a name as text. Protobuf gives bytes for a string that is not UTF-8."""
    if isinstance(name, bytes):
        raise ValueError(f"the name {name!r} is not UTF-8")
    return name or ""


def _type_name(dtype: ir.DataType | None) -> str:
    if dtype is None or dtype is ir.DataType.UNDEFINED:
        return "UNKNOWN"
    return "STRING" if dtype is ir.DataType.STRING else dtype.numpy().name.upper()


def _tensor(index: int, value: ir.Value, buffers: dict[ir.Value, int], assumed: bool) -> Tensor:
    """Describe one value as a Tensor."""
    name, constant, producer = _text(value.name), constant_of(value), value.producer()
    if constant is None:
        if not _is_tensor(value):
            return Tensor(
                index, name, type(value.type).__name__[: -len("Type")].upper(), None, None
            )
        type_name, working = _type_name(value.dtype), shape_of(value)
        shape = declared_shape(value) if assumed else working
        return Tensor(
            index,
            name,
            type_name,
            shape,
            byte_size(type_name, shape),
            quantization=_quantization(value),
            is_fake_quantized=producer is not None and producer.op_type == "DequantizeLinear",
            assumed_shape=None if working == shape else working,
        )
    type_name, shape = _type_name(constant.dtype), tuple(constant.shape.numpy())
    sparse_bytes = constant.meta.get(SPARSE_BYTES)
    size = byte_size(type_name, shape) if sparse_bytes is None else sparse_bytes
    if isinstance(constant, ir.StringTensor):
        size = sum(map(len, constant.string_data()))
    return Tensor(
        index,
        name,
        type_name,
        shape,
        size,
        buffers.setdefault(value, len(buffers)),
        _quantization(value),
        constant.numpy,
        is_sparse=sparse_bytes is not None,
    )


def _is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType | ir.SparseTensorType)


def _quantization(value: ir.Value) -> Quantization | None:
    """Find a tensor's scales, from the operator that makes its integers or one that reads them."""
    producer = value.producer()
    if producer is not None and producer.op_type in _OUTPUT_SCALES:
        return _scales_at(producer, _OUTPUT_SCALES[producer.op_type], value)
    for node, slot in value.uses():
        if slot in _INPUT_SCALES.get(node.op_type, ()):
            return _scales_at(node, _INPUT_SCALES[node.op_type][slot], value)
    return None


def _scales_at(node: ir.Node, slot: int, value: ir.Value) -> Quantization | None:
    """Read the scale at this input of a node, and the zero point after it."""
    scale_value, zero_value = (*node.inputs[slot : slot + 2], None, None)[:2]
    scale, zero = constant_of(scale_value), constant_of(zero_value)
    if scale is None or (zero is None and zero_value is not None):
        return None
    if any(
        len(parameter.shape) > 1 or SPARSE_BYTES in parameter.meta
        for parameter in (scale, zero or scale)
    ):
        return None  # scales by block are a tensor of their own
    scales = scale.numpy().astype(np.float64).ravel()
    zeros = np.zeros(scales.size, int) if zero is None else zero.numpy().astype(np.int64).ravel()
    default = {"QLinearConv": 0, "QGemm": 1 - node.attributes.get_int("transB", 0)}
    axis = node.attributes.get_int("axis", default.get(node.op_type, 1))
    if axis < 0 and value.shape is not None:
        axis += len(value.shape)
    return Quantization(
        tuple(scales.tolist()), tuple(zeros.tolist()), axis if scales.size > 1 else None
    )


def _plain(value: Any, numbers: dict[ir.Graph, int]) -> Any:
    """Convert an attribute to plain data. A subgraph becomes its index."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, ir.Graph):
        return numbers[value]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | tuple):
        return [_plain(item, numbers) for item in value]
    if isinstance(value, ir.TypeAndShape):
        return str(value.type)
    if value.size <= _SHOWN_ELEMENTS and value.dtype.numpy().kind in "biuf":
        return value.numpy().tolist()
    return f"{_type_name(value.dtype)} {list(value.shape.numpy())}"
