"""Finds the weights of the ONNX operators that have no static integer form."""

from dataclasses import replace

import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.formats.onnx.quantizing.editor import array_of, attribute, name_of, operand
from narrowgauge.graph import Kind
from narrowgauge.passes.layers import storable, weighted, with_stored
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import Layer, Weights

CONTRIB = "com.microsoft"

_EITHER = (-1, -2)
# For each input that holds weights, these are the axes whose channels may each have a scale.
_SLOTS: dict[str, dict[int, tuple[int, ...]]] = {
    **{type: {1: (1,), 2: (1,)} for type in ("LSTM", "GRU", "RNN")},
    **{type: {1: (0,)} for type in ("Conv", "FusedConv", "DeformConv")},
    **{type: {0: _EITHER, 1: _EITHER} for type in ("Gemm", "FusedGemm", "FusedMatMul", "Einsum")},
    **{type: {1: (-1,)} for type in ("Attention", "GemmFastGelu")},
    "ConvTranspose": {1: (0, 1)},
    "MatMul": {0: (-2,), 1: (-1,)},
    "EmbedLayerNormalization": {2: (0,), 3: (0,), 4: (0,)},
}
WITH_WEIGHTS = frozenset(_SLOTS)

_ATTENTION_BIAS = 5
_OF_QATTENTION = {
    *("num_heads", "unidirectional", "scale", "mask_filter_value"),
    *("do_rotary", "past_present_share_buffer"),
}


def float_constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a float32 constant's tensor, or None for anything else."""
    tensor = constant_of(value)
    return tensor if tensor is not None and tensor.dtype is ir.DataType.FLOAT else None


def with_weights(node: ir.Node, layer: Layer) -> Layer:
    """Add the node's weights to its layer, and its dynamic form if it has one."""
    if node.domain not in ("", CONTRIB) or node.op_type not in _SLOTS:
        return layer
    if node.op_type == "Attention" and (fused := _attention(node, layer)):
        return fused
    weights_by_slot = {
        slot: storable(name_of(node.inputs[slot]), tuple(tensor.shape.numpy()), axes, tensor.numpy)
        for slot, axes in _SLOTS[node.op_type].items()
        if (tensor := float_constant(operand(node, slot))) is not None
    }
    slots = {slot for slot in weights_by_slot if weights_by_slot[slot]}
    is_lstm = (
        node.op_type == "LSTM"
        and weights_by_slot.keys() == {1, 2}
        and not attribute(node, "layout")
    )
    if is_lstm and slots:  # its kernel takes both in integers, even if one is a vector
        operands = (_whole(node.inputs[slot], 1, 2) for slot in weights_by_slot)
        stored = with_stored(layer, operands, dynamic=True)
        return replace(stored, runtime_operator="DynamicQuantizeLSTM")
    return with_stored(
        layer, weights_by_slot.values(), dynamic=node.op_type == "MatMul" and slots == {1}
    )


def _whole(value: ir.Value | None, output_axis: int, input_axis: int) -> Weights:
    """Describe a whole constant as weights with these output and input axes."""
    tensor = float_constant(value)
    assert tensor is not None
    shape = tuple(tensor.shape.numpy())
    return Weights(name_of(value), shape, output_axis, input_axis, tensor.numpy)


def _attention(node: ir.Node, layer: Layer) -> Layer | None:
    """Describe ONNX Runtime's Attention, which projects its own queries, keys and values."""
    bias, sizes = array_of(operand(node, 2)), attribute(node, "qkv_hidden_sizes", ())
    is_plain = node.attributes.keys() - {"qkv_hidden_sizes"} <= _OF_QATTENTION
    is_plain &= len(set(sizes)) <= 1 and not any(node.inputs[_ATTENTION_BIAS:])
    if node.domain != CONTRIB or not is_plain or bias is None or not float_constant(node.inputs[1]):
        return None
    weights, data = _whole(node.inputs[1], 1, 0), name_of(node.inputs[0])
    fused = weighted(layer, Kind.MATMUL, data, weights, [Precision.DYNAMIC])
    return replace(fused, bias=bias, runtime_operator="QAttention")
