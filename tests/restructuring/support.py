"""A Source in each format, and its float model on the bare runtime."""

import numpy as np

import narrowgauge
from narrowgauge.calibration.workbench.sources import open_source
from tests.support import needs, transformer
from tests.support.bare_runtimes import interpreter, run_bare

FORMATS = {".onnx": "onnx", ".xml": "openvino", ".tflite": "tflite"}
RUNTIMES = {".onnx": "onnxruntime", ".xml": "openvino", ".tflite": "ai_edge_litert"}


def transformer_for(folder, suffix, **variant):
    """An IR is made from the ONNX model, as `calibrate` does."""
    needs.module(RUNTIMES[suffix])
    build = transformer.as_tflite if suffix == ".tflite" else transformer.as_onnx
    return build(folder, transformer.weights(), **variant)


def opened(model, suffix, *rewrites):
    return open_source(model, None, FORMATS[suffix], rewrites)


def written(source, folder, suffix):
    source.write_probe((), path := folder / f"changed{suffix}")
    return path


def run(path, x, output="logits"):
    """TFLite's batch is fixed at one."""
    batches = np.split(x, len(x)) if path.suffix == ".tflite" else [x]
    return np.concatenate([run_bare(path, {"x": each})[output] for each in batches])


def assert_true_shapes(path):
    """What the file says of each tensor's shape is what the runtime works out."""
    graph = narrowgauge.load(path)
    if path.suffix == ".tflite":
        model = interpreter(path)
        model.allocate_tensors()
        found = {each["name"]: tuple(each["shape"]) for each in model.get_tensor_details()}
        made = (graph.tensors[each.outputs[0]] for each in graph.operators)
        assert [e.tensor_name for e in made if e.shape != found[e.tensor_name]] == []
    elif path.suffix == ".xml":
        operators = needs.module("openvino").Core().read_model(path).get_ops()
        found = {each.friendly_name: each.get_output_partial_shape(0) for each in operators}
        for operator in graph.operators:
            pairs = zip(graph.tensors[operator.outputs[0]].shape, found[operator.name], strict=True)
            assert all(not a or b.is_dynamic or a == b.get_length() for a, b in pairs), (
                operator.name
            )
