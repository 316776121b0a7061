"""Infers shapes without reading or copying the weights."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper, shape_inference

from narrowgauge.formats.onnx.constants import captures_of, constant_of, fold
from narrowgauge.formats.propagation import SMALL
from narrowgauge.graph.elements import checked_shape
from narrowgauge.graph.tensor import Array, Shape

_GIVEN_SHAPE = "narrowgauge.shape"
_SCOPE = "/narrowgauge.scope/"
# The arithmetic that exporters do on shapes, which ONNX's own inference only partly follows.
_ON_SHAPES = frozenset(
    {
        *("Abs", "Add", "And", "Ceil", "Div", "Equal", "Floor", "Greater", "Less", "Max", "Min"),
        *("Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "Sqrt", "Sub", "Where"),
        *("Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather"),
        *("Identity", "ReduceProd", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    }
)
_FAILURES = (
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    shape_inference.InferenceError,
)
# ONNX Runtime's operators, by a standard one with the same output shape and the inputs it takes.
_STAND_INS = {
    "FusedConv": ("Conv", (0, 1)),
    "EmbedLayerNormalization": ("Gather", (2, 0)),
    "Attention": ("MatMul", (0, 1)),
    "QGemm": ("Gemm", (0, 3)),
    "QLinearAdd": ("Max", (0, 3)),
    "QLinearMul": ("Max", (0, 3)),
    "QLinearAveragePool": ("AveragePool", (0,)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,)),
    **dict.fromkeys(
        ("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "SkipLayerNormalization"), ("Identity", (0,))
    ),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), ("Identity", (0,))),
}
_FOR_COSTS_ONLY = ("Attention", "EmbedLayerNormalization")
"""These are inferred only for costs. More known shapes would change a stored Plan's file."""


def infer_shapes(model: ir.Model, input_shapes: Mapping[str, Sequence[int]] | None = None) -> None:
    """Fill in the types and shapes of the model's values, as far as they can be known.

    What follows from `input_shapes` is kept apart, for `shape_of` and `graph_of`, so that the
    model still has its dynamic axes when it is saved.
    """
    for value, type_proto in _solve(model, {}):
        value.type = value.type or ir.serde.deserialize_type_proto_for_type(type_proto)
        value.shape = _without_invented_names(type_proto) or value.shape
        value.meta.pop(_GIVEN_SHAPE, None)
    if input_shapes:
        for value, type_proto in _solve(model, input_shapes):
            value.meta[_GIVEN_SHAPE] = _sizes(type_proto)


def shape_of(value: ir.Value) -> Shape | None:
    """Return a value's shape for the inputs given to `infer_shapes`, or else the model's own."""
    given: Shape | None = value.meta.get(_GIVEN_SHAPE)
    return declared_shape(value) if given is None else given


def declared_shape(value: ir.Value) -> Shape | None:
    """Return the model's own shape for a value, with None for each named or negative size."""
    if value.shape is None:
        return None
    return checked_shape([size if isinstance(size, int) else -1 for size in value.shape])


def _sizes(value_type: onnx.TypeProto) -> Shape | None:
    if not value_type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dimension.dim_value
        if dimension.HasField("dim_value") and dimension.dim_value >= 0
        else None
        for dimension in value_type.tensor_type.shape.dim
    )


def _static(value_type: onnx.TypeProto | None) -> tuple[int, ...] | None:
    sizes = None if value_type is None else _sizes(value_type)
    return None if sizes is None or None in sizes else tuple(size or 0 for size in sizes)


def _without_invented_names(value_type: onnx.TypeProto) -> ir.Shape | None:
    """Return a type's shape, without the names that ONNX invents for unknown dimensions."""
    for dimension in value_type.tensor_type.shape.dim:
        if dimension.dim_param.startswith("unk__"):
            dimension.ClearField("dim_param")
    return ir.serde.deserialize_type_proto_for_shape(value_type)


