"""The TFLite counterparts of `onnx_models`."""

import numpy as np

from tests.conformance.onnx_models import TABLE, A, B, C, Model, kernel
from tests.support.tiny_models import TfliteBuilder

ROW = (1, 64)


class Built(Model):
    def __init__(self, build, shape=ROW, integer=(), tokens=False):
        super().__init__("", {}, shape, {"tflite": integer}, tokens)
        self._build = build

    def write(self, folder):
        b = TfliteBuilder()
        x = b.tensor("x", self.shape, "INT32" if self.tokens else "FLOAT32")
        main, y = b.current, self._build(b, x)
        main.inputs, main.outputs = [x], [y]
        return b.write(folder / "float.tflite")


def constant(b, values, name="w"):
    values = np.asarray(values)
    return b.tensor(name, values.shape, values.dtype.name.upper(), values)


def operator(b, type, inputs, name, shape=ROW, options=None, of="FLOAT32"):
    result = b.tensor(name, shape, of)
    b.operator(type, inputs, [result], options)
    return result


def dense(b, data, weights, name, rows=1):
    weights = weights if isinstance(weights, int) else constant(b, weights)
    shape, options = (rows, b.current.tensors[weights].shape[0]), b.schema.FullyConnectedOptionsT()
    return operator(b, "FULLY_CONNECTED", [data, weights, -1], name, shape, options)


def branching(b, x):
    h = dense(b, x, C, "before")
    first = operator(b, "SLICE", [x, *(constant(b, np.int32([n, n])) for n in (0, 1))], "a", (1, 1))
    test = operator(b, "GREATER", [first, constant(b, np.float32(0))], "test", (1, 1), of="BOOL")
    y = operator(b, "IF", [test, h], "y", options=b.schema.IfOptionsT(1, 2))
    for layers in (((A, "shared"), (B, "own")), ((A, "shared"),)):
        b.subgraph()
        last = given = b.tensor("given", ROW)
        for weights, name in layers:
            last = dense(b, last, weights, name)
        b.ends([given], [last])
    return y


def looping(b, x):
    count, y = b.tensor("count", [], "INT32"), b.tensor("y", ROW)
    b.operator("WHILE", [constant(b, np.int32(0)), x], [count, y], b.schema.WhileOptionsT(1, 2))
    for is_body in (False, True):
        b.subgraph()
        at, h = b.tensor("at", [], "INT32"), b.tensor("h", ROW)
        if is_body:
            one, adding = constant(b, np.int32(1)), b.schema.AddOptionsT()
            after = operator(b, "ADD", [at, one], "after", (), adding, "INT32")
            made = [after, operator(b, "TANH", [dense(b, dense(b, h, A, "one"), B, "two")], "new")]
        else:
            made = [operator(b, "LESS", [at, constant(b, np.int32(3))], "go", (), of="BOOL")]
        b.ends([at, h], made)
    return y


def with_signatures(b, x):
    y = dense(b, x, A, "y")
    shared = b.current.tensors[y - 1].buffer
    b.subgraph()
    given = b.tensor("x", ROW)
    other = dense(b, dense(b, given, b.tensor("w", A.shape, buffer=shared), "again"), B, "y")
    b.ends([given], [other])
    port = b.schema.TensorMapT
    b.model.signatureDefs = [
        b.schema.SignatureDefT([port("x", x)], [port("y", y)], "first", 0),
        b.schema.SignatureDefT([port("x", given)], [port("y", other)], "second", 1),
    ]
    return y


def _state(b, name, width=64):
    return b.tensor(name, (1, width), isVariable=True)


def lstm(b, x, steps=6):
    matrices = [constant(b, kernel(64, 64, seed=seed)) for seed in range(8)]
    biases = [constant(b, kernel(64, seed=seed)) for seed in range(4)]
    inputs = [x, *matrices, -1, -1, -1, *biases, -1, -1, _state(b, "h"), _state(b, "c")]
    options = b.schema.UnidirectionalSequenceLSTMOptionsT(b.schema.ActivationFunctionType.TANH)
    type = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    return operator(b, type, [*inputs, -1, -1, -1, -1], "y", (1, steps, 64), options)


def rnn(b, x):
    inputs = [x, *(constant(b, each) for each in (A, B / 2, kernel(64))), _state(b, "h")]
    return operator(b, "RNN", inputs, "y", ROW, b.schema.RNNOptionsT(4))  # with a tanh


def convolution_3d(b, x):
    options = b.schema.Conv3DOptionsT(b.schema.Padding.VALID, 1, 1, 1)
    weights = constant(b, kernel(3, 3, 3, 16, 32))
    return operator(b, "CONV_3D", [x, weights], "y", (1, 2, 2, 2, 32), options)


def product(weights, shape, first=False):
    def build(b, x):
        inputs = [x, constant(b, weights)][:: -1 if first else 1]
        return operator(b, "BATCH_MATMUL", inputs, "y", shape, b.schema.BatchMatMulOptionsT())

    return build


def looked_up(b, x, tied):
    table = constant(b, TABLE)
    rows = operator(b, "GATHER", [table, x], "rows", (1, 6, 64), b.schema.GatherOptionsT())
    return dense(b, rows, table if tied else A, "y", rows=6)


def partly_quantized(b, x):
    scale = b.schema.QuantizationParametersT(scale=[0.01], zeroPoint=[0])
    stored = b.tensor("w", A.shape, "INT8", np.rint(A / 0.01), quantization=scale)
    weights = operator(b, "DEQUANTIZE", [stored], "unpacked", A.shape)
    return dense(b, dense(b, x, weights, "trained"), B, "y")


MODELS = {
    "if": Built(branching),
    "while": Built(looping),
    "lstm": Built(lstm, (1, 6, 64), ["y"]),
    "rnn": Built(rnn, integer=["y"]),
    "3d convolution": Built(convolution_3d, (1, 4, 4, 4, 16)),
    "weights first": Built(
        product(kernel(96, 64), (1, 96, 8), first=True), (1, 64, 8), ["y#matmul"]
    ),
    "stacked weights": Built(product(kernel(4, 64, 64), (4, 6, 64)), (4, 6, 64), ["y"]),
    "tied": Built(lambda b, x: looked_up(b, x, tied=True), (1, 6), ["y"], tokens=True),
    "table": Built(lambda b, x: looked_up(b, x, tied=False), (1, 6), ["y"], tokens=True),
}
SIGNED, AWARE = Built(with_signatures), Built(partly_quantized)
