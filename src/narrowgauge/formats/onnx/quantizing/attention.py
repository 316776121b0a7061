"""Fuses attention that stays in float into ONNX Runtime's MultiHeadAttention.

That spares four transposes, which take a quarter of a quantized encoder's time on a batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    drop_unused,
    is_standard,
    name_of,
    operand,
    sole_reader,
)
from narrowgauge.formats.onnx.quantizing.operands import CONTRIB

_HEADS_FIRST, _KEYS_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)
_MASKED = -1e8
"""A score that is replaced by less than this gets no attention, whatever it was."""


class _NoMatchError(Exception):
    """The nodes around a softmax are not plain attention."""


class _Operand(NamedTuple):
    """The queries, keys or values as (batch, tokens, heads, width), and the scalings after that."""

    value: ir.Value
    scalings: list[ir.Node]


def fuse_attention(model: ir.Model) -> None:
    """Replace each softmax of scaled dot products, with its mask, by one operator."""
    editor = ModelEditor(model)
    for softmax in [node for node in model.graph if is_standard(node, "Softmax")]:
        try:
            _fuse(editor, softmax)
        except _NoMatchError:
            continue
        model.opset_imports.setdefault(CONTRIB, 1)
    drop_unused(model)


def _fuse(editor: ModelEditor, softmax: ir.Node) -> None:
    weighing = _expect(sole_reader(softmax.outputs[0]), "MatMul")
    joining = _expect(sole_reader(weighing.outputs[0]), "Transpose")
    is_plain = attribute(softmax, "axis", -1) in (-1, 3) and _order(joining) == _HEADS_FIRST
    if not is_plain or weighing.inputs[0] is not softmax.outputs[0]:
        raise _NoMatchError
    masking = _maker(softmax.inputs[0], "Add", "Where")
    scores = softmax.inputs[0] if masking is None else _masked_scores(masking)
    scores, scalings = _unscaled(scores)
    product = _expect(_maker(scores, "MatMul"), "MatMul")
    queries, keys, values = (
        _operand(product.inputs[0], _HEADS_FIRST),
        _operand(product.inputs[1], _KEYS_TRANSPOSED),
        _operand(weighing.inputs[1], _HEADS_FIRST),
    )
    heads, width = _heads(queries.value)
    if values.scalings or {_heads(keys.value), _heads(values.value)} != {(heads, width)}:
        raise _NoMatchError
    scale = np.prod([_factor(n, width) for n in (*scalings, *queries.scalings, *keys.scalings)])
    name = name_of(product)

    def reshaped(value: ir.Value, *sizes: int) -> ir.Value:
        target = editor.constant(f"{name}/sizes", np.array([0, 0, *sizes]))
        return editor.value(joining, "Reshape", [value, target], f"{name}/reshaped")

    flat = [reshaped(own.value, heads * width) for own in (queries, keys, values)]
    bias = [None, None, _bias(editor, joining, masking, *flat[:2])] if masking else []
    fused = editor.add(
        joining, "MultiHeadAttention", [*flat, *bias], name, num_heads=heads, scale=float(scale)
    )
    # It takes the name of the first product, so that a profile gives its time to that layer.
    fused.domain, fused.name, product.name = CONTRIB, name, fused.name
    editor.hand_over(joining.outputs[0], reshaped(fused.outputs[0], heads, width))


def _expect(node: ir.Node | None, op_type: str) -> ir.Node:
    if node is None or not is_standard(node, op_type):
        raise _NoMatchError
    return node


def _maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that computes a value, if it has one of these types."""
    node = None if value is None else value.producer()
    return node if is_standard(node, *op_types) else None


