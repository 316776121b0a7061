"""The kinds of file that go in, and the files that come out."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.quantize.plan import read_plan
from tests.openvino import support
from tests.openvino.support import compiled, decibels, heavy_steps, images, quantize, save
from tests.support import needs, tiny_models
from tests.support.command import refusal, run, run_json


@pytest.fixture
def residual(tmp_path):
    return save(tmp_path / "m.onnx", support.RESIDUAL, support.RESIDUAL_WEIGHTS)


def bytes_of(xml):
    return xml.read_bytes(), xml.with_suffix(".bin").read_bytes()


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("simplified", [False, True])
def test_ir_is_quantized_as_either_of_openvinos_tools_saves_it(residual, half, simplified):
    source = needs.module("openvino").convert_model(residual) if simplified else residual
    model = tiny_models.write_ir(residual.with_suffix(".xml"), source, half)
    result = quantize(model, images())
    assert "f32" not in heavy_steps(result.output)
    assert decibels(result.output, residual, images(3, seed=1)) > 30
    assert result.output.with_suffix(".bin").stat().st_size < residual.stat().st_size / 3


def test_a_model_that_computes_in_float16_keeps_its_ports(tmp_path, residual):
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 17]>'
        "net (float16[1, 3, 16, 16] x) => (float16[1, 16, 12, 12] y)"
        "{ c = Conv (x, stem_w, stem_b)  r = Relu (c)  y = Conv <group = 16> (r, depthwise_w) }"
    )
    for each in onnx.load(residual).graph.initializer[:3]:
        values = onnx.numpy_helper.to_array(each).astype(np.float16)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, each.name))
    onnx.save(proto, model := tmp_path / "half.onnx")
    data = {"x": images()["x"].astype(np.float16)}
    result = quantize(model, data)
    assert "f32" not in heavy_steps(result.output)
    output = compiled(result.output).output()
    assert (output.any_name, output.element_type.get_type_name()) == ("y", "f16")
    assert decibels(result.output, model, {"x": data["x"][:1]}) > 30


def test_names_order_open_axes_and_metadata_survive(tmp_path):
    source = needs.module("openvino").convert_model(tiny_models.write_onnx(tmp_path / "m.onnx"))
    source.set_rt_info("cat dog", ["model_info", "labels"])
    model = tiny_models.write_ir(tmp_path / "m.xml", source)
    result = quantize(model, images(shape=(4, 12, 10)))
    written = needs.module("openvino").Core().read_model(result.output)
    for ports in ("inputs", "outputs"):
        assert [(each.names, each.partial_shape) for each in getattr(written, ports)] == [
            (each.names, each.partial_shape) for each in getattr(source, ports)
        ]
    assert written.get_rt_info(["model_info", "labels"]).astype(str) == "cat dog"
    assert decibels(result.output, model, images(3, (4, 12, 10), seed=1)) > 25


def test_control_flow_is_kept_and_the_layers_around_it_are_quantized(tmp_path):
    text = """
    net (float[1, 32] x) => (float[1, 32] y) {
        a = MatMul (x, w)
        total = ReduceSum <keepdims = 0> (x)
        zero = Constant <value = float {0}> ()
        flag = Greater (total, zero)
        b = If (flag) <
            then_branch = yes () => (float[1, 32] p) { p = Mul (a, gain) },
            else_branch = no () => (float[1, 32] q) { q = Neg (a) }>
        y = MatMul (b, w)
    }"""
    model = save(tmp_path / "m.onnx", text, {"w": (32, 32), "gain": (32,)})
    result = quantize(model, images(shape=(32,)))
    assert result.integer_share == pytest.approx(1)
    for sign in (1, -1):
        assert decibels(result.output, model, {"x": sign * images(1, (32,))["x"]}) > 25


def test_onnx_becomes_ir_and_apply_repeats_it_in_another_process(tmp_path, residual):
    needs.module("openvino")
    np.savez(tmp_path / "data.npz", **images())
    flags = ("--data", "data.npz", "--no-search", "--runtime", "openvino")
    result = run_json("calibrate", residual, *flags, cwd=tmp_path)
    assert result["output"] == "m_i8.xml"
    compiled(residual)  # moves on the counter behind OpenVINO's automatic names
    narrowgauge.apply(residual, tmp_path / result["plan"], tmp_path / "again.xml")
    assert bytes_of(tmp_path / "again.xml") == bytes_of(tmp_path / "m_i8.xml")


def test_onnx_with_external_weights_becomes_ir(tmp_path):
    model = tiny_models.write_onnx(
        tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100
    )
    result = quantize(model, images(shape=(4, 12, 10)))
    assert result.float_size == model.stat().st_size + (tmp_path / "m.data").stat().st_size
    assert decibels(result.output, model, images(3, (4, 12, 10), seed=1)) > 25


def test_onnx_can_stay_onnx_while_it_is_measured_on_openvino(tmp_path, residual):
    needs.module("openvino")
    output = tmp_path / "q.onnx"
    narrowgauge.calibrate(residual, images(), runtime="openvino", output=output, search=False)
    assert "f32" not in heavy_steps(output)
    assert decibels(output, residual, images(3, seed=1)) > 28


def test_weights_may_lie_elsewhere_and_applying_needs_no_runtime(tmp_path, residual):
    model = tiny_models.write_ir(tmp_path / "m.xml", residual)
    weights = model.with_suffix(".bin").rename(tmp_path / "elsewhere.dat")
    with pytest.raises(narrowgauge.ModelError, match="--weights"):
        quantize(model, images())
    result = quantize(model, images(), weights=weights)
    assert decibels(result.output, residual, images(3, seed=1)) > 30
    again = tmp_path / "again.xml"
    program = (
        "import sys; sys.modules['openvino'] = sys.modules['nncf'] = None; import narrowgauge; "
        "narrowgauge.apply(*sys.argv[1:4], weights=sys.argv[4])"
    )
    subprocess.run([sys.executable, "-c", program, model, result.plan, again, weights], check=True)
    assert bytes_of(again) == bytes_of(result.output)


def test_the_output_may_not_overwrite_the_weights(tmp_path, residual):
    model = tiny_models.write_ir(tmp_path / "m.xml", residual)
    weights = model.with_suffix(".bin").rename(tmp_path / "quantized.bin")
    with pytest.raises(narrowgauge.OptionError, match="also an input"):
        quantize(model, images(), weights=weights)


def test_what_cannot_be_done_is_refused_in_one_message(tmp_path, residual):
    np.savez(data := tmp_path / "data.npz", **images())
    quantized = quantize(residual, images()).output
    flags = ("--data", data, "--output", tmp_path / "out.xml")
    assert "already quantized" in refusal("calibrate", quantized, *flags)
    assert "Only openvino runs" in refusal(
        "calibrate", residual, *flags, "--runtime", "onnxruntime"
    )
    assert not (tmp_path / "out.xml").exists()
    assert "FakeQuantize" in run("inspect", quantized).stdout


def test_the_size_objective_stores_tables_and_products_in_four_bits(tmp_path):
    model = save(tmp_path / "m.onnx", support.ENCODER, support.ENCODER_WEIGHTS)
    options = {"objective": "size", "search": True, "timing_iterations": 8}
    result = quantize(model, support.sentences(200), threshold=60, **options)
    precisions = {layer.precision for layer in read_plan(result.plan).layers.values()}
    assert precisions == {"int4-weights"}
    assert result.output.with_suffix(".bin").stat().st_size < model.stat().st_size / 6
    assert 12 < decibels(result.output, model, support.sentences(20, seed=1)) < 30


def test_four_and_eight_bits_are_mixed_under_the_threshold(tmp_path):
    text = """
    net (float[N, 256] x) => (float[N, 256] y) {
        [loud] a = MatMul (x, loud_w)
        [faint] b = MatMul (x, faint_w)
        y = Add (a, b)
    }"""
    faint = np.random.default_rng(1).standard_normal((256, 256), np.float32) / 1600
    model = save(tmp_path / "m.onnx", text, {"loud_w": (256, 256), "faint_w": faint})
    options = {"objective": "size", "search": True, "timing_iterations": 8}
    result = quantize(model, images(200, (256,)), metric="relative-error", threshold=3, **options)
    precisions = {each.name: each.precision for each in result.layers if each.has_weights}
    assert precisions == {"loud": "int8-weights", "faint": "int4-weights"}


def test_an_output_that_copies_an_input_overwrites_no_earlier_sample(tmp_path):
    adapter = needs.module("narrowgauge.runtimes.openvino.adapter")
    openvino, ops = needs.module("openvino"), needs.module("openvino.opset13")
    x = ops.parameter([-1, 8], np.float32)
    model = openvino.Model([ops.relu(x), ops.convert(x, np.float32)], [x])
    openvino.save_model(model, tmp_path / "copy.xml")
    session = adapter.OpenVino().load(tmp_path / "copy.xml", adapter.LoadOptions())
    samples = [np.full((1, 8), value, np.float32) for value in range(4)]
    for sample in samples:
        session.run({session.inputs[0].name: sample})
    assert [each.mean() for each in samples] == [0, 1, 2, 3]
