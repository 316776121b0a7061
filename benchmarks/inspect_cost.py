"""What `inspect` and `--help` cost, against processes that only load the model or import NumPy.

    python benchmarks/inspect_cost.py .cache/models/vit.onnx

Needs the extras `litert` and `openvino`, which write the models whose weights grow. Unix only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

NARROWGAUGE = [sys.executable, "-m", "narrowgauge"]
LAYERS, NARROW, IN_INT16 = 16, 128, 2048  # 1 MiB and 256 MiB of weights
GROWING = {"ONNX with external data": "m.onnx", "OpenVINO IR": "m.xml", "TFLite": "m.tflite"}


def cost(command):
    """Seconds and peak MiB. A child's peak starts at its parent's, so this process stays small."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    start = perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def side_by_side(ours, theirs, rounds):
    """The median cost of each. A first round fills the file cache and the bytecode cache."""
    costs = [(cost(ours), cost(theirs)) for _ in range(rounds + 1)][1:]
    return [[median(each) for each in zip(*side, strict=True)] for side in zip(*costs, strict=True)]


def write_models(folder, width):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import numpy as np

    from tests.support.tiny_models import TfliteBuilder, write_ir, write_onnx

    weights = {f"w{at}": np.full((width, width), at + 2, np.float32) for at in range(LAYERS)}
    body = " ".join(f"x{at + 1} = MatMul (x{at}, w{at})" for at in range(LAYERS))
    text = f"g (float[1, {width}] x0) => (float[1, {width}] x{LAYERS}) {{ {body} }}"
    source = write_onnx(folder / "m.onnx", text, weights, save_as_external_data=True)
    write_ir(folder / "m.xml", source)
    builder = TfliteBuilder()
    values = [builder.tensor(f"x{at}", [1, width]) for at in range(LAYERS + 1)]
    for at, (name, matrix) in enumerate(weights.items()):
        inputs = [values[at], builder.tensor(name, matrix.shape, data=matrix), -1]
        builder.operator("FULLY_CONNECTED", inputs, [values[at + 1]])
    builder.ends(values[:1], values[-1:])
    builder.write(folder / "m.tflite")


def report(what, ours, theirs, unit, goal):
    met = ours / theirs <= goal
    figures = f"{ours:.2f} {unit} against {theirs:.2f} {unit}: {ours / theirs:.2f}×"
    print(f"{what}: {figures} (goal {goal}×, {'met' if met else 'MISSED'})", flush=True)
    return met


def against_bare_processes(model, rounds):
    loading = [sys.executable, "-c", "import onnx, sys; onnx.load(sys.argv[1])", model]
    ours, theirs = side_by_side([*NARROWGAUGE, "inspect", model], loading, rounds)
    yield report("inspect and onnx.load, time", ours[0], theirs[0], "s", 2)
    yield report("inspect and onnx.load, memory", ours[1], theirs[1], "MiB", 1.3)
    importing = [sys.executable, "-c", "import numpy"]
    ours, theirs = side_by_side([*NARROWGAUGE, "--help"], importing, 3 * rounds)
    yield report("--help and import numpy", ours[0], theirs[0], "s", 3)


def as_weights_grow():
    with tempfile.TemporaryDirectory() as wide, tempfile.TemporaryDirectory() as narrow:
        for folder, width in ((wide, IN_INT16), (narrow, NARROW)):
            subprocess.run([sys.executable, __file__, folder, "--write", str(width)], check=True)
        for title, name in GROWING.items():
            peaks = [
                cost([*NARROWGAUGE, "inspect", Path(each, name)])[1] for each in (wide, narrow)
            ]
            yield report(f"{title}, 256 MiB and 1 MiB of weights", *peaks, "MiB", 1.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a large ONNX file with its weights inside")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:
        write_models(given.model, given.write)
    else:
        sys.exit(not all([*against_bare_processes(given.model, given.rounds), *as_weights_grow()]))
