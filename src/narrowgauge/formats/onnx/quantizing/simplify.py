"""Folds constants, and removes operators that do nothing."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of, fold, subgraphs_of
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    open_graphs,
    open_nodes,
    operand,
    sole_reader,
)

# These operators are exact, so a Plan gives the same bytes on every machine.
_FOLDABLE = frozenset(
    {
        *("Cast", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity"),
        *("Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
        *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Equal", "Where"),
    }
)
_SMALL = 1024


def lift_constants(model: ir.Model) -> None:
    """Make every constant an initializer, and no initializer an input."""
    fed = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(fed)
    whole = ModelEditor(model)
    for graph in open_graphs(model):
        editor = whole.within(graph)
        for node in list(graph):
            if is_standard(node, "Constant") and not node.outputs[0].is_graph_output():
                tensor = constant_of(node.outputs[0])
                if tensor is not None and tensor.dtype is not ir.DataType.STRING:
                    editor.hand_over(node.outputs[0], editor.constant("constant", tensor.numpy()))
                    editor.remove(node)


def fold_constants(model: ir.Model) -> bool:
    """Compute what depends on constants alone, unless that makes the file larger."""
    editor, changed = ModelEditor(model), False
    for node in open_nodes(model):
        if _is_foldable(node) and (results := _evaluate(node, model.opset_imports[""])):
            for output, result in zip(node.outputs, results, strict=True):
                editor.hand_over(output, editor.constant("constant", result))
            editor.remove(node)
            changed = True
    return changed


def fold_weight_norm(model: ir.Model) -> bool:
    """Compute the weights of a layer that PyTorch's weight normalization left as a formula."""
    editor, changed = ModelEditor(model), False
    for node in open_nodes(model):
        if not is_standard(node, "ReduceL2") or node.outputs[0].is_graph_output():
            continue
        weights, given_axes = array_of(node.inputs[0]), array_of(operand(node, 1))
        axes = tuple(attribute(node, "axes", ()) if given_axes is None else given_axes.tolist())
        if axes and weights is not None and weights.dtype == np.float32:
            # In float64 the order of the sum does not show, so every machine gets the same bytes.
            squares = np.square(weights, dtype=np.float64)
            norms = np.sqrt(squares.sum(axes, keepdims=bool(attribute(node, "keepdims", 1))))
            editor.hand_over(node.outputs[0], editor.constant("norms", norms.astype(np.float32)))
            editor.remove(node)
            changed = True
    if changed:
        fold_constants(model)
    return changed


def _is_foldable(node: ir.Node) -> bool:
    """Say whether a node is an exact operator whose inputs are all constants."""
    if node.domain or node.op_type not in _FOLDABLE or subgraphs_of(node):
        return False
    constants = [constant_of(value) for value in node.inputs if value is not None]
    return None not in constants and not any(output.is_graph_output() for output in node.outputs)


def _evaluate(node: ir.Node, opset: int) -> list[np.ndarray] | None:
    """Compute a node's outputs, or return None if they would be larger than its inputs."""
    inputs = [array_of(value) for value in node.inputs]
    results = fold(node, inputs, opset, _SMALL) or []
    distinct = dict(zip(node.inputs, inputs, strict=True))
    given = sum(array.size for array in distinct.values() if array is not None)
    fits = sum(result.size for result in results) <= max(given, _SMALL)
    return results if fits and all(result.dtype != object for result in results) else None


def remove_no_ops(model: ir.Model) -> bool:
    """Remove Identity, idle Dropout, and a Cast to the same type."""
    editor, changed = ModelEditor(model), False
    for node in open_nodes(model):
        if _does_nothing(node) and not node.outputs[0].is_graph_output():
            assert node.inputs[0] is not None
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            editor.remove(node)
            changed = True
    return changed


def unflatten_softmax(model: ir.Model) -> bool:
    """Remove the Flatten and Reshape that raising the opset puts around a last-axis Softmax."""
    editor, changed = ModelEditor(model), False
    for node in [
        candidate
        for candidate in open_nodes(model)
        if is_standard(candidate, "Softmax", "LogSoftmax")
    ]:
        flatten = node.inputs[0].producer() if node.inputs[0] is not None else None
        reshape = sole_reader(node.outputs[0])
        if flatten is None or reshape is None or attribute(node, "axis", -1) not in (1, -1):
            continue
        if is_standard(flatten, "Flatten") and (data := _rows_kept_by(flatten, reshape)):
            node.replace_input_with(0, data)
            node.attributes.add(ir.AttrInt64("axis", -1))
            editor.hand_over(reshape.outputs[0], node.outputs[0])
            editor.remove(reshape)
            changed = True
    return changed


def _rows_kept_by(flatten: ir.Node, reshape: ir.Node) -> ir.Value | None:
    """Return the Flatten's input, if it keeps the last axis whole and the Reshape undoes it."""
    data = flatten.inputs[0]
    if data is None or data.shape is None or not is_standard(reshape, "Reshape"):
        return None
    sizes = reshape.inputs[1].producer() if reshape.inputs[1] is not None else None
    if sizes is None or not is_standard(sizes, "Shape") or sizes.inputs[0] is not data:
        return None
    is_whole = not attribute(sizes, "start", 0) and attribute(sizes, "end") is None
    return data if is_whole and attribute(flatten, "axis", 1) in (-1, len(data.shape) - 1) else None


def _does_nothing(node: ir.Node) -> bool:
    """Say whether a node passes its input on unchanged."""
    if is_standard(node, "Dropout"):
        mask_used = any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:])
        training = operand(node, 2)
        return not mask_used and (training is None or array_of(training) == np.False_)
    if is_standard(node, "Cast"):
        return node.inputs[0] is not None and node.inputs[0].dtype == attribute(node, "to")
    return is_standard(node, "Identity")
