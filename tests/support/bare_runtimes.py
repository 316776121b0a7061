"""The runtimes by themselves, as references that share no code with narrowgauge."""

import numpy as np

from tests.support import needs


def interpreter(path, **options):
    litert = needs.module("ai_edge_litert.interpreter")
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return litert.Interpreter(
        model_path=str(path), experimental_op_resolver_type=resolver, **options
    )


def run_bare(path, values):
    """The outputs by name. The model takes from `values` the ones that it needs."""
    return _RUNNERS[path.suffix](path, values)


def run_ir_on_float_kernels(path, values):
    """The outputs by name, with each FakeQuantize rounding in float, so that no sum saturates."""
    return _openvino(path, values, LP_TRANSFORMS_MODE="NO")


def _onnx(path, values):
    runtime = needs.module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))


def _tflite(path, values):
    model = interpreter(path)
    model.allocate_tensors()
    for each in model.get_input_details():
        model.set_tensor(each["index"], values[each["name"]])
    model.invoke()
    return {each["name"]: model.get_tensor(each["index"]) for each in model.get_output_details()}


def _openvino(path, values, **more_settings):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, **more_settings}
    model = needs.module("openvino").Core().compile_model(path, "CPU", settings)
    outputs = model([values[each.any_name] for each in model.inputs])
    return {each.any_name: np.array(outputs[each]) for each in model.outputs}


_RUNNERS = {".onnx": _onnx, ".tflite": _tflite, ".xml": _openvino}
