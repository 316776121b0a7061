"""Fuses attention into one operator, with the heads' reshaping and the KV cache's growth.

It is ONNX's own Attention. That was faster than ONNX Runtime's GroupQueryAttention and
MultiHeadAttention, and unlike the first it takes any batch and any padding. The model's own mask
is kept, so windows and position biases stay as they are.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    operand,
    sole_reader,
)
from narrowgauge.formats.onnx.quantizing.patterns import depends_on, maker, match, number, uncast

_HEADS_FIRST, _TOKENS_LAST, _HEADS_FIRST_TOKENS_LAST = [0, 2, 1, 3], [0, 1, 3, 2], [0, 2, 3, 1]
_MASKED = np.float32(-1e30)
"""It is not minus infinity, which would make NaN of a padded token that attends to nothing."""


@dataclass(frozen=True)
class _Flat:
    """A query, key or value before it is split into heads."""

    value: ir.Value
    heads: int
    factor: float
    rotary: ir.Node | None


class AttentionFuser:
    """Replaces each softmax(QKᵀ)V pattern in a model with an Attention node."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._editor = model, ModelEditor(model)
        self._masks: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        for node in list(self._model.graph.all_nodes()):
            if is_standard(node, "MatMul") and (softmax := _softmax_before(node)):
                self._fuse(node, softmax)

    def _fuse(self, last: ir.Node, softmax: ir.Node) -> None:
        """Fuse the attention that has this Softmax and ends in the MatMul `last`, if it matches."""
        scores, added, factors = _input(softmax), None, list[ir.Value]()
        for side in (0, 1) if match(scores, ("Add",)) is not None else ():
            if match(_unscaled(_input(maker(scores), side), []), ("MatMul",)) is not None:
                scores, added = _input(maker(scores), side), _input(maker(scores), 1 - side)
                break
        if not (product := match(_unscaled(scores, factors), ("MatMul", "query", "keys"))):
            return
        query, key = _unscaled(product["query"], factors), self._key(last, product["keys"], factors)
        if key is None:
            return
        key, value = _unrepeated(key), _unrepeated(_input(last, 1))
        mask = _unsliced(added) if added else None
        grown = [match(tensor, ("Concat", "past", "new")) or {} for tensor in (key, value)]
        takes_cache = all(concat and concat["past"].is_graph_input() for concat in grown)
        takes_cache = takes_cache and not (mask and depends_on(mask[0], key, value))
        presents, pasts = (
            ([key, value], [concat["past"] for concat in grown]) if takes_cache else ([], [])
        )
        operands = [query, *([concat["new"] for concat in grown] if takes_cache else [key, value])]
        name, result = f"{softmax.name}/attention", last.outputs[0]
        scale = math.prod(_factor(factor, 1) or 0 for factor in factors)
        by_head_size = scale != math.prod(_factor(factor, 4) or 0 for factor in factors)
        heads, flats = {}, list(filter(None, map(_flat, operands)))
        if len(flats) == len(operands) and flats[2].factor == 1 and (joined := _joined(result)):
            heads = {"q_num_heads": flats[0].heads, "kv_num_heads": flats[1].heads}
            if (factor := flats[0].factor * flats[1].factor) != 1 and by_head_size:
                return
            result, scale = joined, scale * factor
            operands = [self._turned(last, flat) for flat in flats]
        bias = self._bias(last, *mask, operands[0], 1 if heads else 2) if mask else None
        options = {**heads, **({} if by_head_size else {"scale": float(scale)})}
        inputs = [*operands, bias, *pasts] if bias or pasts else operands
        fused = self._editor.add(last, "Attention", inputs, name, 1 + len(pasts), **options)
        for old, new in zip([result, *presents], fused.outputs, strict=True):
            self._editor.hand_over(old, new)

    def _key(self, last: ir.Node, keys: ir.Value, factors: list[ir.Value]) -> ir.Value | None:
        """Find the keys as (batch, heads, tokens, size), behind their transposed form."""
        keys = _unscaled(keys, factors)
        if (key := _before_transpose(keys, _TOKENS_LAST)) is not None:
            return key
        if (split := _before_transpose(keys, _HEADS_FIRST_TOKENS_LAST)) is None:
            return None
        return self._editor.value(last, "Transpose", [split], f"{last.name}/key", perm=_HEADS_FIRST)

    def _turned(self, last: ir.Node, flat: _Flat) -> ir.Value:
        """Apply the rotary embedding, if there is one, before the heads are split."""
        if flat.rotary is None:
            return flat.value
        inputs, name = [flat.value, *flat.rotary.inputs[1:]], f"{flat.rotary.name}/flat"
        return self._editor.value(last, "RotaryEmbedding", inputs, name, num_heads=flat.heads)

    def _bias(
        self, last: ir.Node, mask: ir.Value, is_boolean: bool, query: ir.Value, axis: int
    ) -> ir.Value:
        """Build the attention bias once for all layers, with a row for each query as required."""
        if mask not in self._masks:
            editor, name, bias = self._editor, f"{mask.name}/bias", mask
            if is_boolean:
                either = [
                    editor.constant(name, np.asarray(fill)) for fill in (np.float32(0), _MASKED)
                ]
                bias = editor.value(last, "Where", [mask, *either], name)
            count = editor.value(last, "Shape", [query], name, start=axis, end=axis + 1)
            one = editor.constant(name, np.ones(1, np.int64))
            shape = editor.value(last, "Concat", [count, one], name, axis=0)
            self._masks[mask] = editor.value(last, "Expand", [bias, shape], name)
        return self._masks[mask]


