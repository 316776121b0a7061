"""One small classifier: in NumPy, and written in each format by that format's own library."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support import needs
from tests.support.tiny_models import TfliteBuilder, write_ir, write_onnx

SIDE = 10
LAYERS = ("first", "second", "y")


def weights(seed=0):
    """Convolutions are (outputs, height, width, inputs)."""
    random = np.random.default_rng(seed)
    shapes = {"first": (32, 3, 3, 4), "second": (64, 3, 3, 32), "y": (10, 64)}
    found = {}
    for name, shape in shapes.items():
        found[f"{name}_w"] = random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5
        found[f"{name}_b"] = random.standard_normal(shape[0]) / 10
    return {name: values.astype(np.float32) for name, values in found.items()}


def images(count, seed=0):
    """Channels last. Each has a colour of its own, so that the answers differ."""
    random = np.random.default_rng(seed)
    colours = random.uniform(-2, 2, (count, 1, 1, 4))
    return (colours + random.uniform(-1, 1, (count, SIDE, SIDE, 4))).astype(np.float32)


def reference(x, values):
    for name in LAYERS[:2]:
        windows = sliding_window_view(x, (3, 3), (1, 2))
        sums = np.tensordot(windows, values[f"{name}_w"], ((4, 5, 3), (1, 2, 3)))
        x = np.maximum(sums + values[f"{name}_b"], 0)
    return x.mean(axis=(1, 2)) @ values["y_w"].T + values["y_b"]


def _channels_first(values):
    return {
        name: np.ascontiguousarray(np.moveaxis(each, 3, 1)) if each.ndim == 4 else each
        for name, each in values.items()
    }


def as_onnx(folder, values):
    text = f"""
    net (float[1, {SIDE}, {SIDE}, 4] x) => (float[1, 10] y) {{
        t = Transpose <perm = [0, 3, 1, 2]> (x)
        [first] a = Conv (t, first_w, first_b)
        b = Relu (a)
        [second] c = Conv (b, second_w, second_b)
        d = Relu (c)
        e = GlobalAveragePool (d)
        f = Flatten (e)
        [y] y = Gemm <transB = 1> (f, y_w, y_b)
    }}"""
    return write_onnx(folder / "float.onnx", text, _channels_first(values))


def as_ir(folder, values):
    openvino, ops = needs.module("openvino"), needs.module("openvino.opset13")
    values = _channels_first(values)
    x = ops.parameter([1, SIDE, SIDE, 4], np.float32, name="x")
    last = ops.transpose(x, [0, 3, 1, 2])
    for name in LAYERS[:2]:
        last = ops.convolution(last, values[f"{name}_w"], [1, 1], [0, 0], [0, 0], [1, 1], name=name)
        last = ops.relu(ops.add(last, values[f"{name}_b"].reshape(1, -1, 1, 1)))
    last = ops.matmul(ops.reduce_mean(last, [2, 3]), values["y_w"], False, True, name="y")
    last = ops.add(last, values["y_b"][None])
    x.output(0).set_names({"x"})
    last.output(0).set_names({"y"})
    return write_ir(folder / "float.xml", openvino.Model([last], [x]))


def as_tflite(folder, values):
    b = TfliteBuilder()

    def operands(name):
        return [
            b.tensor(key, values[key].shape, data=values[key]) for key in (f"{name}_w", f"{name}_b")
        ]

    last = x = b.tensor("x", [1, SIDE, SIDE, 4])
    for name, side, channels in (("first", SIDE - 2, 32), ("second", SIDE - 4, 64)):
        options = b.schema.Conv2DOptionsT(
            b.schema.Padding.VALID, 1, 1, b.schema.ActivationFunctionType.RELU
        )
        inputs, last = [last, *operands(name)], b.tensor(name, [1, side, side, channels])
        b.operator("CONV_2D", inputs, [last], options)
    mean, y = b.tensor("mean", [1, 64]), b.tensor("y", [1, 10])
    axes = b.tensor("axes", [2], "INT32", [1, 2])
    b.operator("MEAN", [last, axes], [mean], b.schema.ReducerOptionsT())
    b.operator("FULLY_CONNECTED", [mean, *operands("y")], [y], b.schema.FullyConnectedOptionsT())
    b.ends([x], [y])
    return b.write(folder / "float.tflite")
