"""What LiteRT on a CPU, TFLite Micro and the Ethos-U run in integers."""

from dataclasses import replace

from narrowgauge.graph import Kind
from narrowgauge.platforms.table import (
    EIGHT_BITS,
    Platform,
    Precision,
    Scheme,
    for_size,
    with_storage,
)


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


_QUICK = _types("""
    ABS ADD ELU GELU HARD_SWISH LEAKY_RELU LOGISTIC MAXIMUM MINIMUM MUL PRELU RELU RELU6
    RELU_0_TO_1 RELU_N1_TO_1 SUB TANH AVERAGE_POOL_2D MAX_POOL_2D MEAN REDUCE_MAX REDUCE_MIN
    BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND
    MIRROR_PAD PACK PAD PADV2 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
""")
# These lose much accuracy in 8 bits, or gain no speed, so only a full-integer model takes them.
_DELICATE = _types("""
    ARG_MAX ARG_MIN DIV DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP EQUAL EXP GREATER GREATER_EQUAL
    L2_NORMALIZATION LESS LESS_EQUAL LOG LOG_SOFTMAX NOT_EQUAL RSQRT SELECT SELECT_V2 SOFTMAX SQRT
    SQUARED_DIFFERENCE SUM
""")

_STATIC = with_storage(
    Scheme("static", dict.fromkeys(Kind, Precision.INT8), may_be_dynamic=True, weightless=_QUICK)
)
FULL_INTEGER = replace(
    _STATIC,
    name="full integer",
    weightless=_QUICK | _DELICATE,
    activation_matmuls=True,
    everywhere=True,
)
_DYNAMIC = replace(
    _STATIC,
    name="dynamic",
    weighted={**_STATIC.weighted, Kind.MATMUL: Precision.DYNAMIC},
    needs_matmuls=True,
)
# XNNPACK has no dynamic depthwise kernel, but unpacks 8-bit weights once, while loading.
_DYNAMIC_CONVOLUTIONS = replace(
    _STATIC,
    name="dynamic, with convolutions",
    weighted=dict.fromkeys((Kind.CONVOLUTION, Kind.MATMUL), Precision.DYNAMIC),
    weightless=frozenset(),
)
_SMALL = for_size(_DYNAMIC)

CPU = Platform(
    name="host",
    runtime="litert",
    schemes={
        "latency": (_STATIC, FULL_INTEGER, _DYNAMIC, _DYNAMIC_CONVOLUTIONS),
        "size": (_SMALL, EIGHT_BITS, _STATIC),
    },
    activation_type="int8",
    rewrites=(
        *("open-bodies", "contractions-as-matmul", "store-stacked-weights", "global-pool-as-mean"),
        *("select-token-early", "fold-focus", "select-query-early"),
    ),
)
# Dynamic convolutions convert every activation, which only a timing shows.
UNTIMED_CPU = replace(CPU, schemes={**CPU.schemes, "latency": (_STATIC, FULL_INTEGER, _DYNAMIC)})

_MICRO_KERNELS = (_QUICK | _DELICATE | {"BATCH_MATMUL"}) - _types("""
    DYNAMIC_UPDATE_SLICE EXP GELU LOG RELU_0_TO_1 RELU_N1_TO_1 SELECT SQRT TILE
""")
MICRO_OPERATORS = _MICRO_KERNELS | _types("""
    CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV ADD_N ASSIGN_VARIABLE BROADCAST_ARGS
    CALL_ONCE CAST CUMSUM FILL FLOOR_DIV FLOOR_MOD IF LOGICAL_AND LOGICAL_NOT LOGICAL_OR
    READ_VARIABLE SHAPE VAR_HANDLE WHILE ZEROS_LIKE
""")
"""All of TFLite Micro's operators, including those for shapes, indices and flags."""
# What all of the Ethos-U55, U65 and U85 take.
_NPU_KERNELS = _types("""
    ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION ELU EXP EXPAND_DIMS GELU HARD_SWISH
    LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 PRELU
    REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE
    STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE UNPACK
""")


def _microcontroller(name: str, kernels: frozenset[str]) -> Platform:
    fixed = replace(FULL_INTEGER, storage=Precision.FLOAT, may_be_dynamic=False)
    schemes = (replace(fixed, weightless=kernels, ladder=(Precision.INT16_ACTIVATIONS,)),)
    return Platform(
        name=name,
        runtime="litert",
        schemes={"latency": schemes, "size": schemes},
        activation_type="int8",
        integers_only=True,
        is_this_machine=False,
        rewrites=("constant-shapes", "integer-tables"),
    )


MICRO = _microcontroller("tflite-micro", _MICRO_KERNELS)
ETHOS_U = _microcontroller("ethos-u", _NPU_KERNELS)
