"""Describes OpenVINO's layers in the neutral terms of kind, window and multiply-accumulates."""

from collections.abc import Mapping, Sequence
from typing import Any

from narrowgauge.graph import Kind
from narrowgauge.graph.cost import products
from narrowgauge.graph.layers import (
    LayerFacts,
    channels_first_convolution,
    einsum_products,
    first_known,
    matrix_products,
    sum_of,
    summed_size,
    window_of,
)
from narrowgauge.graph.tensor import Shape

STATEFUL = {"Assign", "Multinomial", "RandomUniform", "ReadValue"}
SETTING_SLOTS = {"FakeQuantize": (1, 2, 3, 4), "FakeConvert": (1, 2), "Interpolate": (1, 2, 3)}
KEEP_VALUES = {
    *("Broadcast", "Concat", "DepthToSpace", "Gather", "MaxPool", "Reshape", "ShuffleChannels"),
    *("Slice", "Split", "Squeeze", "StridedSlice", "Transpose", "Unsqueeze", "VariadicSplit"),
}
"""Layers that only move values about, so that quantized data stays quantized."""

_CONVOLUTIONS = {
    f"{group}Convolution{back}" for group in ("", "Group") for back in ("", "BackpropData")
}
_POOLS = {"MaxPool": Kind.MAX_POOL, "AvgPool": Kind.AVERAGE_POOL}
# The position of the input weights; the recurrent ones follow.
RECURRENT = {
    "LSTMCell": 3,
    "GRUCell": 2,
    "RNNCell": 2,
    "AUGRUCell": 2,
    "AUGRUSequence": 3,
    "LSTMSequence": 4,
    "GRUSequence": 3,
    "RNNSequence": 3,
}


def layer_of(
    type: str, options: Mapping[str, Any], inputs: Sequence[Shape | None], output: Shape | None
) -> LayerFacts:
    """Describe a layer. This is IR's Describer. An unlisted type does no multiply-accumulates."""
    data, second = (*inputs, None, None)[:2]
    geometry: dict[str, Any] = (
        {
            "stride": options.get("strides"),
            "dilation": options.get("dilations"),
            "pads": [*options.get("pads_begin", ()), *options.get("pads_end", ())],
            "automatic": options.get("auto_pad"),
        }
        if type in _CONVOLUTIONS or type in _POOLS
        else {}
    )
    if type in _CONVOLUTIONS:
        weights, groups = second or (None,) * 5, 1
        if type.startswith("Group"):
            groups = weights[0] or 1
            weights = (weights[1] and groups * weights[1], *weights[2:])
        transposed = type.endswith("BackpropData")
        return channels_first_convolution(data, weights, output, groups, transposed, **geometry)
    if type in _POOLS:
        return LayerFacts(_POOLS[type], window_of(data, tuple(options["kernel"]), **geometry))
    if type == "MatMul":
        swaps = options.get("transpose_a"), options.get("transpose_b")
        size = summed_size(data, second, *swaps)
        count = first_known(matrix_products(data, second, *swaps), products(output, (size,)))
        return LayerFacts(Kind.MATMUL, None, count)
    if type in ("DeformableConvolution", "BinaryConvolution"):
        filters = inputs[2 if type == "DeformableConvolution" else 1]
        return LayerFacts(Kind.OTHER, None, products(output, filters and filters[1:]))
    if type == "ScaledDotProductAttention":
        keys = second and second[-2:-1]
        mixed = data and inputs[2] and data[:-1] + inputs[2][-1:]
        return LayerFacts(Kind.OTHER, None, sum_of([products(data, keys), products(mixed, keys)]))
    if type in RECURRENT:
        matrices = inputs[RECURRENT[type] :][:2]
        return LayerFacts(
            Kind.OTHER, None, sum_of(products(data and data[:-1], m) for m in matrices)
        )
    if type == "Einsum":
        return LayerFacts(Kind.OTHER, None, einsum_products(options["equation"], inputs))
    return LayerFacts()