def _order(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(attribute(transpose, "perm", ()))


def _masked_scores(masking: ir.Node) -> ir.Value | None:
    """Return the scores that an Add or a Where applies the mask to."""
    if masking.op_type == "Add":
        return masking.inputs[0]
    fill = array_of(masking.inputs[1])
    if fill is None or fill.size != 1 or fill.item() > _MASKED:
        raise _NoMatchError
    return masking.inputs[2]


def _bias(
    editor: ModelEditor, before: ir.Node, masking: ir.Node, queries: ir.Value, keys: ir.Value
) -> ir.Value:
    """Build the mask as an addend of four axes, with a row per query and a column per key."""
    name, bias = f"{name_of(masking)}/bias", masking.inputs[1]
    if masking.op_type == "Where":
        zero = editor.constant(name, np.zeros((), np.float32))
        bias = editor.value(before, "Where", [*masking.inputs[:2], zero], name)
    tokens = editor.constant(name, np.array([1]))
    shapes = (editor.value(before, "Shape", [value], name) for value in (queries, keys))
    lengths = [editor.value(before, "Gather", [shape, tokens], name) for shape in shapes]
    shape = editor.value(before, "Concat", [tokens, tokens, *lengths], name, axis=0)
    return editor.value(before, "Expand", [bias, shape], name)


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, list[ir.Node]]:
    """Look through multiplications and divisions, and return what they scale, with them."""
    scalings = []
    while node := _maker(value, "Mul", "Div"):
        value = node.inputs[0]
        scalings.append(node)
    return value, scalings


def _operand(value: ir.Value | None, wanted_order: tuple[int, ...]) -> _Operand:
    """Follow an operand of a product back through its scalings and transposes."""
    order, scalings = tuple(range(4)), []
    while node := _maker(value, "Mul", "Div", "Transpose"):
        value = node.inputs[0]
        if node.op_type != "Transpose":
            scalings.append(node)
        elif len(own := _order(node)) == len(order):
            order = tuple(own[axis] for axis in order)
        else:
            raise _NoMatchError
    if value is None or order != wanted_order or value.dtype != ir.DataType.FLOAT:
        raise _NoMatchError
    return _Operand(value, scalings)


def _heads(value: ir.Value) -> tuple[int, int]:
    """Return the number of heads and their width, from the Reshape that splits them."""
    reshape = _expect(value.producer(), "Reshape")
    sizes = list(_sizes(reshape.inputs[1]))
    flat = reshape.inputs[0].shape if reshape.inputs[0] is not None else None
    channels = flat[-1] if flat and isinstance(flat[-1], int) else 0
    if len(sizes) != 4:
        raise _NoMatchError
    heads, width = sizes[2:]
    if heads == -1 and width > 0:
        heads = channels // width
    elif width == -1 and heads > 0:
        width = channels // heads
    if min(heads, width) < 1:
        raise _NoMatchError
    return heads, width


def _sizes(target: ir.Value | None) -> Iterator[int]:
    """Yield a Reshape's target, with 0 for each size that is computed."""
    joined = _maker(target, "Concat")
    for part in joined.inputs if joined else [target]:
        yield from [0] if (sizes := array_of(part)) is None else sizes.tolist()


def _factor(scaling: ir.Node, width: int) -> float:
    number = _number(scaling.inputs[1], width)
    return number if scaling.op_type == "Mul" else 1 / number


def _number(value: ir.Value | None, width: int) -> float:
    """Evaluate a scale. PyTorch's exporter computes it from the width of the queries."""
    if (array := array_of(value)) is not None and array.size == 1 and array.item():
        return float(array.item())
    if node := _maker(value, "Cast", "Sqrt"):
        return float(_number(node.inputs[0], width) ** (0.5 if node.op_type == "Sqrt" else 1))
    if node := _maker(value, "Div", "Mul"):
        return _number(node.inputs[0], width) * _factor(node, width)
    last_size = _expect(_maker(value, "Slice"), "Slice")
    shape, start = _expect(_maker(last_size.inputs[0], "Shape"), "Shape"), operand(last_size, 1)
    is_last = np.array_equal(np.asarray(array_of(start)), [-1])
    if not is_last or _heads(_operand(shape.inputs[0], _HEADS_FIRST).value)[1] != width:
        raise _NoMatchError
    return width
