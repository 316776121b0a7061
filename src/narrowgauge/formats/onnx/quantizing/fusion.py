"""Folds neighbouring operators into a convolution or a Gemm, without changing the result."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    name_of,
    open_nodes,
    operand,
    sole_reader,
)
from narrowgauge.graph.tensor import Array


def fold_padding(model: ir.Model) -> bool:
    """Move a Pad of zeros into the convolution that reads it."""
    changed = False
    for conv in [node for node in open_nodes(model) if is_standard(node, "Conv")]:
        pad = conv.inputs[0].producer() if conv.inputs[0] is not None else None
        if pad is None or not is_zero_padding(pad) or operand(pad, 3) is not None:
            continue
        amounts = array_of(pad.inputs[1])
        if amounts is None or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        sides = amounts.reshape(2, -1)
        if sides[:, :2].any() or sides.min() < 0:
            continue
        total = sides[:, 2:].ravel() + np.array(attribute(conv, "pads", 0))
        conv.attributes.pop("auto_pad", None)
        conv.attributes.add(ir.AttrInt64s("pads", total.tolist()))
        conv.replace_input_with(0, pad.inputs[0])
        changed = True
    return changed


def is_zero_padding(node: ir.Node) -> bool:
    """Say whether a node is a Pad that fills with a constant zero."""
    if not is_standard(node, "Pad") or attribute(node, "mode", "constant") != "constant":
        return False
    fill = array_of(operand(node, 2))
    return operand(node, 2) is None or (fill is not None and not fill.any())


def fold_batch_norm(model: ir.Model) -> bool:
    """Fold a batch norm, or a per-channel Mul or Add, into the Conv or Gemm before it."""
    editor, changed = ModelEditor(model), False
    for node in [
        candidate for candidate in open_nodes(model) if is_standard(candidate, "Conv", "Gemm")
    ]:
        if node.graph is None:
            continue
        while (after := sole_reader(node.outputs[0])) and _fold_into(editor, node, after):
            changed = True
    return changed


def _fold_into(editor: ModelEditor, node: ir.Node, after: ir.Node) -> bool:
    """Fold the node `after` into this one's weights and bias if it can be, and say if it was."""
    if not is_standard(after, "BatchNormalization", "Mul", "Add"):
        return False
    weights, bias = array_of(node.inputs[1]), array_of(operand(node, 2))
    if weights is None or (bias is None and operand(node, 2) is not None):
        return False
    if node.op_type == "Gemm" and attribute(node, "beta", 1.0) != 1:
        return False
    axis = 1 if node.op_type == "Gemm" and not attribute(node, "transB", 0) else 0
    affine = _affine(after, weights.shape[axis], weights.ndim)
    if affine is None or weights.dtype != np.float32:
        return False
    factor, offset = affine
    spread = np.expand_dims(
        factor, tuple(other_axis for other_axis in range(weights.ndim) if other_axis != axis)
    )
    scaled = (weights * spread).astype(np.float32)
    shifted = ((0 if bias is None else bias) * factor + offset).astype(np.float32)
    editor.set_input(node, 1, editor.constant(f"{node.name}/weights", scaled))
    editor.set_input(node, 2, editor.constant(f"{node.name}/bias", shifted))
    editor.hand_over(after.outputs[0], node.outputs[0])
    editor.remove(after)
    return True


def _affine(node: ir.Node, channels: int, rank: int) -> tuple[Array, Array] | None:
    """Return the factor and offset that a node applies to each channel of axis 1."""
    constants = [array for value in node.inputs if (array := array_of(value)) is not None]
    if node.op_type == "BatchNormalization":
        training = attribute(node, "training_mode", 0) or any(map(name_of, node.outputs[1:]))
        if (
            training
            or len(constants) != 4
            or any(constant.shape != (channels,) for constant in constants)
        ):
            return None
        gamma, beta, mean, variance = (constant.astype(np.float64) for constant in constants)
        factor = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factor, beta - mean * factor
    if len(constants) != 1 or constants[0].ndim > rank or not np.isfinite(constants[0]).all():
        return None
    shape = (1,) * (rank - constants[0].ndim) + constants[0].shape
    if constants[0].size != shape[1] or shape[1] not in (1, channels):
        return None
    values = np.broadcast_to(constants[0].ravel().astype(np.float64), channels)
    return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)


def batch_norm_as_convolution(model: ir.Model) -> bool:
    """Rewrite a lone batch norm, which has no integer form, as a depthwise 1×1 convolution."""
    editor, changed = ModelEditor(model), False
    for node in [
        candidate for candidate in open_nodes(model) if is_standard(candidate, "BatchNormalization")
    ]:
        data, gamma = node.inputs[0], array_of(node.inputs[1])
        if data is None or gamma is None or data.dtype is not ir.DataType.FLOAT:
            continue
        if (
            data.shape is None
            or len(data.shape) != 4
            or not (affine := _affine(node, gamma.size, 4))
        ):
            continue
        factor, offset = (array.astype(np.float32) for array in affine)
        name = name_of(node)
        weights = editor.constant(f"{name}/weights", factor.reshape(-1, 1, 1, 1))
        inputs = [data, weights, editor.constant(f"{name}/bias", offset)]
        conv = editor.add(node, "Conv", inputs, name, group=gamma.size, kernel_shape=[1, 1])
        editor.hand_over(node.outputs[0], conv.outputs[0])
        editor.remove(node)
        conv.name, changed = name, True
    return changed


def plain_gemm(model: ir.Model) -> bool:
    """Fold a Gemm's alpha and beta, and give it one bias per output, as integer kernels need."""
    editor, changed = ModelEditor(model), False
    for node in [candidate for candidate in open_nodes(model) if is_standard(candidate, "Gemm")]:
        if operand(node, 2) is None and attribute(node, "beta", 1.0) != 1:
            del node.attributes["beta"]  # it would scale the bias that correction adds
            changed = True
        for slot, name in ((1, "alpha"), (2, "beta")):
            if (factor := attribute(node, name, 1.0)) != 1 and (
                values := array_of(operand(node, slot))
            ) is not None:
                scaled = values * values.dtype.type(factor)
                editor.set_input(node, slot, editor.constant(f"{node.name}/{name}", scaled))
                del node.attributes[name]
                changed = True
    return changed
