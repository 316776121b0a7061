"""Lists the builtin operators that have an int8 or int16 form, and the version that each needs."""

from collections.abc import Collection
from dataclasses import dataclass

from narrowgauge.graph import Kind
from narrowgauge.platforms.table import Precision


@dataclass(frozen=True)
class Weighted:
    """The layout of an operator with weights, which are always its input 1."""

    kind: Kind
    versions: dict[Precision, int]
    data: int = 0
    bias: int = 2
    output_axis: int = 0
    input_axis: int = -1


_STATIC, _INT16, _DYNAMIC = Precision.INT8, Precision.INT16_ACTIVATIONS, Precision.DYNAMIC

WEIGHTED = {
    "CONV_2D": Weighted(Kind.CONVOLUTION, {_STATIC: 3, _INT16: 4, _DYNAMIC: 5}),
    "DEPTHWISE_CONV_2D": Weighted(
        Kind.DEPTHWISE, {_STATIC: 3, _INT16: 5, _DYNAMIC: 6}, output_axis=3, input_axis=0
    ),
    "FULLY_CONNECTED": Weighted(Kind.MATMUL, {_STATIC: 4, _INT16: 7, _DYNAMIC: 12}),
    "TRANSPOSE_CONV": Weighted(
        Kind.TRANSPOSED_CONVOLUTION, {_STATIC: 3, _INT16: 3}, data=2, bias=3
    ),
}

EMBEDDINGS = {"GATHER": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}
"""The positions of the embedding matrix and of the indices among each operator's inputs."""

HYBRID = {
    **dict.fromkeys(("LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"), 3),
    **dict.fromkeys(("UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"), 2),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"), 2),
    "BATCH_MATMUL": 1,
}
"""These take float data with int8 weights that have one scale, from this version on."""
BESIDE_MATRICES = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (9, 10, 11)),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (9, 10, 11, 26, 27, 28, *range(40, 48)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (10, 11),
}
"""The inputs for peepholes and auxiliary weights, which a hybrid kernel wants in integers too."""
STORED = {"CONV_3D": {1: -1}, "CONV_3D_TRANSPOSE": {1: -2}, "BATCH_MATMUL": {0: -2, 1: -1}}
"""The operators whose weights are only stored in int8, with the scales' axis for each input."""
WITH_WEIGHTS = frozenset({*WEIGHTED, *EMBEDDINGS, *HYBRID, *STORED})


def _versions(version: int, types: str) -> dict[str, int]:
    return dict.fromkeys(types.split(), version)


MOVES = {
    **_versions(1, "DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER_ND RESHAPE SELECT_V2 SQUEEZE"),
    **_versions(2, "CONCATENATION GATHER PACK SELECT SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK"),
    **_versions(2, "BATCH_TO_SPACE_ND DEPTH_TO_SPACE SPACE_TO_BATCH_ND SPACE_TO_DEPTH TRANSPOSE"),
    **_versions(2, "MIRROR_PAD PAD PADV2 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
    **_versions(2, "AVERAGE_POOL_2D MAX_POOL_2D MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN"),
    **_versions(2, "RELU6"),  # TFLite Micro's does not rescale
    **_versions(3, "BROADCAST_TO EMBEDDING_LOOKUP REVERSE_V2 TILE"),
}
"""These only move values about, so their inputs and outputs must share one scale."""

COMPARISONS = _versions(2, "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")

ARITHMETIC = {
    **_versions(1, "DIV ELU HARD_SWISH LEAKY_RELU PRELU RELU_0_TO_1 RELU_N1_TO_1"),
    **_versions(2, "ADD BATCH_MATMUL MEAN MUL SQUARED_DIFFERENCE SUB SUM"),
    **_versions(2, "ABS EXP GELU LOG LOGISTIC RELU RSQRT SQRT TANH"),
    **_versions(2, "ARG_MAX ARG_MIN L2_NORMALIZATION LOG_SOFTMAX SOFTMAX"),
    **COMPARISONS,
}

FIXED_OUTPUTS = {
    **dict.fromkeys(("LOGISTIC", "SOFTMAX"), (1 / 256, -128)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION"), (1 / 128, 0)),
    "LOG_SOFTMAX": (16 / 256, 127),
}

IN_INT16 = {
    **_versions(1, "EXPAND_DIMS RESHAPE SQUEEZE"),
    **_versions(2, "LEAKY_RELU SPLIT_V STRIDED_SLICE SUM"),
    **_versions(3, "ABS ADD LOGISTIC MEAN RELU RELU6 SOFTMAX TANH"),
    **_versions(3, "AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D PACK PAD PADV2"),
    **_versions(4, "MAXIMUM MINIMUM MUL RESIZE_NEAREST_NEIGHBOR SLICE SPLIT UNPACK"),
    **_versions(5, "SUB TRANSPOSE"),
}
"""The weightless operators that LiteRT, TFLite Micro and Vela all take in int16."""

FIXED_INT16_OUTPUTS = dict.fromkeys(("LOGISTIC", "SOFTMAX", "TANH"), 1 / 32768)

SUMMING, MOST_INT16_TERMS = ("MEAN", "SUM"), 2**16
"""These add up in 32 bits, which hold no more 16-bit terms than this."""

SHAPE_READERS = ("SHAPE", "RANK")
"""These take a tensor in whichever type it has."""

CLAMPS = (None, "NONE", "RELU", "RELU6", "RELU_N1_TO_1")
"""The fused activations that integer kernels apply."""

KEEPING_DIMENSIONS, RESCALING_MUL = 5, 3
DEQUANTIZE, DEQUANTIZE_INT16, DEQUANTIZE_BY_CHANNEL = 2, 3, 5
QUANTIZE_INT16 = 2

ONERT = frozenset(
    {
        *("CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MUL", "SUB", "SOFTMAX", "AVERAGE_POOL_2D"),
        *("CONCATENATION", "DEPTH_TO_SPACE", "EXPAND_DIMS", "PAD", "PADV2", "RESHAPE"),
        *("RESIZE_BILINEAR", "SQUEEZE"),
    }
)
"""The operators that circle's runtime has int8 kernels for."""


def runtime_for(types: Collection[str]) -> tuple[int, ...]:
    """Return a TensorFlow Lite release that has every kernel that we write for these types."""
    return (2, 21, 0) if "SQRT" in types or "DIV" in types else (2, 18, 0)