def _input(node: ir.Node, slot: int = 0) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None
    return value


def _softmax_before(matmul: ir.Node) -> ir.Node | None:
    """Find the Softmax that a MatMul reads, behind PyTorch's zeroing of wholly masked rows."""
    shares = _input(matmul)
    if zeroed := match(shares, ("Where", ("IsNaN", "shares"), 0.0, "shares")):
        shares = zeroed["shares"]
    is_last_axis = match(shares, ("Softmax",)) is not None
    return (
        maker(shares) if is_last_axis and attribute(maker(shares), "axis", -1) in (-1, 3) else None
    )


def _factor(value: ir.Value, head_size: int) -> float | None:
    """Evaluate a scale that is a constant, or that the model computes from the head size."""
    if (constant := number(value)) is not None:
        return constant
    if matched := match(value, ("Sqrt", "x")):
        inner = _factor(matched["x"], head_size)
        return inner and math.sqrt(abs(inner))
    if matched := match(value, ("Div", 1.0, "x")):
        inner = _factor(matched["x"], head_size)
        return inner and 1 / inner
    return None if match(value, ("Slice", ("Shape",), -1.0)) is None else head_size


def _unscaled(value: ir.Value, factors: list[ir.Value]) -> ir.Value:
    """Look through multiplications by scalars, and append each scalar to `factors`."""
    for side in (1, 0) if match(value, ("Mul",)) is not None else ():
        if _factor(factor := _input(maker(value), side), 1):
            factors.append(factor)
            return _unscaled(_input(maker(value), 1 - side), factors)
    return uncast(value)


def _before_transpose(value: ir.Value, order: list[int]) -> ir.Value | None:
    transposed = match(value, ("Transpose", "x"))
    return (
        transposed["x"]
        if transposed and list(attribute(maker(value), "perm", ())) == order
        else None
    )


def _unrepeated(value: ir.Value) -> ir.Value:
    """Undo the copying of a shared head, which exports do for grouped-query attention."""
    repeated = match(value, ("Reshape", ("Expand", ("Unsqueeze", "x"))))
    return uncast(repeated["x"] if repeated else value)


def _unsliced(mask: ir.Value) -> tuple[ir.Value, bool]:
    """Look through each layer's needless Slice of the mask. Also say whether it is boolean."""
    selected = match(mask, ("Where", "allowed", 0.0, -math.inf))
    mask = selected["allowed"] if selected else mask
    while cut := match(mask, ("Slice", "x", 0.0)):
        mask = cut["x"]
    return mask, bool(selected)


def _flat(value: ir.Value) -> _Flat | None:
    """Find a query, key or value as it was before its split into heads."""
    rotary = maker(value) if match(value, ("RotaryEmbedding",)) is not None else None
    split = _before_transpose(_input(rotary) if rotary else value, _HEADS_FIRST)
    if not (reshaped := match(split, ("Reshape", "x", "shape"))):
        return None
    shape, factors = reshaped["shape"], list[ir.Value]()
    is_joined = match(shape, ("Concat",)) is not None
    sizes = array_of(maker(shape).inputs[-1] if is_joined else shape)
    flat = _unscaled(reshaped["x"], factors)
    if sizes is None or sizes[-1] < 1 or not (width := _width(flat)):
        return None
    factor = math.prod(number(scalar) or math.nan for scalar in factors)
    return _Flat(flat, width // int(sizes[-1]), factor, rotary)


def _width(value: ir.Value) -> int | None:
    """Return the width of a projection's output, if it is known."""
    node = value.producer()
    if node is None:
        return None
    if is_standard(node, "MatMul") and (weights := constant_of(operand(node, 1))) is not None:
        return int(weights.shape.numpy()[-1])
    if is_standard(node, "Split") and (sizes := array_of(operand(node, 1))) is not None:
        return int(sizes[value.index() or 0])
    sides = (_width(_input(node, side)) for side in (0, 1)) if is_standard(node, "Add") else ()
    return next(filter(None, sides), None)


def _joined(result: ir.Value) -> ir.Value | None:
    """Find the attention's result once its heads are side by side again."""
    turn = sole_reader(result)
    if turn is None or _before_transpose(turn.outputs[0], _HEADS_FIRST) is None:
        return None
    readers = [use.node for use in turn.outputs[0].uses() if not is_standard(use.node, "Shape")]
    is_joined = len(readers) == 1 and is_standard(readers[0], "Reshape")
    return readers[0].outputs[0] if is_joined else None
