"""`session.x64quantprecision` is ONNX Runtime's own advice for CPUs without VNNI."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from narrowgauge.formats.onnx.quantizing.source import OnnxSource
from narrowgauge.platforms.onnxruntime import CPU, TENSORRT
from narrowgauge.quantize.planner import Config, Planner, observers_for
from narrowgauge.quantize.statistics import accumulate
from tests.calibrate.support import decibels, executed, kernel, normal, outputs, session, write

# Layers of one width have equal zero points, and each weight here has three readers.
MODELS = {
    "convolutions": (
        """net (float[N, 64, 4, 4] x) => (float[N, 64, 4, 4] y) {
            a = Conv (x, w, b)  c = Conv (a, w, b)  d = Conv (c, w)  y = Conv (d, v) }""",
        (64, 64, 1, 1),
        (16, 64, 4, 4),
    ),
    "products": (
        """net (float[N, T, 64] x) => (float[N, T, 64] y) {
            a = MatMul (x, w)  c = MatMul (x, w)  s = Softsign (c)  d = Add (a, s)
            e = MatMul (d, w)  f = Add (e, b)  y = MatMul (f, v) }""",
        (64, 64),
        (16, 5, 64),
    ),
    "gemms": (
        """net (float[N, 64] x) => (float[N, 64] y) {
            a = Gemm (x, w, b)  c = Gemm (a, w, b)  d = Gemm (c, w)  y = Gemm (d, v, b) }""",
        (64, 64),
        (64, 64),
    ),
}
SCHEMES = {
    f"{platform.name}, {objective}, {scheme.name}": (platform, scheme)
    for platform in (CPU, TENSORRT)
    for objective, schemes in platform.schemes.items()
    for scheme in schemes
}


def quantized(path, samples, platform, scheme):
    source, probe, output = OnnxSource(path, ()), path.with_name("p.onnx"), path.with_name("o.onnx")
    observers, statistics = observers_for(source.network, [scheme], platform, covariance=False), {}
    ports = source.write_probe(observers, probe)
    tensors = session(probe).run(list(ports.values()), {"x": samples}) if ports else []
    accumulate(statistics, dict(zip(ports, zip(tensors), strict=True)), observers)
    source.write(Planner(source, "", platform, statistics, {}).plan(Config(scheme)), output)
    return output


def model_and_samples(folder, name):
    text, weights, samples = MODELS[name]
    arrays = {"w": kernel(*weights), "v": kernel(*weights, seed=3), "b": normal(64)}
    return write(folder, text, arrays), normal(*samples)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", MODELS)
def test_every_scheme_loads_and_is_right(tmp_path, name, scheme):
    path, samples = model_and_samples(tmp_path, name)
    output = quantized(path, samples, *SCHEMES[scheme])
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (found,) = ort.InferenceSession(output, options).run(None, {"x": samples})
    assert decibels(outputs(path, samples)[0], found) > (12 if "4" in scheme else 25)


@pytest.mark.parametrize(("name", "kernels"), [("convolutions", "QLinearConv"), ("gemms", "QGemm")])
def test_shared_weights_are_stored_once_and_run_in_integers(tmp_path, name, kernels):
    path, samples = model_and_samples(tmp_path, name)
    output = quantized(path, samples, *SCHEMES["host, latency, static"])
    stored = [each for each in onnx.load(output).graph.initializer if np.prod(each.dims) == 64 * 64]
    assert len(stored) == 2
    assert executed(output).count(kernels) == 4
    assert "Concat" not in executed(output)
