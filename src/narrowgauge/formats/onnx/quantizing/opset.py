"""Raises a model's opset, without copying its weights.

ONNX's converter does most of it. The rest of this file mends what that gets wrong.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from narrowgauge.errors import ModelError
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    name_of,
    operand,
)

PER_CHANNEL = 13
FLOAT16_SCALES = 19
FOUR_BITS = 21

_IR_VERSIONS = {PER_CHANNEL: 7, FLOAT16_SCALES: 9, FOUR_BITS: 10}
_SMALL = 256
_LAST_CONVERTED = 20
"""Opset 21 only adds types and options, but for GroupNormalization, which the converter skips."""
_ROUNDS_BY_SCALE = "narrowgauge.rounds_by_scale"
"""Marks, in its `meta`, a node that was a nearest Resize of opset 10."""


def raised(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy of the model at `opset` or later."""
    current = model.opset_imports.get("", opset)
    result = model.clone()
    result.ir_version = max(model.ir_version, _IR_VERSIONS[opset])
    if current >= opset:
        result.opset_imports.setdefault("", opset)
        return result
    try:
        _refuse_lost_meanings(result, current)
        result = _converted(result, min(opset, _LAST_CONVERTED))
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as cause:
        raise ModelError(
            f"The model uses opset {current} and could not be raised to {opset}, which its integer "
            f"form needs ({str(cause).strip().splitlines()[-1]}). Export it with a later opset."
        ) from cause
    result.opset_imports[""] = opset
    # The converter fills in the shapes that it infers; the declared ones are the model's contract.
    for mine, declared in zip(result.graph.outputs, model.graph.outputs, strict=True):
        mine.shape = declared.shape
    if current < 11:
        _keep_old_resizing(result, may_shrink=current == 10)
        _retype_former_attributes(result)
    if opset > _LAST_CONVERTED:
        _normalize_by_channel(result)
    return result


def _refuse_lost_meanings(model: ir.Model, current: int) -> None:
    """Refuse to convert a model whose operators would mean something else in a later opset."""
    if current < 9 and _nodes(model, "Scan"):
        raise version_converter.ConvertError("its Scan has a batch axis, as no later one has")
    masks = [mask for node in _nodes(model, "Dropout") for mask in node.outputs[1:]]
    if current < 12 and any(mask.uses() or mask.is_graph_output() for mask in masks):
        raise version_converter.ConvertError("it reads a Dropout's mask, whose values would change")


def _converted(model: ir.Model, opset: int) -> ir.Model:
    """Run ONNX's version converter, with the large initializers set aside as inputs meanwhile."""
    large = {}
    for name, value in list(model.graph.initializers.items()):
        if value.const_value is not None and value.const_value.size > _SMALL:
            large[name] = tensor = value.const_value
            value.type, value.shape, value.const_value = (
                ir.TensorType(tensor.dtype),
                ir.Shape(tensor.shape.numpy()),
                None,
            )
            del model.graph.initializers[name]
            model.graph.inputs.append(value)
    result = ir.from_proto(version_converter.convert_version(ir.to_proto(model), opset))
    for value in [port for port in result.graph.inputs if port.name in large]:
        result.graph.inputs.remove(value)
        value.const_value = large[name_of(value)]
        result.graph.register_initializer(value)
    return result


def _nodes(model: ir.Model, *types: str) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if is_standard(node, *types)]


def _keep_old_resizing(model: ir.Model, may_shrink: bool) -> None:
    """Keep the only resize mode from before opset 11, which is not the later default."""
    for node in _nodes(model, "Resize"):
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        if attribute(node, "mode", "nearest") == "nearest":
            scales = array_of(operand(node, 2))
            shrinks = scales is not None and scales.max() <= 1
            node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))
            node.meta[_ROUNDS_BY_SCALE] = may_shrink and not shrinks


def split_resize(model: ir.Model) -> bool:
    """Split an opset 10 Resize in two: it rounds up where it shrinks, and down elsewhere."""
    editor, changed = ModelEditor(model), False
    for node in _nodes(model, "Resize"):
        scales, name = array_of(operand(node, 2)), f"{node.name}/shrunk"
        if not node.meta.get(_ROUNDS_BY_SCALE) or (scales is not None and scales.min() >= 1):
            continue
        if scales is None:
            operands = [node.inputs[2], editor.constant(f"{name}/one", np.ones((), np.float32))]
            down, up = (editor.value(node, op, operands, f"{name}/{op}") for op in ("Min", "Max"))
        else:
            down = editor.constant(f"{name}/scales", np.minimum(scales, 1))
            up = editor.constant(f"{node.name}/scales", np.maximum(scales, 1))
        shrink = editor.add(node, "Resize", [*node.inputs[:2], down], name)
        shrink.attributes.update(node.attributes)
        shrink.attributes.add(ir.AttrString("nearest_mode", "ceil"))
        node.replace_input_with(0, shrink.outputs[0])
        node.replace_input_with(2, up)
        changed = True
    return changed


def _retype_former_attributes(model: ir.Model) -> None:
    """Give Clip's limits and Pad's value the data's type. The converter makes them float32."""
    editor = ModelEditor(model)
    for node in _nodes(model, "Clip", "Pad"):
        dtype = node.outputs[0].dtype
        if dtype not in (ir.DataType.FLOAT16, ir.DataType.DOUBLE):
            continue
        for slot in (1, 2) if node.op_type == "Clip" else (2,):
            if (number := array_of(operand(node, slot))) is not None:
                with np.errstate(over="ignore"):
                    retyped = number.astype(dtype.numpy())
                node.replace_input_with(slot, editor.constant(f"{node.name}/{slot}", retyped))


def _normalize_by_channel(model: ir.Model) -> None:
    """Expand GroupNormalization's scale and bias from one per group to one per channel."""
    editor = ModelEditor(model)
    for node in _nodes(model, "GroupNormalization"):
        name = f"{node.name}/by_channel"
        groups, column, flat = (
            editor.constant(name, np.array(sizes, np.int64))
            for sizes in ([attribute(node, "num_groups")], [-1, 1], [-1])
        )
        channels = editor.value(node, "Shape", node.inputs[:1], name, start=1, end=2)
        members = editor.value(node, "Div", [channels, groups], name)
        for slot in (1, 2):
            upright = editor.value(node, "Reshape", [node.inputs[slot], column], name)
            repeated = editor.value(node, "Expand", [upright, members], name)
            node.replace_input_with(slot, editor.value(node, "Reshape", [repeated, flat], name))
        if node.outputs[0].dtype is ir.DataType.DOUBLE:
            node.attributes.add(ir.AttrInt64("stash_type", ir.DataType.DOUBLE))
