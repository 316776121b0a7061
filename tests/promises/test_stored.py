"""Files that releases wrote. They are never edited, and must open for good."""

import json
from pathlib import Path

import numpy as np
import pytest

import narrowgauge
from narrowgauge.report.calibration import CalibrationResult
from tests.support.bare_runtimes import interpreter, run_bare, run_ir_on_float_kernels

STORED = Path(__file__).with_name("stored") / "1"


@pytest.mark.parametrize("format", ["onnx", "tflite", "xml"])
def test_a_plan_still_writes_its_model(tmp_path, format):
    plan, again = STORED / f"{format}.plan.json", tmp_path / f"again.{format}"
    narrowgauge.apply(STORED / f"model.{format}", plan, again)
    with np.load(STORED / f"{format}.npz") as recorded:
        (found,) = run_bare(again, {"x": recorded["x"]}).values()
        (exact,) = run_bare(STORED / f"model.{format}", {"x": recorded["x"]}).values()
        # Kernels for other CPUs may round a few values the other way.
        assert np.abs(found - recorded["y"]).mean() < 0.3 * np.abs(exact - recorded["y"]).mean()


@pytest.mark.parametrize("format", ["onnx", "tflite"])
@pytest.mark.parametrize("name", ["transformer", "pictures", "branches", "recurrent"])
def test_a_later_plan_still_writes_its_model(tmp_path, name, format):
    """The transformer is pruned and merges tokens, and the pictures are shrunk."""
    model = STORED.with_name("2") / f"{name}.{format}"
    again = narrowgauge.apply(model, f"{model}.plan.json", tmp_path / model.name).output
    with np.load(f"{model}.npz") as recorded:
        found, exact = (run_bare(each, {"x": recorded["x"]}) for each in (again, model))
        for port in exact:
            off, change = (np.abs(each[port] - recorded[port]).mean() for each in (found, exact))
            assert off < 0.3 * change


@pytest.mark.parametrize(
    ("name", "written"),
    [("residual", "arm64.onnx"), ("residual-float16", "tensorrt.onnx")],
)
def test_a_plan_for_another_platform_still_writes_its_model(tmp_path, name, written):
    model = STORED.with_name("2") / f"{name}.onnx"
    again = narrowgauge.apply(model, model.with_name(f"{written}.plan.json"), tmp_path / written)
    with np.load(model.with_name(f"{written}.npz")) as recorded:
        found, exact = (run_bare(each, {"x": recorded["x"]})["y"] for each in (again.output, model))
        off, change = (np.abs(each - recorded["y"]).mean() for each in (found, exact))
    assert off < 0.3 * change


@pytest.mark.parametrize("platform", ["qnn", "webgpu"])
def test_a_plan_for_an_accelerator_still_writes_its_model(tmp_path, platform):
    """One has fixed shapes and unsigned 16-bit layers, and the other is in float16."""
    model, folder = STORED.with_name("2") / "residual.onnx", STORED.with_name("5")
    again = narrowgauge.apply(model, folder / f"{platform}.plan.json", tmp_path / "again.onnx")
    with np.load(folder / f"{platform}.npz") as recorded:
        found, exact = (run_bare(each, {"x": recorded["x"]})["y"] for each in (again.output, model))
        off, change = (np.abs(each - recorded["y"]).mean() for each in (found, exact))
    assert off <= change


def test_a_plan_for_openvino_on_arm_still_writes_its_model(tmp_path):
    """Its weights are not bounded, so integer kernels would saturate on x86 without VNNI.

    `arm64.xml.npz` has the output of those kernels with VNNI, which skip some of the rounding.
    """
    folder = STORED.with_name("2")
    model, plan = folder / "residual.onnx", folder / "arm64.xml.plan.json"
    again = narrowgauge.apply(model, plan, tmp_path / "again.xml").output
    with np.load(folder / "arm64.xml.float-kernels.npz") as recorded:
        inputs, expected = {"x": recorded["x"]}, recorded["y"]
    off = np.abs(run_ir_on_float_kernels(again, inputs)["y"] - expected).mean()
    change = np.abs(run_bare(model, inputs)["y"] - expected).mean()
    assert off < 0.3 * change


@pytest.mark.parametrize("release", ["2", "4"])
def test_a_plan_for_open_sizes_still_shrinks_another_size_as_it_did(tmp_path, release):
    """The earlier one shrinks in proportion, and the later one by whole steps."""
    model = STORED.with_name(release) / "open-sizes.onnx"
    again = narrowgauge.apply(model, f"{model}.plan.json", tmp_path / model.name).output
    with np.load(f"{model}.npz") as recorded:
        found, expected = run_bare(again, {"x": recorded["x"]})["heat"][:, :1], recorded["heat"]
    assert found.shape == expected.shape
    assert np.abs(found - expected).mean() < 0.01 * np.abs(expected).mean()


def test_a_plan_that_rounded_another_signature_still_does(tmp_path):
    model = STORED.with_name("2") / "signatures.tflite"
    again = narrowgauge.apply(model, f"{model}.plan.json", tmp_path / model.name).output
    with np.load(f"{model}.npz") as recorded:
        runners = (interpreter(path).get_signature_runner("second") for path in (again, model))
        off, change = (np.abs(run(x=recorded["x"])["y"] - recorded["y"]).mean() for run in runners)
    assert off < 0.3 * change


def test_a_folders_plan_still_writes_its_model(tmp_path):
    """It has each of ONNX Runtime's encodings, and both rewrites."""
    model = STORED.with_name("3") / "decoder"
    again = narrowgauge.apply(model, f"{model}.plan.json", tmp_path / "again").output
    with np.load(f"{model}.npz") as recorded:
        inputs = {name: recorded[name] for name in recorded if name != "logits"}
        found, exact = (run_bare(each / "model.onnx", inputs)["logits"] for each in (again, model))
        off, change = (np.abs(each - recorded["logits"]).mean() for each in (found, exact))
    assert off < 0.3 * change


def test_hints_still_steer_a_run(tmp_path):
    with np.load(STORED / "onnx.npz") as recorded:
        result = narrowgauge.run(
            STORED / "model.onnx", recorded["x"], tmp_path / "y.npz", hints=STORED / "hints.yaml"
        )
    assert ("first", "gemm") in {(each.layer, each.requested) for each in result.hints}


def _holds(whole, part):
    if isinstance(part, dict):
        return all(_holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(_holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


def test_a_result_opens_whole():
    text = (STORED / "calibrate.json").read_text()
    opened = CalibrationResult.model_validate_json(text)
    assert _holds(json.loads(opened.model_dump_json()), json.loads(text))
