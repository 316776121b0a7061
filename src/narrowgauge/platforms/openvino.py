"""What OpenVINO's CPU plug-in runs fast in integers."""

from narrowgauge.graph import Kind
from narrowgauge.platforms.table import (
    EIGHT_BITS,
    FOUR_BITS,
    Platform,
    Precision,
    Scheme,
    for_size,
    with_storage,
)

_MOVERS = frozenset(
    {
        *("MaxPool", "Concat", "Split", "VariadicSplit", "Slice", "StridedSlice", "Gather"),
        *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "ShuffleChannels", "DepthToSpace"),
        *("Interpolate", "Pad"),
    }
)
_ARITHMETIC = frozenset(
    {
        *("Add", "Subtract", "Multiply", "AvgPool", "ReduceMean", "Clamp", "Elu", "Gelu"),
        *("HSigmoid", "HSwish", "Mish", "PReLU", "ReLU", "Sigmoid", "Swish", "Tanh"),
    }
)
_LAYERS = dict.fromkeys(set(Kind) - {Kind.OTHER}, Precision.INT8)

# Smoothing is free here: the multiplication joins the step that rounds the activation.
_STATIC = with_storage(
    Scheme(
        "static",
        _LAYERS,
        weightless=_MOVERS | _ARITHMETIC,
        float_outputs=frozenset({Kind.MATMUL}),
        smooth=True,
    )
)
_SMALL = for_size(_STATIC)

CPU = Platform(
    name="host",
    runtime="openvino",
    schemes={
        "latency": (_STATIC,),
        "size": (_SMALL, EIGHT_BITS, FOUR_BITS),
    },
    activation_type="uint8",
    scales_channels=_ARITHMETIC - {"AvgPool", "ReduceMean"},
    rewrites=(
        *("open-bodies", "contractions-as-matmul", "select-token-early", "fuse-shuffles"),
        *("fold-focus", "select-query-early"),
    ),
)