def _solve(
    model: ir.Model, input_shapes: Mapping[str, Sequence[int]]
) -> Iterator[tuple[ir.Value, onnx.TypeProto]]:
    """Yield each value with its inferred type, in the main graph and in subgraphs."""
    proto, known = _outline(model, input_shapes)
    with suppress(*_FAILURES):
        proto = shape_inference.infer_shapes(proto, data_prop=True)
    types = _types_in(proto.graph)
    made = [value for node in model.graph for value in node.outputs if value.name]
    if any(_static(types.get(value.name or "")) is None for value in made):
        for node in model.graph:
            if node.op_type in _FOR_COSTS_ONLY and node.domain and not input_shapes:
                continue
            if constant_of(node.outputs[0] if node.outputs else None) is None:
                with suppress(*_FAILURES):
                    _refine(node, model, types, known)
                    _evaluate(node, model.opset_imports[""], types, known)
    for value in (*model.graph.inputs, *made):
        if value.name in types:
            yield value, types[value.name]
    yield from _inside_subgraphs(model.graph, proto.graph)


def _inside_subgraphs(
    graph: ir.Graph, proto: onnx.GraphProto
) -> Iterator[tuple[ir.Value, onnx.TypeProto]]:
    """Yield the values of a graph's subgraphs, with the types that were inferred for them."""
    inferred = {_unscoped(node.output[0]): node for node in proto.node if node.output}
    for node in graph:
        inferred_node = inferred.get(node.outputs[0].name or "") if node.outputs else None
        for attribute in inferred_node.attribute if inferred_node else ():
            if attribute.type == attribute.GRAPH and attribute.name in node.attributes:
                subgraph = node.attributes[attribute.name].as_graph()
                types = {
                    _unscoped(name): type_proto
                    for name, type_proto in _types_in(attribute.g).items()
                }
                values = (
                    *subgraph.inputs,
                    *(output for inner in subgraph for output in inner.outputs),
                )
                yield from ((value, types[value.name]) for value in values if value.name in types)
                yield from _inside_subgraphs(subgraph, attribute.g)


def _scope_subgraphs(
    graph: onnx.GraphProto, outer: Mapping[str, str], numbers: Iterator[int]
) -> None:
    """Give each subgraph names of its own.

    ONNX's inference keeps computed sizes by name alone, so one branch would take another's.
    """
    for attribute in (held for node in graph.node for held in node.attribute):
        if attribute.type != attribute.GRAPH:
            continue
        subgraph, scope = attribute.g, f"{_SCOPE}{next(numbers)}"
        given = [value_info.name for value_info in subgraph.input] + [
            tensor.name for tensor in subgraph.initializer
        ]
        made = [name for node in subgraph.node for name in node.output if name]
        names = {**outer, **{name: name + scope for name in (*given, *made)}}
        for part in (subgraph.input, subgraph.initializer, subgraph.value_info, subgraph.output):
            for described in part:
                described.name = names.get(described.name, described.name)
        for node in subgraph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        _scope_subgraphs(subgraph, names, numbers)


def _unscoped(name: str) -> str:
    return name.partition(_SCOPE)[0]


