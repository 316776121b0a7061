"""Run under an emulator: prints the CPU's features and each model's first output.

A model's inputs are in the file whose name is the model's with `.npz` added.
"""

import json
import sys

import numpy as np


def main(*models):
    import onnxruntime
    import openvino

    core, outputs = openvino.Core(), {}
    for model in models:
        feed = dict(np.load(f"{model}.npz"))
        if model.endswith(".xml"):
            output = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1})(feed)[0]
        else:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            output = onnxruntime.InferenceSession(model, options).run(None, feed)[0]
        outputs[model] = output.tolist()
    features = np._core._multiarray_umath.__cpu_features__
    print(json.dumps({"features": [key for key in features if features[key]], "outputs": outputs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
