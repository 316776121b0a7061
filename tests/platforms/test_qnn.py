"""--platform qnn: fixed shapes, 8 and 16 bits by layer, and the check on the HTP emulator."""

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.calibration.file.emulation import Emulation
from tests.calibrate.support import kernel, normal
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import write_onnx

LAYERS = """[first] a = Conv(x, u)  b = Relu(a)  [second] c = Conv(b, v)  d = Relu(c)
    [third] e = Conv(d, w)"""
WEIGHTS = {name: kernel(96, 96, 1, 1, seed=seed) for seed, name in enumerate("uvw")}
SAMPLES = normal(80, 96, 2, 2)


@pytest.fixture
def calibrate(tmp_path):
    needs.module("onnxruntime_qnn")

    def run(ending="y = Identity(e)", sizes="2, 2", samples=SAMPLES, **options):
        text = f"g (float[n, 96, {sizes}] x) => (float[n, 96, a, b] y) {{ {LAYERS} {ending} }}"
        model = write_onnx(tmp_path / "float.onnx", text, WEIGHTS)
        usual = {"platform": "qnn", "metric": "relative-error", "output": tmp_path / "out.onnx"}
        return narrowgauge.calibrate(model, samples, **usual | options)

    return run


def test_a_tight_threshold_takes_unsigned_16_bits(calibrate, tmp_path):
    loose = calibrate(threshold=10)
    assert {layer.precision for layer in loose.layers if layer.is_heavy} == {"int8"}

    tight = calibrate(threshold=0.75 * loose.drop)

    assert "int16-activations" in {layer.precision for layer in tight.layers}
    assert "wholly" in tight.ran_on
    assert (tight.speedup, tight.off_device) == (None, ())
    graph = onnx.load(tight.output).graph
    types = {tensor.data_type for tensor in graph.initializer}
    assert onnx.TensorProto.UINT16 in types
    assert types.isdisjoint({onnx.TensorProto.INT16, onnx.TensorProto.INT64})
    assert [size.dim_value for size in graph.input[0].type.tensor_type.shape.dim] == [1, 96, 2, 2]
    x = {"x": normal(1, 96, 2, 2, seed=9)}
    found, expected = (run_bare(file, x)["y"] for file in (tight.output, tmp_path / "float.onnx"))
    assert np.linalg.norm(found - expected) < loose.drop / 100 * np.linalg.norm(expected)
    again = narrowgauge.apply(tmp_path / "float.onnx", tight.plan, tmp_path / "again.onnx")
    assert again.output.read_bytes() == tight.output.read_bytes()


def test_an_operator_that_leaves_the_npu_is_named(calibrate):
    result = calibrate("[odd] y = Hardmax(e)", metric=None, search=False)
    assert any(name.startswith("Hardmax odd") for name in result.off_device)
    assert "Hardmax" in result.next_step
    assert "wholly" not in result.ran_on


def test_an_open_size_must_be_given(calibrate):
    with pytest.raises(OptionError, match=r"fixed shapes.*--shape"):
        calibrate(sizes="h, w")
    assert calibrate(sizes="h, w", shape="1,96,2,2", search=False).verdict == "unchecked"


def test_a_model_that_is_wrong_on_the_emulator_is_not_delivered(calibrate, monkeypatch):
    measure = Emulation._errors

    def worse(emulation, model, seconds, most=None):
        errors = measure(emulation, model, seconds, most)
        return errors if most else [error + 0.5 for error in errors]

    monkeypatch.setattr(Emulation, "_errors", worse)
    result = calibrate(threshold=10)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert "HTP emulator" in result.summary


def test_a_model_whose_layers_all_leave_the_npu_is_not_delivered(tmp_path):
    needs.module("onnxruntime_qnn")
    shape = "float[1, 2, 2, 2, 2, 96]"  # the HTP takes no more than five axes
    text = f"g ({shape} x) => ({shape} y) {{ [only] y = MatMul(x, u) }}"
    model = write_onnx(tmp_path / "float.onnx", text, {"u": kernel(96, 96)})
    options = {"platform": "qnn", "output": tmp_path / "out.onnx"}
    result = narrowgauge.calibrate(model, normal(60, 2, 2, 2, 2, 96), **options)
    assert result.output is None
    assert "every layer is left to the CPU" in result.summary
