"""Each command, on a device that has only Python, NumPy and the runtimes."""

import ast

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.execution.remote.sending import sources
from tests.calibrate.support import normal, outputs, write
from tests.conformance.test_streams import as_variable, in_numpy, sequences
from tests.jobs.support import IMAGES
from tests.remote.support import BOARD, calibrated
from tests.runtimes.models import (
    assert_as_on_the_bare_cpu,
    ir_network,
    onnx_network,
    tflite_network,
    write_samples,
)
from tests.support import needs
from tests.support.device import OLD_PYTHON, bare_python
from tests.support.tiny_models import write_onnx
from tests.tflite.devices import as_circle

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("make", [onnx_network, tflite_network, ir_network])
def test_a_run_under_hints_gives_what_the_bare_runtime_gives_here(cli, tmp_path, make):
    model = make(tmp_path)
    (tmp_path / "h.yaml").write_text("layers:\n  - {layer: b, convolution_method: gemm}\n")
    flags = "--data", write_samples(model), "--hints", "h.yaml", "--strict", "-o", "y.npz"
    ran = cli.json("run", model, *flags, "--on", BOARD)
    assert (ran["on"]["address"], [each["layer"] for each in ran["hints"]]) == (BOARD, ["b"])
    assert_as_on_the_bare_cpu(model, tmp_path / "x.npz", "y.npz")


def test_benchmark_times_and_profiles_every_runtime_and_names_the_device(cli, device, tmp_path):
    models = onnx_network(tmp_path), as_circle(tflite_network(tmp_path))
    flags = "--runtime", "all", "-niter", 9, "--requests", 2, "--profile", "--report", "r.md"
    found = cli.json("benchmark", *models, *flags, "--on", BOARD)
    assert [each["runtime"] for each in found["models"]] == ["onnxruntime", "openvino", "litert"]
    for each in found["models"]:
        assert {"a", "b", "c"} <= {name for kernel in each["profile"] for name in kernel["layers"]}
        assert (each["iterations"], each["precision"]) == (9, "float32")
        assert min(each["load_ms"], each["throughput"]) > 0
    assert f"Measured on: {BOARD}" in (tmp_path / "r.md").read_text().replace("\\", "")
    left = [each for each in device.scratch.parent.rglob("*") if each.is_file()]
    assert [each for each in left if device.cache not in each.parents] == []  # no telemetry either


def test_tune_tries_the_devices_runtimes_and_no_others(cli, tmp_path):
    python = bare_python(tmp_path / "python", ("numpy", "onnxruntime"))
    flags = "-o", "h.yaml", "--seconds", 0.02, "--objective", "throughput"
    tuned = cli.json("tune", onnx_network(tmp_path), *flags, "--on", f"{BOARD}{python}")
    assert tuned["trials"]
    assert not any("runtime" in each["choice"] for each in tuned["trials"])
    assert tuned["on"]["cores"] == narrowgauge.doctor().cpu.cores


def test_evaluate_and_compare_give_the_figures_that_they_give_here(model, data):
    other = calibrated(model, data, BOARD, search=False).output
    here, there = (narrowgauge.evaluate(other, data, on=on, batch_size=7) for on in (None, BOARD))
    assert (here.on, there.on.address, there.metrics) == (None, BOARD, here.metrics)
    here, there = (narrowgauge.compare(model, other, data, on=on) for on in (None, BOARD))
    assert (there.drop, there.sqnr_db) == (here.drop, here.sqnr_db)
    assert [(e.name, e.precision, e.own_error) for e in there.layers] == [
        (e.name, e.precision, e.own_error) for e in here.layers
    ]
    assert f"--on {BOARD}" in there.next_command


def test_a_stream_keeps_its_state(tmp_path):
    steps = np.stack([each[:5] for each in sequences(3)])
    narrowgauge.run(as_variable(tmp_path), {"x": steps}, tmp_path / "y.npz", stream=True, on=BOARD)
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], [*map(in_numpy, steps)], atol=1e-4)


def test_external_weights_odd_names_and_texts_pass_as_they_are(tmp_path):
    folder = tmp_path / "it's $(here); é"
    folder.mkdir()
    model = write(folder, save_as_external_data=True, location="w `x`.data", size_threshold=0)
    model = model.rename(folder / "-m $HOME'.onnx")
    narrowgauge.run(model, IMAGES[:3], tmp_path / "y.npz", on=BOARD)
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npz")["y"], outputs(model, IMAGES[:3])[0], 1e-5
    )
    text = "net (float[1, 2] x) => (string[1, 2] y) { y = Cast <to = 8> (x) }"
    words = write_onnx(tmp_path / "words.onnx", text, {})
    for name, on in (("here", None), ("there", BOARD)):
        narrowgauge.run(words, normal(2, 2), tmp_path / f"{name}.npz", on=on)
    here, there = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("here", "there"))
    assert len(here) > 0
    np.testing.assert_equal(there, here)


def test_nodes_without_names_are_profiled_as_here(tmp_path):
    proto = onnx.load(model := onnx_network(tmp_path))
    for node in proto.graph.node:
        node.name = ""
    onnx.save(proto, model)
    options = {"profile": True, "benchmark_iterations_count": 1}
    here, there = (narrowgauge.benchmark(model, on=on, **options).models[0] for on in (None, BOARD))
    assert [each.layers for each in there.profile] == [each.layers for each in here.profile]


@pytest.mark.parametrize(
    ("packages", "said"),
    [(("numpy", "onnxruntime"), "pip install ai-edge-litert"), ((), "pip install numpy")],
)
def test_doctor_says_what_is_missing_and_so_does_a_command(cli, tmp_path, packages, said):
    on = f"{BOARD}{bare_python(tmp_path / 'python', packages)}"
    found = cli.json("doctor", "--on", on)
    assert [each["installed"] for each in found["runtimes"]] == [bool(packages), False, False]
    assert said in found["advice"][0]
    assert said in cli.refusal("benchmark", tflite_network(tmp_path), "--on", on)


def test_an_old_python_with_old_runtimes_will_do(cli, model, data, tmp_path):
    if not OLD_PYTHON.exists():
        needs.lacking("there is no old Python; .ci/run has the command")
    on, proto = f"{BOARD}{OLD_PYTHON}", onnx.load(model)
    proto.ir_version = 8
    onnx.save(proto, model)
    result = calibrated(model, data, on, threshold=5, objective="size")
    assert (result.setting.runtime_version, result.output.exists()) == ("1.16.3", True)
    assert result.integer_share is not None
    network = tflite_network(tmp_path)
    found = cli.json("benchmark", network, "--runtime", "all", "-niter", 2, "--on", on)
    assert [each["runtime_version"][:4] for each in found["models"]] == ["1.2.", "2024"]
    assert cli.json("doctor", "--on", on)["python"].startswith("3.9")


def test_what_is_sent_has_no_syntax_that_python_3_9_lacks():
    for name, source in sources().items():
        for node in ast.walk(ast.parse(source, feature_version=(3, 9))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
                assert not isinstance(node.args[1], ast.BinOp), (name, node.lineno)
