"""What ONNX Runtime's CPU provider runs fast in integers."""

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

# Softmax has an integer kernel too, but it is no faster and 1/256 is a coarse step for it.
_WEIGHTLESS = frozenset(
    {
        *("Add", "Mul", "Concat", "Sigmoid", "HardSigmoid", "LeakyRelu"),
        *("AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
        *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "DepthToSpace"),
        *("Gather", "Slice", "Split", "Pad", "Expand", "Tile"),
    }
)
_CONVOLUTIONS = dict.fromkeys((Kind.CONVOLUTION, Kind.DEPTHWISE), Precision.INT8)

_STATIC = with_storage(
    Scheme(
        "static",
        {**_CONVOLUTIONS, Kind.MATMUL: Precision.INT8},
        may_be_dynamic=True,
        runtime_operators=True,
        weightless=_WEIGHTLESS,
        float_outputs=frozenset({Kind.MATMUL}),
    )
)
_SMOOTHED = replace(_STATIC, name="static, smoothed", smooth=True, needs_matmuls=True)
_DYNAMIC = replace(
    _STATIC,
    name="dynamic",
    weighted={**_CONVOLUTIONS, Kind.MATMUL: Precision.DYNAMIC},
    needs_matmuls=True,
)
_DYNAMIC_SMOOTHED = replace(_DYNAMIC, name="dynamic, smoothed", smooth=True)
_SMALL = for_size(_DYNAMIC_SMOOTHED)

CPU = Platform(
    name="host",
    runtime="onnxruntime",
    schemes={
        "latency": (_DYNAMIC_SMOOTHED, _STATIC, _SMOOTHED, _DYNAMIC),
        "size": (_SMALL, EIGHT_BITS, FOUR_BITS),
    },
    activation_type="uint8",
    rewrites=(
        *("pad-input-channels", "gather-integers", "store-once", "fold-four-bits"),
        "select-query-early",
    ),
)


def _signed(*schemes: Scheme) -> tuple[Scheme, ...]:
    return tuple(replace(scheme, name=f"{scheme.name}, signed", signed=True) for scheme in schemes)


# On Arm, MLAS packs symmetric weights for its quickest MatMuls only where activations are signed.
# Which type wins still depends on the core, so a device that can be timed gets both.
UNTIMED_ARM = replace(
    CPU,
    schemes={
        "latency": _signed(*CPU.schemes["latency"]),
        "size": (*_signed(_SMALL), EIGHT_BITS, FOUR_BITS),
    },
)
ARM = replace(
    CPU, schemes={key: (*scheme, *CPU.schemes[key]) for key, scheme in UNTIMED_ARM.schemes.items()}
)

# TensorRT fuses the conversions on a layer's inputs, and chooses each output's type itself.
_EXPLICIT = Scheme(
    "static",
    dict.fromkeys(set(Kind) - {Kind.OTHER}, Precision.INT8),
    float_outputs=frozenset(Kind),
    rounds_skips=True,  # or the convolution, with the addition fused into it, gives float
    smooth=True,
)

TENSORRT = Platform(
    name="tensorrt",
    runtime="onnxruntime",
    schemes={"latency": (_EXPLICIT,), "size": (_EXPLICIT,)},
    activation_type="int8",
    symmetric_activations=True,
    has_own_kernels=True,
    rewrites=("float-bias", "keep-float16"),
)