def _types_in(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """Collect the type of every value that a graph describes."""
    types = {
        tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for tensor in graph.initializer
    }
    return types | {
        value_info.name: value_info.type
        for value_info in (*graph.value_info, *graph.output, *graph.input)
    }


def _outline(
    model: ir.Model, input_shapes: Mapping[str, Sequence[int]]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return the model with its large constants as inputs, and the values of its small ones."""
    proto = onnx.ModelProto(ir_version=max(model.ir_version, 4))
    proto.opset_import.extend(helper.make_opsetid(*opset) for opset in model.opset_imports.items())
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    graph, known = proto.graph, {}

    def add_constant(name: str, tensor: ir.TensorProtocol) -> None:
        """Add a small constant with its values, or a large one as an input."""
        if tensor.size <= SMALL and tensor.dtype is not ir.DataType.STRING:
            known[name] = tensor.numpy()
            graph.initializer.append(numpy_helper.from_array(known[name], name))
        else:
            sizes = tensor.shape.numpy()
            graph.input.append(helper.make_tensor_value_info(name, tensor.dtype, sizes))

    for value in model.graph.inputs:
        if value.name and value.name in input_shapes and value.dtype is not None:
            sizes = [int(size) for size in input_shapes[value.name]]
            graph.input.append(helper.make_tensor_value_info(value.name, value.dtype, sizes))
        elif not value.is_initializer():
            graph.input.append(_described(value))
    for name, value in model.graph.initializers.items():
        if value.const_value is not None:
            add_constant(name, value.const_value)
    for node in model.graph:
        if node.outputs and (constant := constant_of(node.outputs[0])) is not None:
            add_constant(node.outputs[0].name or "", constant)
        else:
            ir.serde.serialize_node_into(graph.node.add(), node)
            graph.value_info.extend(_described(output) for output in node.outputs if output.type)
    _scope_subgraphs(graph, {}, itertools.count())
    return proto, known


def _described(value: ir.Value) -> onnx.ValueInfoProto:
    """Serialize a value's name and type, with any negative dimension left open."""
    described = ir.serde.serialize_value(value)
    for dimension in described.type.tensor_type.shape.dim:
        if dimension.dim_value < 0:  # some exporters write an open dimension as −1
            dimension.ClearField("dim_value")
    return described


def _refine(
    node: ir.Node, model: ir.Model, types: dict[str, onnx.TypeProto], known: dict[str, Array]
) -> None:
    """Infer a node's outputs again, now that more of its inputs are known."""
    if all(_static(types.get(output.name)) is not None for output in node.outputs if output.name):
        return
    proto = ir.serde.serialize_node(node)
    if node.domain == "com.microsoft":
        op_type, slots = _STAND_INS[node.op_type]
        taken = onnx.defs.get_schema(op_type, model.opset_imports[""]).attributes
        attributes = [attribute for attribute in proto.attribute if attribute.name in taken]
        proto = helper.make_node(
            op_type, [proto.input[position] for position in slots], proto.output[:1]
        )
        proto.attribute.extend(attributes)
    reads = [name for name in (*proto.input, *(value.name for value in captures_of(node))) if name]
    inputs = {name: types[name] for name in reads}
    if node.domain == "com.microsoft":
        data = reads[:1] if proto.op_type == "Gather" else reads
        inputs |= {name: _retyped(types[name], onnx.TensorProto.FLOAT) for name in data}
    outputs = shape_inference.infer_node_outputs(
        onnx.defs.get_schema(proto.op_type, model.opset_imports[proto.domain], proto.domain),
        proto,
        inputs,
        {name: numpy_helper.from_array(known[name]) for name in reads if name in known},
        opset_imports=[helper.make_opsetid(*opset) for opset in model.opset_imports.items()],
    )
    for name, type_proto in outputs.items():
        if node.domain == "com.microsoft":
            gives_float = node.op_type == "QGemm" and len(node.inputs) < 8
            stored = types[reads[0]].tensor_type.elem_type
            type_proto = type_proto if gives_float else _retyped(type_proto, stored)
            if node.op_type == "Attention":  # of its three projections, only the values come out
                last = type_proto.tensor_type.shape.dim[-1]
                last.dim_value = node.attributes.get_ints(
                    "qkv_hidden_sizes", [last.dim_value // 3]
                )[-1]
        if node.op_type == "Reshape" and _sizes(type_proto) is None:
            # Older operator sets do not take even the rank from a computed shape.
            (rank,) = _static(types[reads[1]]) or ()
            type_proto = helper.make_tensor_type_proto(
                type_proto.tensor_type.elem_type, [None] * min(rank, SMALL)
            )
        if name not in types or _detail(type_proto) > _detail(types[name]):
            types[name] = type_proto


def _retyped(value_type: onnx.TypeProto, element: int) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(element, _sizes(value_type))


def _detail(value_type: onnx.TypeProto) -> int:
    """Rank how much a type says about its shape. More is better."""
    sizes = _sizes(value_type)
    if sizes is None:
        return 0 if value_type.WhichOneof("value") else -1
    return 1 + sum(size is not None for size in sizes)


def _evaluate(
    node: ir.Node, opset: int, types: dict[str, onnx.TypeProto], known: dict[str, Array]
) -> None:
    """Compute a small output that follows from shapes and constants alone."""
    output = node.outputs[0].name or ""
    shape = _static(types[output])
    if node.domain or shape is None or math.prod(shape) > SMALL:
        return
    names = [value and value.name for value in node.inputs]
    if node.op_type in ("Shape", "Size"):
        sizes = np.array(_static(types[names[0] or ""]), np.int64)
        part = sizes[node.attributes.get_int("start") : node.attributes.get_int("end")]
        known[output] = part if node.op_type == "Shape" else np.array(part.prod())
    elif node.op_type in _ON_SHAPES:
        inputs = [known[name] if name else None for name in names]
        if results := fold(node, inputs, opset, SMALL):
            known[output] = results[0].reshape(shape)
