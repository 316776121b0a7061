"""Describes ONNX operators in the neutral terms of kind, window and multiply-accumulates."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from narrowgauge.graph import Kind
from narrowgauge.graph.cost import products
from narrowgauge.graph.layers import (
    LayerFacts,
    attention_products,
    channels_first_convolution,
    einsum_products,
    first_known,
    matrix_products,
    sum_of,
    summed_size,
    window_of,
)
from narrowgauge.graph.tensor import Shape

# The position of the weights among the inputs.
_CONVOLUTIONS = {
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv", "DeformConv"), 1),
    **dict.fromkeys(("ConvTranspose", "ConvTransposeWithDynamicPads"), 1),
    "QLinearConv": 3,
}
_PRODUCTS = {
    *("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "QGemm", "FusedGemm", "FusedMatMul"),
    *("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger16"),
    *("MatMulBnb4", "TransposeMatMul", "FusedMatMulActivation", "GemmFastGelu", "GemmFloat8"),
}
_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
# The position of the cached keys among the inputs.
_ATTENTION = {"Attention": 4, "QAttention": 8, "MultiHeadAttention": 6, "GroupQueryAttention": 3}
_UNCOUNTED = re.compile(r"Attention$|Conv(?!ert)|MatMul|Gemm|LSTM|MoE|CDist")
"""ONNX Runtime's other heavy operators, whose work is unknown rather than zero."""
_POOLS = {
    "MaxPool": Kind.MAX_POOL,
    "GlobalMaxPool": Kind.MAX_POOL,
    "AveragePool": Kind.AVERAGE_POOL,
    "GlobalAveragePool": Kind.AVERAGE_POOL,
    "QLinearAveragePool": Kind.AVERAGE_POOL,
    "QLinearGlobalAveragePool": Kind.AVERAGE_POOL,
}
STATEFUL = {
    "Bernoulli",
    "Multinomial",
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
SETTING_SLOTS = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Clip", "Resize", "Upsample"), (1, 2)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "MatMulNBits"), (2, 3)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd"), (1, 2, 4, 5, 6, 7)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), (1, 2, 3, 4)),
    "QLinearMul": (1, 2, 4, 5, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "QAttention": (3, 4, 6, 7),
    "DynamicQuantizeMatMul": (2, 3),
    "MatMulIntegerToFloat": (2, 3, 4, 5),
}


def layer_of(
    op_type: str, options: Mapping[str, Any], inputs: Sequence[Shape | None], output: Shape | None
) -> LayerFacts:
    """Describe a standard operator or one of ONNX Runtime's own. This is ONNX's Describer."""
    data = inputs[0] if inputs else None
    geometry = {
        "stride": options.get("strides"),
        "dilation": options.get("dilations"),
        "pads": options.get("pads"),
        "automatic": options.get("auto_pad"),
    }
    if op_type in _CONVOLUTIONS:
        weights = inputs[_CONVOLUTIONS[op_type]] or (None, None, *options.get("kernel_shape", ()))
        transposed, groups = "Transpose" in op_type, options.get("group", 1)
        return channels_first_convolution(data, weights, output, groups, transposed, **geometry)
    if op_type in _POOLS:
        taps = tuple(options.get("kernel_shape") or (data or ())[2:])
        return LayerFacts(_POOLS[op_type], window_of(data, taps, **geometry))
    if op_type in _PRODUCTS:
        second = inputs[3 if op_type.startswith("Q") else 1]
        return LayerFacts(Kind.MATMUL, None, _product(options, data, second, output))
    if op_type in _ATTENTION:
        return LayerFacts(Kind.OTHER, None, _attention(op_type, options, inputs))
    if op_type in _RECURRENT:
        counts = (products(data and data[:2], weights) for weights in inputs[1:3])
        return LayerFacts(Kind.OTHER, None, sum_of(counts))
    if op_type == "Einsum":
        return LayerFacts(Kind.OTHER, None, einsum_products(options["equation"], inputs))
    return LayerFacts(multiply_accumulates=None if _UNCOUNTED.search(op_type) else 0)


def _product(
    options: Mapping[str, Any], left: Shape | None, right: Shape | None, output: Shape | None
) -> int | None:
    """Count the multiply-accumulates of a matrix product, if its shapes are known."""
    swaps = options.get("transA"), options.get("transB")
    by_output = products(output, (options.get("K") or summed_size(left, right, *swaps),))
    if "N" in options:  # the weights are packed
        return first_known(products(left, (options["N"],)), by_output)
    if options.get("transBatchA") or options.get("transBatchB"):
        return by_output
    return first_known(matrix_products(left, right, *swaps), by_output)


def _attention(
    op_type: str, options: Mapping[str, Any], inputs: Sequence[Shape | None]
) -> int | None:
    """Count the multiply-accumulates of a fused attention operator, if its shapes are known."""
    query, second, value, *_ = padded = (*inputs, *[(0,)] * 8)
    past = padded[_ATTENTION[op_type]]
    if not query or not second or not past or None in (*query, *second, *past):
        return None
    cached = past[-2:][0] or 0
    if len(second) == 2:  # it has its own projections
        wide, _, narrow = options.get("qkv_hidden_sizes") or [(second[1] or 0) // 3] * 3
        keys = (query[-2] or 0) + cached
        mixing = attention_products((*query[:-1], wide), keys, narrow / (wide or 1))
        return sum_of([products(query, second[1:]), mixing])
    if second == (0,):  # keys and values are packed with the queries
        heads = options.get("num_heads", 1)
        share = heads / (heads + 2 * options.get("kv_num_heads", heads))
        count = attention_products(query, (query[1] or 0) + cached)
        return count and round(count * share)
    keys = (second[2 if len(second) == 4 else 1] or 0) + cached
    narrowing = (value[-1] or 0) / (second[-1] or 1) if value and value[-1] else 1
    return attention_products(query, keys, narrowing)
