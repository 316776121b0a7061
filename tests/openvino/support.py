"""Small models, and what bare OpenVINO makes of them."""

import numpy as np
import onnx

import narrowgauge
from tests.support import needs
from tests.support.tiny_models import onnx_model

RESIDUAL = """
net (float[N, 3, 16, 16] x) => (float[N, 10] y) {
    [stem] c0 = Conv <pads = [1, 1, 1, 1]> (x, stem_w, stem_b)
    r0 = Relu (c0)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r0)
    [depthwise] c1 = Conv <group = 16, pads = [1, 1, 1, 1]> (pooled, depthwise_w)
    zero = Constant <value = float {0}> ()
    six = Constant <value = float {6}> ()
    r1 = Clip (c1, zero, six)
    [grouped] c2 = Conv <group = 2> (r1, grouped_w)
    s1 = Add (c2, pooled)
    [wide] c3 = Conv <pads = [1, 1, 1, 1]> (s1, wide_w, wide_b)
    [shortcut] c4 = Conv (s1, shortcut_w)
    s2 = Add (c3, c4)
    r2 = Relu (s2)
    mean = GlobalAveragePool (r2)
    flat = Flatten (mean)
    [dense] y = Gemm <transB = 1> (flat, dense_w, dense_b)
}
"""
RESIDUAL_WEIGHTS = {
    "stem_w": (16, 3, 3, 3),
    "stem_b": (16,),
    "depthwise_w": (16, 1, 3, 3),
    "grouped_w": (16, 8, 1, 1),
    "wide_w": (32, 16, 3, 3),
    "wide_b": (32,),
    "shortcut_w": (32, 16, 1, 1),
    "dense_w": (10, 32),
    "dense_b": (10,),
}

ENCODER = """
net (int64[N, T] ids) => (float[N, 8] y) {
    [embed] e = Gather (table, ids)
    h = LayerNormalization (e, ones, shift)
    [query] q = MatMul (h, query_w)
    [key] k = MatMul (h, key_w)
    kt = Transpose <perm = [0, 2, 1]> (k)
    [scores] s = MatMul (q, kt)
    small = Constant <value = float {0.02}> ()
    scaled = Mul (s, small)
    p = Softmax (scaled)
    [mix] m = MatMul (p, e)
    a = Add (m, e)
    n = LayerNormalization (a, ones, shift)
    [up] u = MatMul (n, up_w)
    biased = Add (up_b, u)
    r = Relu (biased)
    [down] d = MatMul (r, down_w)
    out = Add (d, n)
    token = Constant <value = int64 {0}> ()
    first = Gather <axis = 1> (out, token)
    [head] y = Gemm <transB = 1> (first, head_w)
}
"""
ENCODER_WEIGHTS = {
    "table": (500, 64),
    "shift": (64,),
    "query_w": (64, 64),
    "key_w": (64, 64),
    "up_w": (64, 128),
    "up_b": (128,),
    "down_w": (128, 64),
    "head_w": (8, 64),
    "ones": np.ones(64, np.float32),
}


def save(path, text, weights):
    """Weights given by shape are random, and scaled so that activations stay near 1."""
    random = np.random.default_rng(0)
    arrays = {
        name: random.standard_normal(each, np.float32) / np.float32(np.prod(each[1:]) ** 0.5)
        if isinstance(each, tuple)
        else each
        for name, each in weights.items()
    }
    onnx.save(onnx_model(text, arrays), path)
    return path


def images(count=48, shape=(3, 16, 16), seed=0):
    return {"x": np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32)}


def sentences(count=48, seed=0):
    return {"ids": np.random.default_rng(seed).integers(0, 500, (count, 12))}


def quantize(model, data, **options):
    needs.module("openvino")
    options.setdefault("search", False)
    output = model.with_name("quantized.xml")
    return narrowgauge.calibrate(model, data, output=output, threads=1, **options)


def compiled(path):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return needs.module("openvino").Core().compile_model(path, "CPU", settings)


def steps(path):
    """The type and the precision of each step of the runtime model."""
    nodes = compiled(path).get_runtime_model().get_ordered_ops()
    keys = ("layerType", "runtimePrecision")
    return [tuple(node.rt_info[key].astype(str).lower() for key in keys) for node in nodes]


def heavy_steps(path):
    heavy = ("convolution", "deconvolution", "fullyconnected")
    return [precision for type, precision in steps(path) if type in heavy]


def outputs(path, data):
    return [each.astype(np.float64) for each in compiled(path)(data).values()]


def decibels(path, reference, data):
    """The signal-to-noise ratio of the worst output."""
    pairs = zip(outputs(path, data), outputs(reference, data), strict=True)
    return min(
        10 * np.log10(np.sum(right**2) / (np.sum((got - right) ** 2) + 1e-30))
        for got, right in pairs
    )
