"""ai-edge-quantizer's test models, MLPerf Tiny's, and other people's files."""

import zipfile

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError
from tests.support import needs
from tests.tflite.devices import (
    after_vela,
    assert_close,
    first_of,
    interpreter,
    on_litert,
    on_micro,
    on_onert,
    quantized,
)

OPERATORS = "models/tflite-operators"
QUANTIZED = {
    *("conv_fc_mnist_srq_a8w8", "insert_dequant_test", "mnist_quantized", "two_signatures_a8w8"),
    "single_fc_bias_sub_channel_weight_only_sym_weight",
}
NAMES = sorted(path.stem for path in (needs.SHARED / OPERATORS).glob("*.tflite")) or ["bmm"]


def drawn(model, count=8, low=0.25, high=1):
    """Floats are positive, for the roots; integers are valid as indices and sizes."""
    random, samples = np.random.default_rng(0), {}
    for port in narrowgauge.load(model).inputs:
        shape = (count, *(size or 1 for size in port.shape))
        if port.dtype.kind == "f":
            samples[port.name] = random.uniform(low, high, shape).astype(port.dtype)
        else:
            samples[port.name] = random.integers(0, 2, shape).astype(port.dtype)
    if model.stem == "single_slice":
        samples |= {"begin": np.zeros((count, 3), np.int32), "size": np.ones((count, 3), np.int32)}
    return samples


@pytest.mark.parametrize("io_type", ["float", "int8"])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in QUANTIZED])
def test_an_operator_model_is_quantized_and_stays_close(name, io_type, tmp_path):
    model = needs.shared(f"{OPERATORS}/{name}.tflite")
    samples = drawn(model)
    result = quantized(model, samples, output=tmp_path / "int8.tflite", io_type=io_type)
    assert any(layer.precision == "int8" for layer in result.layers)
    assert all(layer.reason for layer in result.layers if layer.precision == "float")
    inputs = first_of(samples)
    assert_close(on_litert(result.output, inputs), on_litert(model, inputs), 0.05)
    assert (
        interpreter(result.output).get_signature_list() == interpreter(model).get_signature_list()
    )


@pytest.mark.parametrize("name", sorted(QUANTIZED))
def test_a_quantized_model_is_refused(name, tmp_path):
    with pytest.raises(ModelError, match="already quantized"):
        quantized(needs.shared(f"{OPERATORS}/{name}.tflite"), {}, output=tmp_path / "int8.tflite")


@pytest.mark.parametrize(
    "name", ["weight_sharing_fcs", "constant_tensor_and_buffer_only_sharing_weight_fcs"]
)
def test_another_signature_keeps_the_float_weights_that_it_shares(name, tmp_path):
    model = needs.shared(f"{OPERATORS}/{name}.tflite")
    result = quantized(model, drawn(model), output=tmp_path / "int8.tflite")
    before, after = (
        interpreter(each).get_signature_runner("sig2") for each in (model, result.output)
    )
    ((port, details),) = before.get_input_details().items()
    values = {port: np.random.default_rng(0).standard_normal(details["shape"], np.float32)}
    np.testing.assert_equal(after(**values), before(**values))
    assert any("'sig2'" in note and "stay in float" in note for note in result.notes)


def test_a_microcontroller_takes_one_signature(tmp_path):
    model = needs.shared(f"{OPERATORS}/two_signatures.tflite")
    with pytest.raises(ModelError, match="2 signatures"):
        quantized(model, drawn(model), output=tmp_path / "int8.tflite", platform="tflite-micro")


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("pretrainedResnet", "pretrainedResnet_quant"),
        ("vww_96_float", "vww_96_int8"),
        ("ad01_fp32", "ad01_int8"),
    ],
)
def test_mlperf_tiny_on_a_microcontroller_and_an_npu(name, reference, tmp_path):
    model = needs.shared(f"models/mlperf-tiny/{name}.tflite")
    samples = drawn(model)
    result = quantized(model, samples, output=tmp_path / "micro.tflite", platform="tflite-micro")
    inputs = first_of(samples)
    assert_close(on_micro(result, inputs), on_litert(result.output, inputs), 0.1)
    if name != "ad01_fp32":  # its arena is so small that the allowance for the interpreter shows
        with pytest.raises(RuntimeError, match="allocate"):
            on_micro(result, inputs, int(0.9 * result.footprint.arena_size))

    theirs = narrowgauge.load(needs.shared(f"models/mlperf-tiny/{reference}.tflite"))
    versions = {(each.type, each.version) for each in narrowgauge.load(result.output).operators}
    assert versions == {(each.type, each.version) for each in theirs.operators}
    assert set(result.footprint.operators) == {each.type for each in theirs.operators}

    npu = quantized(model, samples, output=tmp_path / "npu.tflite", platform="ethos-u").output
    for accelerator in ("ethos-u55-128", "ethos-u85-256"):
        assert after_vela(npu, accelerator) == ["ethos-u"]


def test_an_lstm_is_dynamic_or_is_named_before_any_sample_is_read(tmp_path):
    model, output = needs.shared("models/tflite-micro/trained_lstm.tflite"), tmp_path / "q.tflite"
    with pytest.raises(ModelError, match=r"UNIDIRECTIONAL_SEQUENCE_LSTM .* has no integer form"):
        quantized(model, tmp_path / "absent.npz", output=output, platform="tflite-micro")
    assert not list(tmp_path.iterdir())
    samples = drawn(model)
    result = quantized(model, samples, output=output)
    assert result.layers[0].executed == "int8"
    assert result.size < 0.45 * result.float_size
    assert_close(on_litert(output, first_of(samples)), on_litert(model, first_of(samples)), 0.05)


def test_a_circle_model_runs_on_onert(tmp_path):
    model = needs.shared("models/circle/test_onnx.circle")
    samples = drawn(model, 4)
    result = quantized(model, samples, output=tmp_path / "int8.circle")
    assert {each.precision for each in result.layers if each.type == "CONV_2D"} == {"int8"}
    assert_close(
        on_onert(result.output, first_of(samples)), on_onert(model, first_of(samples)), 0.1
    )


def test_metadata_and_the_attached_labels_survive(tmp_path):
    model = needs.shared("models/deeplabv3.tflite")
    written = quantized(model, drawn(model, 1), output=tmp_path / "int8.tflite").output
    assert "TFLITE_METADATA" in narrowgauge.load(written).metadata
    with zipfile.ZipFile(model) as before, zipfile.ZipFile(written) as after:
        assert after.read("labelmap.txt") == before.read("labelmap.txt")
