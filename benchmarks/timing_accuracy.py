"""Whether `benchmark`'s figures can be trusted: against a bare loop, benchmark_app, and itself.

    python benchmarks/timing_accuracy.py MODEL.onnx [MODEL.tflite] [--check loop|app|itself]

Each model needs one float input of a fixed shape. Everything runs on one thread in float32. The two
sides take turns, and the figure is the median of the turns' ratios, as the machine's speed drifts.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import narrowgauge
from narrowgauge.benchmarking.subject import Conditions
from narrowgauge.execution.machine import HERE
from narrowgauge.models.opening import open_model
from narrowgauge.options.benchmark import BenchmarkOptions


def bare_onnxruntime(model, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)


def bare_openvino(model, x):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True)


def bare_litert(model, x):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    first = interpreter.get_input_details()[0]["index"]
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run():
        interpreter.set_tensor(first, x)
        interpreter.invoke()
        return [interpreter.get_tensor(each) for each in outputs]

    return run


BARE = {
    ".onnx": {"onnxruntime": bare_onnxruntime, "openvino": bare_openvino},
    ".tflite": {"litert": bare_litert},
}


def loop_ms(run, runs):
    times = []
    for _ in range(runs + 2):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return 1000 * median(times[2:])


def app_ms(model, runs):
    flags = (
        f"-d CPU -hint none -api sync -nstreams 1 -nthreads 1 -infer_precision f32 -niter {runs}"
    )
    command = [Path(sys.executable).with_name("benchmark_app"), "-m", model, *flags.split()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    time, unit = re.search(r"Median:\s+([\d.]+) (ms|us)", shown).groups()
    return float(time) / (1000 if unit == "us" else 1)


def subject_of(model, runtime):
    """What `benchmark` times. Loading it once lets the turns be short, so that drift cancels."""
    options = BenchmarkOptions(runtime=runtime, threads=1)
    with tempfile.TemporaryDirectory() as scratch:
        conditions = Conditions(options, narrowgauge.GraphContext(), None, 1, Path(scratch))
        return open_model(model, options, HERE).subject(conditions)


def agreement(what, subject, reference, turns, runs, goal):
    """Each of the reference's turns is compared with the mean of ours before and after it."""

    def ours():
        return subject.time_in_turns({"": subject}, 0.1, runs)[""].median_ms

    before, ratios, times = ours(), [], []
    for _ in range(turns):
        times.append(reference(runs))
        after = ours()
        ratios.append((before + after) / 2 / times[-1])
        before = after
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    met = abs(middle - 1) <= goal
    print(
        f"{subject.short_name} on {subject.runtime.name} against {what} "
        f"({median(times):.2f} ms): {middle:.3f}×, quartiles {low:.3f} and {high:.3f} "
        f"(goal within {goal:.0%}, {'met' if met else 'MISSED'})",
        flush=True,
    )
    return met


def check_loop(models):
    for model in models:
        for runtime, load in BARE[model.suffix].items():
            subject = subject_of(model, runtime)
            reference = partial(loop_ms, load(model, *subject._feeds[0].values()))
            yield agreement("a bare loop", subject, reference, turns=40, runs=7, goal=0.03)


def check_app(models):
    subject, reference = subject_of(models[0], "openvino"), partial(app_ms, models[0])
    yield agreement("benchmark_app", subject, reference, turns=15, runs=30, goal=0.05)


def check_itself(models):
    model, alike = models[-1], 0
    for _ in range(10):
        result = narrowgauge.benchmark(model, model, threads=1, seconds=0.5, progress=False)
        alike += result.models[1].speedup.verdict == "no clear difference"
    print(f"{model.name} against itself: no clear difference in {alike} runs of 10 (goal 9)")
    yield alike >= 9


CHECKS = {"loop": check_loop, "app": check_app, "itself": check_itself}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--check", choices=CHECKS, action="append")
    given = parser.parse_args()
    results = [met for name in given.check or CHECKS for met in CHECKS[name](given.models)]
    sys.exit(not all(results))
