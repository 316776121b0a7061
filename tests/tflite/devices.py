"""The bare runtimes and compilers that a written file must satisfy."""

from unittest import mock

import flatbuffers
import numpy as np

import narrowgauge
from tests.support import needs


def quantized(model, samples, name="int8", **options):
    """The platform's first Plan, unless a search is asked for."""
    output = options.pop("output", model.with_name(name + model.suffix))
    options = {"search": False, "progress": "none"} | options
    return narrowgauge.calibrate(model, samples, output=output, **options)


def however_lossy(model, samples, **options):
    """The same for a model that the first Plan ruins, which `calibrate` would not write."""
    with mock.patch("narrowgauge.calibration.run._GROSS_ERROR", float("inf")):
        return quantized(model, samples, **options)


def first_of(samples):
    return [values[0] for values in samples.values()]


def _stored(values, dtype, scale, zero_point):
    if not scale:
        return np.asarray(values, dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max).astype(dtype)


def _real(values, scale, zero_point):
    return (values.astype(np.float32) - zero_point) * scale if scale else values


def interpreter(path, xnnpack=True):
    litert = needs.module("ai_edge_litert.interpreter")
    kinds = litert.OpResolverType
    resolver = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return litert.Interpreter(str(path), experimental_op_resolver_type=resolver, num_threads=1)


def on_litert(path, inputs, xnnpack=True):
    """Real numbers in and out, in the file's order."""
    model = interpreter(path, xnnpack)
    for port, values in zip(model.get_input_details(), inputs, strict=True):
        model.resize_tensor_input(port["index"], np.shape(values), strict=True)
    model.allocate_tensors()
    for port, values in zip(model.get_input_details(), inputs, strict=True):
        model.set_tensor(port["index"], _stored(values, port["dtype"], *port["quantization"]))
    model.invoke()
    ports = model.get_output_details()
    return [_real(model.get_tensor(port["index"]), *port["quantization"]) for port in ports]


def on_micro(result, inputs, arena_size=None):
    """As firmware would run it: with only the arena and the scales that the result reports."""
    runtime = needs.module("tflite_micro.python.tflite_micro.runtime")
    kinds = needs.module("ai_edge_litert.interpreter")
    # A search scores on the reference kernels, so they must have whatever the device runs.
    reference = kinds.OpResolverType.BUILTIN_REF
    kinds.Interpreter(
        str(result.output), experimental_op_resolver_type=reference
    ).allocate_tensors()
    size = arena_size or result.footprint.arena_size
    model = runtime.Interpreter.from_file(str(result.output), arena_size=size)
    ports = (*result.integer_inputs, *result.integer_outputs)
    scales = {port.name: (port.scale, port.zero_point) for port in ports}
    graph = narrowgauge.load(result.output)
    for index, (port, values) in enumerate(zip(graph.inputs, inputs, strict=True)):
        model.set_input(_stored(values, port.dtype, *scales.get(port.name, (0, 0))), index)
    model.invoke()
    return [
        _real(model.get_output(index), *scales.get(port.name, (0, 0)))
        for index, port in enumerate(graph.outputs)
    ]


def on_onert(path, inputs):
    return needs.module("onert").infer.session(str(path)).infer(list(inputs))


def after_vela(path, accelerator="ethos-u55-128"):
    """The operators of the compiled model. All that the NPU runs is one, named ethos-u."""
    vela = needs.module("ethosu.vela.vela")
    folder = path.parent / "vela"
    vela.main([str(path), "--output-dir", str(folder), "--accelerator-config", accelerator])
    return [each.type for each in narrowgauge.load(folder / f"{path.stem}_vela.tflite").operators]


def as_circle(path):
    """The two schemas number the common operators and options alike."""
    circle = needs.module("circle_schema.v0_10.circle.Model")
    builder = flatbuffers.Builder()
    builder.Finish(circle.ModelT.InitFromPackedBuf(path.read_bytes(), 0).Pack(builder), b"CIR0")
    path.with_suffix(".circle").write_bytes(builder.Output())
    return path.with_suffix(".circle")


def assert_close(found, expected, share=0.025):
    """Floats to within a share of the largest; flags and indices in all but that share."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.dtype.kind == "f":
            assert np.abs(ours - theirs).max() <= share * np.abs(theirs).max()
        else:
            assert np.mean(ours != theirs) <= share
