"""A float model for each operator, built with LiteRT's own schema classes."""

from dataclasses import dataclass, field

import numpy as np

from tests.support.tiny_models import TfliteBuilder


@dataclass(frozen=True)
class Input:
    shape: tuple
    low: float = -2
    high: float = 3
    type: str = "FLOAT32"


@dataclass(frozen=True)
class Case:
    """Operands are Inputs, constant arrays, or None where one is left out."""

    type: str
    operands: tuple
    results: tuple
    options: str | None = None
    settings: dict = field(default_factory=dict)
    result_type: str = "FLOAT32"

    def write(self, path):
        b = TfliteBuilder()
        places, inputs = [], []
        for slot, each in enumerate(self.operands):
            if isinstance(each, Input):
                inputs.append(b.tensor(f"x{slot}", each.shape, each.type))
                places.append(inputs[-1])
            elif each is None:
                places.append(-1)
            else:
                places.append(b.tensor(f"c{slot}", each.shape, each.dtype.name.upper(), each))
        outputs = [b.tensor(f"y{n}", each, self.result_type) for n, each in enumerate(self.results)]
        options = self.options and getattr(b.schema, f"{self.options}OptionsT")(**self.settings)
        version = 2 if self.type == "BROADCAST_TO" else 1
        b.operator(self.type, places, outputs, options, version)
        b.ends(inputs, outputs)
        return b.write(path)

    def samples(self, count=8):
        random = np.random.default_rng(1)
        return {
            f"x{slot}": _drawn(random, each, count)
            for slot, each in enumerate(self.operands)
            if isinstance(each, Input)
        }


def _drawn(random, wanted, count):
    values = random.uniform(wanted.low, wanted.high, (count, *wanted.shape))
    return np.asarray(values > 0.5 if wanted.type == "BOOL" else values, wanted.type.lower())


def weights(*shape, seed=2):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


