"""Small models, and second versions of them with known faults."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

import narrowgauge
from tests.support.tiny_models import write_onnx

CHAIN = """
net (float[N, 4, 12, 12] x) => (float[N, 10] logits) {
    [first] a = Conv (x, w1, b1)
    b = Relu (a)
    [second] c = Conv (b, w2, b2)
    d = Relu (c)
    [third] e = Conv (d, w3, b3)
    f = Relu (e)
    [pool] g = GlobalAveragePool (f)
    h = Flatten (g)
    [last] logits = Gemm <transB = 1> (h, w4, b4)
}"""


def chain_weights():
    random, found = np.random.default_rng(0), {}
    for at, shape in enumerate([(16, 4, 3, 3), (16, 16, 3, 3), (16, 16, 3, 3), (10, 16)], 1):
        found[f"w{at}"] = random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5
        found[f"b{at}"] = random.standard_normal(shape[0]) / 10
    return {name: each.astype(np.float32) for name, each in found.items()}


def chain(path, text=CHAIN, **changed):
    return write_onnx(path, text, chain_weights() | changed)


def images(count=16, seed=1):
    random = np.random.default_rng(seed)
    colours = random.uniform(-2, 2, (count, 4, 1, 1))
    return (colours + random.uniform(-1, 1, (count, 4, 12, 12))).astype(np.float32)


def by_name(result):
    return {layer.name: layer for layer in result.layers}


def quantized_by_onnxruntime(source, output, feeds, **options):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    quantize_static(source, output, Reader(), **options)
    return output


def with_scaled_initializer(source, output, name, factor):
    model = onnx.load(source)
    found = next(each for each in model.graph.initializer if each.name == name)
    values = numpy_helper.to_array(found) * np.float32(factor)
    found.CopyFrom(numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, output)
    return output


def with_bad_scale(model, plan, tensor, factor, output):
    """The Plan's model, with one activation's scale multiplied."""
    stored = json.loads(plan.read_text())
    stored["scales"][tensor]["scale"] *= factor
    edited = output.with_suffix(".json")
    edited.write_text(json.dumps(stored))
    return narrowgauge.apply(model, edited, output=output).output
