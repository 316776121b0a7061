"""The runtimes by themselves. A loaded model takes a list of inputs and gives its first output."""

import time
from statistics import median

import numpy as np

THREADS = {"onnxruntime": 2, "openvino": 2, "litert": 1}
SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "litert": ".tflite"}
ROUNDS = 5
_TURNS, _TURN_SECONDS = 8, 0.04


def load(runtime, path, default_precision=False):
    if runtime == "openvino":
        return _openvino(path, default_precision)
    return _onnxruntime(path) if runtime == "onnxruntime" else _litert(path)


def session(path):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS["onnxruntime"], 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _onnxruntime(path):
    loaded = session(path)
    names = [each.name for each in loaded.get_inputs()]
    return lambda arrays: loaded.run(None, dict(zip(names, arrays, strict=True)))[0]


def _openvino(path, default_precision):
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS["openvino"]}
    settings |= {} if default_precision else {"INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True)[0]


def has_bfloat16():
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _litert(path):
    from ai_edge_litert.interpreter import Interpreter

    model = Interpreter(str(path), num_threads=THREADS["litert"])
    model.allocate_tensors()
    (first,), last = model.get_input_details(), model.get_output_details()[0]

    def run(arrays):
        (values,), (scale, zero_point) = arrays, first["quantization"]
        if scale:
            limits = np.iinfo(first["dtype"])
            values = np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max)
        model.set_tensor(first["index"], values.astype(first["dtype"], copy=False))
        model.invoke()
        result, (scale, zero_point) = model.get_tensor(last["index"]), last["quantization"]
        return (result.astype(np.float32) - zero_point) * scale if scale else result

    return run


def time_rounds(loaders, arrays):
    """Milliseconds for each model in each round. A round loads all afresh, and they take turns."""
    found, random = {name: [] for name in loaders}, np.random.default_rng(0)
    for _ in range(ROUNDS):
        models = {name: loaders[name]() for name in random.permutation(list(loaders))}
        runs = {name: [] for name in models}
        for run in models.values():
            run(arrays)
        for _ in range(_TURNS):
            for name in random.permutation(list(models)):
                runs[name] += _turn(models[name], arrays)
        for name, each in runs.items():
            found[name].append(1000 * median(each))
        del models
    return found


def _turn(run, arrays):
    seconds = []
    while sum(seconds) < 2 * _TURN_SECONDS:
        start = time.perf_counter()
        run(arrays)
        seconds.append(time.perf_counter() - start)
    return seconds[1:] or seconds  # the first run takes the caches back from the model before


def time_means(loaders, samples):
    """The same as a mean over many samples, for models whose work depends on their input."""
    found, random = {name: [] for name in loaders}, np.random.default_rng(0)
    for part in (samples[first::ROUNDS] for first in range(ROUNDS)):
        models = {name: loaders[name]() for name in random.permutation(list(loaders))}
        seconds = dict.fromkeys(models, 0.0)
        for some in (part[first::_TURNS] for first in range(min(_TURNS, len(part)))):
            for name in random.permutation(list(models)):
                models[name](some[0])  # it takes the caches back from the model before
                start = time.perf_counter()
                for arrays in some:
                    models[name](arrays)
                seconds[name] += time.perf_counter() - start
        for name, total in seconds.items():
            found[name].append(1000 * total / len(part))
        del models
    return found
