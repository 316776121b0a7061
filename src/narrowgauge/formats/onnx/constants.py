"""Reads initializers and Constant nodes, and folds nodes with ONNX's reference evaluator."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from narrowgauge.graph.tensor import Array

_LITERAL_TYPES = {"float": np.float32, "int": np.int64}

_OPEN_END = np.iinfo(np.int32).max


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a constant's tensor without reading its data, or None for a computed value."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    if (node.domain, node.op_type) != ("", "Constant"):
        return None
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            return None
        if attribute.type is ir.AttributeType.TENSOR:
            return attribute.as_tensor()
        literal = name.removeprefix("value_").removesuffix("s")
        if literal == "string":
            return ir.StringTensor(np.char.encode(np.array(attribute.value, str)))
        if literal in _LITERAL_TYPES:
            return ir.Tensor(np.array(attribute.value, _LITERAL_TYPES[literal]))
    return None


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """List the subgraphs that a control-flow node holds."""
    subgraphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
            subgraphs.append(attribute.value)
        elif attribute.type is ir.AttributeType.GRAPHS and not attribute.is_ref():
            subgraphs += attribute.value
    return subgraphs


def captures_of(node: ir.Node) -> list[ir.Value]:
    """List the outer values that a node's subgraphs read."""
    captured: dict[ir.Value, None] = {}
    for subgraph in subgraphs_of(node):
        own = {*subgraph.inputs, *subgraph.initializers.values()}
        for inner in subgraph:
            reads = (*inner.inputs, *captures_of(inner))
            captured.update({read: None for read in reads if read is not None and read not in own})
            own.update(inner.outputs)
    return list(captured)


def fold(
    node: ir.Node, inputs: Sequence[Array | None], opset: int, most_made: int
) -> list[Array] | None:
    """Compute a node's outputs from constant inputs, or return None to leave it to the runtime.

    An operator that makes a tensor out of sizes may make `most_made` elements.
    """
    # These take a moment and some memory to load, and most models have nothing to fold.
    from onnx.reference import ReferenceEvaluator

    proto = ir.serde.serialize_node(node)
    # Named by position, since one tensor may be both a Slice's starts and something else.
    proto.input[:] = [
        "" if array is None else f"in{position}" for position, array in enumerate(inputs)
    ]
    proto.output[:] = [f"out{position}" for position in range(len(node.outputs))]
    feeds = {f"in{position}": array for position, array in enumerate(inputs) if array is not None}
    try:
        with np.errstate(all="ignore"):
            if not _elements_made(node.op_type, list(feeds.values())) <= most_made:
                return None
            if node.op_type == "Slice" and "in4" in feeds:
                feeds["in1"] = _clamped_starts(
                    *(feeds.get(f"in{position}") for position in range(5))
                )
            evaluator = ReferenceEvaluator(proto, opsets={"": opset})
            return [np.asarray(result) for result in evaluator.run(None, feeds)]
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        return None


def _elements_made(op_type: str, inputs: Sequence[Array]) -> float:
    """Count the elements that an operator makes out of mere sizes, as Range and Expand do."""
    if op_type == "Range":
        start, limit, delta = (float(array.item()) for array in inputs)
        return (limit - start) / delta
    if op_type in ("ConstantOfShape", "Expand"):
        return float(np.prod(inputs[-1], dtype=np.float64))
    return 0


def _clamped_starts(*inputs: Array | None) -> Array:
    """Clamp a backward Slice's starts. From before the first element, NumPy would give nothing."""
    data, starts, ends, axes, steps = map(np.asarray, inputs)
    if ((steps < 0) & (ends >= _OPEN_END)).any():
        raise ValueError("ONNX Runtime goes back to the first element, and the standard does not")
    sizes = np.array(data.shape)[np.arange(starts.size) if inputs[3] is None else axes]
    return np.asarray(np.maximum(starts, -sizes), starts.dtype)
