"""What ONNX Runtime runs fast: on a CPU, in a browser, on a GPU and on Qualcomm's NPU."""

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
    float16=True,
    ladder=(Precision.FLOAT16, Precision.FLOAT),
)

TENSORRT = Platform(
    name="tensorrt",
    runtime="onnxruntime",
    schemes={"latency": (_EXPLICIT,), "size": (_EXPLICIT,)},
    activation_type="int8",
    symmetric_activations=True,
    has_own_kernels=True,
    rewrites=("float-bias", "keep-float16", "narrow-to-float16"),
)

# WebAssembly has the CPU provider's kernels, but there an integer depthwise one is slower.
_WEB_POINTWISE = replace(
    _DYNAMIC_SMOOTHED,
    name="dynamic, with depthwise layers in float",
    weighted={Kind.CONVOLUTION: Precision.INT8, Kind.MATMUL: Precision.DYNAMIC},
    needs_matmuls=False,
)
WEB = replace(
    CPU,
    name="web",
    runtime="onnxruntime-web",
    schemes={**CPU.schemes, "latency": (*CPU.schemes["latency"], _WEB_POINTWISE)},
)

_FLOAT16 = Scheme("float16", {}, float16=True)
_FLOAT16_EIGHT_BITS = Scheme(
    "float16, with 8-bit weights",
    {Kind.MATMUL: Precision.INT8_WEIGHTS},
    runtime_operators=True,
    needs_matmuls=True,
    float16=True,
    ladder=(Precision.FLOAT16, Precision.FLOAT),
)
_FLOAT16_FOUR_BITS = replace(
    _FLOAT16_EIGHT_BITS,
    name="float16, with 4-bit weights",
    weighted={Kind.MATMUL: Precision.INT4_WEIGHTS},
    ladder=(Precision.INT8_WEIGHTS, *_FLOAT16_EIGHT_BITS.ladder),
)
_SMALL_FOR_GPU = tuple(
    replace(stored, float16=True, ladder=like.ladder, name=like.name)
    for stored, like in ((EIGHT_BITS, _FLOAT16_EIGHT_BITS), (FOUR_BITS, _FLOAT16_FOUR_BITS))
)
GPU = Platform(
    name="gpu",
    runtime="onnxruntime",
    schemes={"latency": (_FLOAT16,), "size": (*_SMALL_FOR_GPU, _FLOAT16)},
    activation_type="uint8",
    rewrites=("narrow-to-float16", "select-query-early"),
)
GPU_WITH_BLOCKS = replace(
    GPU,
    schemes={**GPU.schemes, "latency": (_FLOAT16, _FLOAT16_EIGHT_BITS, _FLOAT16_FOUR_BITS)},
    rewrites=(*GPU.rewrites, "matmul-n-bits"),
)
"""For the providers that have MatMulNBits."""

# An integer layer on the HTP gives integers. What lies between QDQ groups runs there in float16.
_ON_HTP = with_storage(
    Scheme(
        "static",
        dict.fromkeys(set(Kind) - {Kind.OTHER}, Precision.INT8),
        weightless=_WEIGHTLESS | {"Clip", "Gelu", "ReduceMean", "Relu", "Tanh"},
        smooth=True,
        ladder=(Precision.INT16_ACTIVATIONS, Precision.FLOAT),
    )
)
QNN = Platform(
    name="qnn",
    runtime="onnxruntime",
    schemes={"latency": (_ON_HTP,), "size": (_ON_HTP,)},
    activation_type="uint8",
    has_own_kernels=True,
    rewrites=("htp-operators",),
    is_npu=True,
    input_shapes={},
)

ACCELERATORS = {
    "tensorrt": TENSORRT,  # whose importer takes no uint8
    "qnn": QNN,
    **{name: replace(GPU_WITH_BLOCKS, name=name) for name in ("webgpu", "cuda")},
    **{name: replace(GPU, name=name) for name in ("dml", "migraphx", "rocm")},
}
"""The table of each provider that has its own, by the name that --device takes."""
