"""Describes TFLite operators in the neutral terms of kind, window and multiply-accumulates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from narrowgauge.graph import Kind, Window
from narrowgauge.graph.cost import products
from narrowgauge.graph.layers import LayerFacts, first_known, matrix_products, sum_of
from narrowgauge.graph.tensor import Shape

STATEFUL = {
    *("ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE", "CALL_ONCE", "HASHTABLE"),
    *("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"),
}

_POOLS = {"MAX_POOL_2D": Kind.MAX_POOL, "AVERAGE_POOL_2D": Kind.AVERAGE_POOL}
# The inputs that hold the matrices applied at each step.
_LSTM = (*range(1, 9), 16)
RECURRENT = {
    "LSTM": _LSTM,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _LSTM,
    "BIDIRECTIONAL_SEQUENCE_LSTM": (*_LSTM, *(slot + 17 for slot in _LSTM)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (1, 2, 5, 6),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF"), (1, 2)),
}


def layer_of(
    type: str, options: Mapping[str, Any], inputs: Sequence[Shape | None], output: Shape | None
) -> LayerFacts:
    """Describe a TFLite or circle operator, whose data has its channels last."""
    data, weights, third = (*inputs, None, None, None)[:3]
    if type in _POOLS:
        taps = (options.get("filter_height"), options.get("filter_width"))
        return LayerFacts(_POOLS[type], _window(options, taps))
    if type == "FULLY_CONNECTED":
        by_output = products(output, weights and weights[-1:])
        return LayerFacts(
            Kind.MATMUL, None, first_known(products(data, weights and weights[:1]), by_output)
        )
    if type == "BATCH_MATMUL":
        swap_left = options.get("adj_x", options.get("adjoint_lhs"))
        swap_right = options.get("adj_y", options.get("adjoint_rhs"))
        by_output = products(output, data and (data[-2:][0 if swap_left else -1],))
        count = first_known(matrix_products(data, weights, swap_left, swap_right), by_output)
        return LayerFacts(Kind.MATMUL, None, count)
    if type in RECURRENT:
        matrices = [inputs[slot] for slot in RECURRENT[type] if slot < len(inputs)]
        return LayerFacts(
            Kind.OTHER, None, sum_of(products(data and data[:-1], m) for m in matrices)
        )
    weights = weights or (None,) * 4
    if type == "CONV_2D":  # weights are (outputs, height, width, inputs of a group)
        groups = (data[-1] or 0) // weights[-1] if data and weights[-1] else 1
        window = replace(_window(options, weights[1:-1]), groups=max(groups, 1))
        return LayerFacts(Kind.CONVOLUTION, window, products(output, weights[1:]))
    if type == "DEPTHWISE_CONV_2D":
        groups, stated = (data and data[-1]) or 1, options.get("depth_multiplier")
        multiplier = stated or (weights[-1] or groups) // groups
        window = replace(
            _window(options, weights[1:-1]), groups=groups, depth_multiplier=multiplier
        )
        return LayerFacts(Kind.DEPTHWISE, window, products(output, weights[1:-1]))
    if type == "TRANSPOSE_CONV":  # its data comes third
        count = products(third, weights[:-1])
        return LayerFacts(Kind.TRANSPOSED_CONVOLUTION, _window(options, weights[1:-1]), count)
    if type == "CONV_3D":  # weights are (depth, height, width, inputs, outputs)
        return LayerFacts(
            Kind.CONVOLUTION, _window(options, weights[:3]), products(output, weights[:4])
        )
    if type == "CONV_3D_TRANSPOSE":
        count = products(third, weights[:4])
        return LayerFacts(Kind.TRANSPOSED_CONVOLUTION, _window(options, weights[:3]), count)
    return LayerFacts(multiply_accumulates=_other_products(type, options, data, weights, output))


def _other_products(
    type: str, options: Mapping[str, Any], data: Shape | None, weights: Shape, output: Shape | None
) -> int | None:
    """Count the multiply-accumulates of StableHLO's and MediaPipe's heavy operators."""
    if type == "STABLEHLO_DOT_GENERAL":
        summed = data and tuple(
            data[position] for position in options.get("lhs_contracting_dimensions", ())
        )
        return products(output, summed)
    if type == "STABLEHLO_CONVOLUTION":
        outputs = options.get("kernel_output_feature_dimension", 0)
        return products(output, weights[:outputs] + weights[outputs + 1 :])
    if type == "Convolution2DTransposeBias":  # MediaPipe's, which XNNPACK runs
        return products(data, weights[:-1])
    return 0


def _window(options: Mapping[str, Any], taps: Shape) -> Window:
    """Read a convolution's or a pool's window from its options."""
    axes = "dhw" if "stride_d" in options else "hw"
    stride = tuple(options.get(f"stride_{axis}", 1) for axis in axes)
    dilation = tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes)
    return Window(taps, stride, dilation, str(options.get("padding", "SAME")))