S = (1, 4, 4, 8)
X, OTHER, POSITIVE, IN_INT16 = Input(S), Input(S, -1, 6), Input(S, 0.5, 4), Input(S, -400, 500)
ROWS, FLAGS = Input((5,), 0, 64, "INT32"), Input(S, 0, 1, "BOOL")
STEP = {"strideW": 1, "strideH": 1}
POOL = {"padding": 1, "strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
PADS, PADDED = ints((0, 0), (1, 1), (1, 1), (0, 0)), (1, 6, 6, 8)
AXIS = np.array(3, np.int32)


def _same_shape(types, *operands, options=None, **more):
    return [Case(type, operands, (S,), options, **more) for type in types.split()]


_PLAIN = [
    *_same_shape("ABS ELU EXP HARD_SWISH LOGISTIC LOG_SOFTMAX TANH", X),
    *_same_shape("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1", X),
    *_same_shape("LOG RSQRT SQRT", POSITIVE),
    *_same_shape("MAXIMUM MINIMUM SQUARED_DIFFERENCE", X, OTHER),
    *_same_shape("EQUAL NOT_EQUAL", X, OTHER, result_type="BOOL"),
    *_same_shape("GREATER GREATER_EQUAL LESS LESS_EQUAL", X, OTHER, result_type="BOOL"),
    *_same_shape("SELECT SELECT_V2", FLAGS, X, OTHER),
    *(Case(type, (X, OTHER), (S,), type.title()) for type in ("ADD", "MUL", "SUB")),
    Case("DIV", (X, POSITIVE), (S,), "Div"),
    Case("GELU", (X,), (S,), "Gelu"),
    Case("LEAKY_RELU", (X,), (S,), "LeakyRelu", {"alpha": 0.2}),
    Case("PRELU", (X, weights(1, 1, 8)), (S,)),
    Case("SOFTMAX", (X,), (S,), "Softmax", {"beta": 1.0}),
    Case("L2_NORMALIZATION", (X,), (S,), "L2Norm"),
    *(
        Case(type, (X, ints(1, 2)), ((1, 1, 1, 8),), "Reducer", {"keepDims": True})
        for type in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    ),
    Case("ARG_MAX", (X, AXIS), (S[:3],), "ArgMax", {"outputType": 2}, "INT32"),
    Case("ARG_MIN", (X, AXIS), (S[:3],), "ArgMin", {"outputType": 2}, "INT32"),
    Case("AVERAGE_POOL_2D", (X,), ((1, 2, 2, 8),), "Pool2D", POOL),
    Case("MAX_POOL_2D", (X,), ((1, 2, 2, 8),), "Pool2D", POOL),
    Case("CONV_2D", (X, weights(6, 3, 3, 8), weights(6)), ((1, 4, 4, 6),), "Conv2D", STEP),
    Case(
        "DEPTHWISE_CONV_2D",
        (X, weights(1, 3, 3, 8), weights(8)),
        (S,),
        "DepthwiseConv2D",
        {**STEP, "depthMultiplier": 1},
    ),
    Case(
        "TRANSPOSE_CONV",
        (ints(1, 8, 8, 6), weights(6, 3, 3, 8), X),
        ((1, 8, 8, 6),),
        "TransposeConv",
        {"strideW": 2, "strideH": 2},
    ),
    Case("FULLY_CONNECTED", (Input((1, 32)), weights(6, 32), None), ((1, 6),), "FullyConnected"),
    Case("BATCH_MATMUL", (X, Input((1, 4, 8, 3))), ((1, 4, 4, 3),), "BatchMatMul"),
    Case("EMBEDDING_LOOKUP", (ROWS, weights(64, 16)), ((5, 16),)),
    Case("GATHER", (weights(64, 16), ROWS), ((5, 16),), "Gather"),
    Case("GATHER_ND", (X, ints((0, 1), (0, 3))), ((2, 4, 8),)),
    Case("BROADCAST_TO", (Input((1, 8)), ints(3, 8)), ((3, 8),)),
    Case("CONCATENATION", (X, OTHER), ((1, 4, 4, 16),), "Concatenation", {"axis": 3}),
    Case("PACK", (Input((4, 8)), Input((4, 8), 0, 9)), ((2, 4, 8),), "Pack", {"valuesCount": 2}),
    Case("UNPACK", (Input((2, 4, 8)),), ((4, 8),) * 2, "Unpack", {"num": 2}),
    Case("SPLIT", (AXIS, X), ((1, 4, 4, 4),) * 2, "Split", {"numSplits": 2}),
    Case(
        "SPLIT_V", (X, ints(3, 5), AXIS), ((1, 4, 4, 3), (1, 4, 4, 5)), "SplitV", {"numSplits": 2}
    ),
    Case("DYNAMIC_UPDATE_SLICE", (X, Input((1, 1, 4, 8), 0, 6), ints(0, 2, 0, 0)), (S,)),
    Case("PAD", (X, PADS), (PADDED,)),
    Case("PADV2", (X, PADS, np.array([4], np.float32)), (PADDED,)),
    Case("MIRROR_PAD", (X, PADS), (PADDED,), "MirrorPad"),
    Case("RESHAPE", (X, ints(1, 128)), ((1, 128),)),
    Case("SQUEEZE", (X,), (S[1:],), "Squeeze", {"squeezeDims": [0]}),
    Case("EXPAND_DIMS", (Input((4, 8)), ints(0)), ((1, 4, 8),)),
    Case("RESIZE_BILINEAR", (X, ints(8, 8)), ((1, 8, 8, 8),), "ResizeBilinear"),
    Case("RESIZE_NEAREST_NEIGHBOR", (X, ints(8, 8)), ((1, 8, 8, 8),), "ResizeNearestNeighbor"),
    Case("REVERSE_V2", (X, ints(1)), (S,)),
    Case("SLICE", (X, ints(0, 1, 0, 0), ints(1, 2, 4, 8)), ((1, 2, 4, 8),)),
    Case(
        "STRIDED_SLICE",
        (X, ints(0, 0, 0, 0), ints(*S), ints(1, 2, 1, 1)),
        ((1, 2, 4, 8),),
        "StridedSlice",
    ),
    Case("SPACE_TO_DEPTH", (X,), ((1, 2, 2, 32),), "SpaceToDepth", {"blockSize": 2}),
    Case("DEPTH_TO_SPACE", (X,), ((1, 8, 8, 2),), "DepthToSpace", {"blockSize": 2}),
    Case("SPACE_TO_BATCH_ND", (X, ints(2, 2), ints((0, 0), (0, 0))), ((4, 2, 2, 8),)),
    Case("BATCH_TO_SPACE_ND", (Input((4, 2, 2, 8)), ints(2, 2), ints((0, 0), (0, 0))), (S,)),
    Case("TILE", (X, ints(1, 2, 1, 1)), ((1, 8, 4, 8),)),
    Case("TRANSPOSE", (X, ints(0, 3, 1, 2)), ((1, 8, 4, 4),)),
]

CASES = {case.type: case for case in _PLAIN} | {
    "grouped convolution": Case(
        "CONV_2D", (X, weights(6, 3, 3, 4), weights(6)), ((1, 4, 4, 6),), "Conv2D", STEP
    ),
    "depth multiplier": Case(
        "DEPTHWISE_CONV_2D",
        (X, weights(1, 3, 3, 16), weights(16)),
        ((1, 4, 4, 16),),
        "DepthwiseConv2D",
        {**STEP, "depthMultiplier": 2},
    ),
    "flattening product": Case(
        "FULLY_CONNECTED", (X, weights(6, 128), weights(6)), ((1, 6),), "FullyConnected"
    ),
    "constant matrix": Case("BATCH_MATMUL", (X, weights(8, 3)), ((1, 4, 4, 3),), "BatchMatMul"),
    "constant matrices": Case(
        "BATCH_MATMUL", (X, weights(1, 4, 8, 3)), ((1, 4, 4, 3),), "BatchMatMul"
    ),
    "constant divisor": Case("DIV", (X, np.geomspace(1, 1e4, 8, dtype=np.float32)), (S,), "Div"),
    "constant operand": Case("SUB", (weights(8), X), (S,), "Sub"),
    "wide comparison": Case("GREATER", (IN_INT16, IN_INT16), (S,), result_type="BOOL"),
}


def write_classifier(path, half=False):
    """Convolutions with a residual sum, a global pool and a softmax, on (1, 8, 8, 3) images."""
    b = TfliteBuilder()
    options = b.schema

    def constant(name, *shape):
        values = weights(*shape, seed=len(b.current.tensors)) / np.sqrt(np.prod(shape[1:]))
        if not half:
            return b.tensor(name, shape, data=values)
        widened = b.tensor(name, shape)
        b.operator(
            "DEQUANTIZE", [b.tensor(f"{name}16", shape, "FLOAT16", values)], [widened], None, 3
        )
        return widened

    def step(type, name, shape, inputs, settings):
        result = b.tensor(name, shape)
        b.operator(type, inputs, [result], settings)
        return result

    wide, relu = (1, 8, 8, 32), options.Conv2DOptionsT(**STEP, fusedActivationFunction=1)
    x = b.tensor("x", (1, 8, 8, 3))
    first = step(
        "CONV_2D", "first", wide, [x, constant("w1", 32, 3, 3, 3), constant("b1", 32)], relu
    )
    operands = [first, constant("w2", 32, 3, 3, 32), constant("b2", 32)]
    second = step("CONV_2D", "second", wide, operands, relu)
    total = step("ADD", "total", wide, [first, second], options.AddOptionsT())
    pool = options.Pool2DOptionsT(1, 8, 8, 8, 8)
    pooled = step("AVERAGE_POOL_2D", "pooled", (1, 1, 1, 32), [total], pool)
    operands = [pooled, constant("w3", 5, 32), constant("b3", 5)]
    logits = step("FULLY_CONNECTED", "logits", (1, 5), operands, options.FullyConnectedOptionsT())
    b.ends([x], [step("SOFTMAX", "y", (1, 5), [logits], options.SoftmaxOptionsT(1.0))])
    return b.write(path)


def images(count=40):
    random = np.random.default_rng(3)
    shades = random.uniform(0, 2, (count, 1, 1, 1, 3))
    return {"x": (shades * random.uniform(0, 1, (count, 1, 8, 8, 3))).astype(np.float32)}
