"""What OpenVINO's CPU plug-in runs fast in integers."""

from dataclasses import replace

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
    promotes_stored_matmuls=True,
    scales_channels=_ARITHMETIC - {"AvgPool", "ReduceMean"},
    rewrites=(
        *("open-bodies", "contractions-as-matmul", "select-token-early", "fuse-shuffles"),
        *("fold-focus", "select-query-early"),
    ),
)

# On Arm a convolution is in integers only with no zero point, and with a FakeQuantize of its own
# type straight after its bias. Any other mix falls to a reference kernel in float16.
_ON_ARM = replace(
    _STATIC,
    weighted=dict.fromkeys((Kind.CONVOLUTION, Kind.MATMUL), Precision.INT8),
    plain_convolutions=True,
)
# 2026.5 prefers Winograd in float for these, and then their rounding only costs.
_BESIDE_WINOGRAD = replace(_ON_ARM, name="static, small 3×3 in float", winograd_below=512)

ARM = replace(
    CPU,
    schemes={
        "latency": (_ON_ARM, _BESIDE_WINOGRAD),
        "size": (for_size(_ON_ARM), EIGHT_BITS, FOUR_BITS),
    },
    activation_type="int8",
    symmetric_activations=True,
    promotes_stored_matmuls=False,  # for Arm, the writer has their weights folded into floats
    # With open sizes, or in or before a subgraph, 2026.5 leaves out scales that differ by channel.
    one_matmul_scale=True,
)
