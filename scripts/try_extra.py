"""For check_install: one small job that needs the named extra and no other."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import narrowgauge

PACKAGES = {
    "litert": "ai_edge_litert",
    "openvino": "openvino",
    "dask": "distributed",
    "webgpu": "onnxruntime_ep_webgpu",
}
RANDOM = np.random.default_rng(0)
WEIGHTS, ROWS = (RANDOM.standard_normal((count, 64), np.float32) for count in (64, 100))


def onnx_file():
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 17]> '
        "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul (x, w) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, "model.onnx")
    return "model.onnx"


def tflite_file():
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    shapes = {"x": ([1, 64], 0), "w": ([64, 64], 1), "y": ([1, 64], 0)}
    tensors = [schema.TensorT(shape, buffer=at, name=name) for name, (shape, at) in shapes.items()]
    code = schema.BuiltinOperator.FULLY_CONNECTED
    graph = schema.SubGraphT(tensors, [0], [2], [schema.OperatorT(0, [0, 1, -1], [2])])
    buffers = [schema.BufferT(), schema.BufferT(WEIGHTS.view(np.uint8).ravel())]
    model = schema.ModelT(3, [schema.OperatorCodeT(code, None, 1, code)], [graph], None, buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path("model.tflite").write_bytes(builder.Output())
    return "model.tflite"


def calibrate(model, **options):
    wishes = {"metric": "relative-error", "threshold": 20, "objective": "size"}
    result = narrowgauge.calibrate(model, ROWS, timing_iterations=8, **wishes, **options)
    assert result.verdict == "met", result.summary
    assert not any("worker" in note for note in result.notes), result.notes


def on_a_cluster():
    from distributed import LocalCluster

    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    quiet = {"scheduler_kwargs": {"dashboard": False}, "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **private, **quiet) as cluster:
        calibrate(onnx_file(), scheduler=cluster.scheduler_address)


def with_webgpu():
    """A machine with no GPU can only show that the provider's library is there and loads."""
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.register_execution_provider_library("check", provider.get_library_path())
    calibrate(onnx_file())


def with_cuda():
    """Either the device is listed and a session is on it, or it is refused with the reason."""
    runtime = narrowgauge.doctor().runtimes[0]
    reasons = {each.name: each.reason for each in runtime.unavailable_devices}
    try:
        outcome = narrowgauge.benchmark(onnx_file(), device="cuda", seconds=0.1).models[0].device
    except narrowgauge.OptionError as error:
        outcome = str(error)
    if "cuda" in [each.name for each in runtime.devices]:
        assert outcome == "cuda"
    else:
        assert reasons["cuda"] in outcome
    calibrate(onnx_file())


JOBS = {
    "base": lambda: calibrate(onnx_file()),
    "litert": lambda: calibrate(tflite_file()),
    "openvino": lambda: calibrate(onnx_file(), runtime="openvino"),
    "dask": on_a_cluster,
    "webgpu": with_webgpu,
    "cuda": with_cuda,
}

if __name__ == "__main__":
    extra = sys.argv[1]
    assert "site-packages" in narrowgauge.__file__
    assert {name for name in PACKAGES if find_spec(PACKAGES[name])} == {extra} - {"base", "cuda"}
    JOBS[extra]()
