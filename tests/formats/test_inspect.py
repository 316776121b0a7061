import subprocess
import sys

import numpy as np
import onnx
import pytest

from narrowgauge.api.inspect import inspect
from narrowgauge.report.inspection_text import summary
from tests.support import needs
from tests.support.command import refusal, run, run_json
from tests.support.tiny_models import onnx_model, write_ir, write_onnx, write_tflite_loop

# For one sample: outputs × products for each, of the convolution, the depthwise and the Gemm.
MACS = [8 * 6 * 10 * 4 * 9, 8 * 6 * 10 * 9, 5 * 48]
PARAMETERS = 8 * 4 * 9 + 8 + 8 * 9 + 5 * 48


@pytest.fixture
def model(tmp_path):
    return write_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize("as_ir", [False, True])
@pytest.mark.parametrize(("shape", "batch"), [(None, 1), ("3,4,12,10", 3)])
def test_onnx_and_ir_read_and_cost_alike(model, as_ir, shape, batch):
    path = write_ir(model.with_suffix(".xml"), model, half=True) if as_ir else model
    result = inspect(path, shape=shape)
    operators = result.subgraphs[0].operators
    assert [each.option_string for each in operators if "Stride W" in each.option_string] == [
        "Stride W:H = 1:2, Dilation W:H = 1:1, Padding = SAME",
        "Stride W:H = 1:1, Dilation W:H = 1:1, Padding = SAME, DepthMultiplier = 1",
        "Filter W:H = 5:2, Stride W:H = 5:2, Padding = VALID",
    ]
    counts = [each.multiply_accumulates for each in operators if each.multiply_accumulates]
    assert counts == [batch * each for each in MACS]
    assert result.totals.parameters == PARAMETERS
    assert result.totals.peak_activation_memory >= 3 * batch * 8 * 6 * 10 * 4
    assert result.assumes_batch_of_one is (shape is None)
    assert result.inputs[0].shape == (shape and batch, 4, 12, 10)


def test_one_network_costs_the_same_as_onnx_and_as_tflite():
    first, second = (
        inspect(needs.shared(f"models/yolox_nano{end}")).totals
        for end in (".onnx", "_float16.tflite")
    )
    assert first.multiply_accumulates == second.multiply_accumulates
    assert first.parameters == second.parameters == pytest.approx(0.91e6, rel=0.01)  # its authors'


def test_memory_totals_and_the_peak(tmp_path):
    text = """g (float[10] x) => (float[10] y) {
        a = Mul (x, w)  b = Concat <axis = 0> (a, a)  c = ReduceSum (b)
        d = Add (c, x)  y = Mul (d, w) }"""
    totals = inspect(write_onnx(tmp_path / "m.onnx", text, {"w": (10,)})).totals
    assert (totals.total_memory, totals.filled_memory) == (4 * (5 * 10 + 20 + 1), 40)
    assert totals.peak_activation_memory == 4 * (10 + 10 + 20)  # x, a and b
    assert totals.parameters == 10  # shared


def test_the_quantized_share(tmp_path):
    text = """g (float[1, 4] x) => (float[1, 6] y) {
        q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)
        w = DequantizeLinear <axis = -1> (stored, scales)
        h = MatMul (d, w)  y = MatMul (h, second) }"""
    weights = {"s": np.float32(0.5), "z": np.uint8(3), "scales": np.float32([1, 2])}
    weights |= {"stored": np.ones((4, 2), np.int8), "second": (2, 6)}
    result = inspect(write_onnx(tmp_path / "m.onnx", text, weights))
    totals, tensors = result.totals, {each.name: each for each in result.subgraphs[0].tensors}
    assert (totals.quantized_parameters, totals.parameters) == (8, 20)
    assert (totals.quantized_multiply_accumulates, totals.multiply_accumulates) == (8, 20)
    assert tuple(vars(tensors["q"].quantization).values()) == ((0.5,), (3,), None)
    assert tuple(vars(tensors["stored"].quantization).values()) == ((1, 2), (0, 0), 1)


def test_costs_that_depend_on_an_open_length_are_unknown(tmp_path):
    text = "g (float[N, L, 4] x) => (float[N, L, 2] y) { y = MatMul (x, w) }"
    path = write_onnx(tmp_path / "m.onnx", text, {"w": (4, 2)})
    totals = inspect(path).totals
    assert (totals.multiply_accumulates, totals.peak_activation_memory) == (None, None)
    assert inspect(path, shape="2,5,4").totals.multiply_accumulates == 80


def test_the_summary_fits_one_screen():
    for path in needs.shared("models").rglob("*.*"):
        lines = summary(inspect(path), 80)
        assert len(lines) < 24
        assert max(map(len, lines)) <= 80


def test_json_and_the_old_tools_flags(model):
    (subgraph,) = run_json("inspect", model, "-t", "0", "2-3", "-o", "0", "-v", "2")["subgraphs"]
    assert [each["index"] for each in subgraph["tensors"]] == [0, 2, 3]
    first = subgraph["tensors"][0]
    assert (first["name"], first["type"], first["shape"]) == ("x", "FLOAT32", [None, 4, 12, 10])
    assert (first["buffer_index"], first["memory_size"]) == (None, None)
    (operator,) = subgraph["operators"]
    assert (operator["type"], operator["inputs"], operator["outputs"]) == ("Conv", [0, 1, 2], [5])
    assert operator["options"] == {"strides": [2, 1], "auto_pad": "SAME_UPPER"}
    assert "Operator 12 is out of range" in refusal("inspect", model, "-o", "12")


def test_config_files(tmp_path):
    path = needs.shared("models/mlperf-tiny/pretrainedResnet.tflite")
    assert run("inspect", path, "-c", "-p", "mine", cwd=tmp_path).returncode == 0
    sections = (tmp_path / "mine_pretrainedResnet_CONV_2D.config").read_text().split("\n\n")
    assert len(sections) == 9 + 1
    assert sections[0].splitlines() == [
        *("[0]", "input: [1, 32, 32, 3]", "input_type: FLOAT32"),
        *("weights: [16, 3, 3, 3]", "weights_type: FLOAT32", "bias: [16]", "bias_type: FLOAT32"),
        *("output_counts: 1", "output0: [1, 32, 32, 16]", "output0_type: FLOAT32"),
        *("stride_w: 1", "stride_h: 1", "dilation_w: 1", "dilation_h: 1"),
        *("padding: SAME", "fused_act: RELU"),
    ]


def test_control_characters_never_reach_the_terminal(tmp_path):
    proto, nasty = (
        onnx_model("g (float[2] x) => (float[2] y) { y = Abs (x) }"),
        "\x1b[2J\x9b\u202e\r",
    )
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = nasty
    proto.producer_name = nasty
    onnx.save(proto, path := tmp_path / "m.onnx")
    for arguments in (
        ("inspect", path),
        ("inspect", path, "-v", "2"),
        ("inspect", path, "--json"),
        ("extract", path, "--ops", "0", "--output", tmp_path / "c.onnx"),
    ):
        shown = run(*arguments).stdout
        assert "[2J" in shown
        assert shown.replace("\n", "").isprintable()


def test_select_operators_order_of_arguments(tmp_path):
    (tmp_path / "list").write_text("1\n")
    path = write_tflite_loop(tmp_path / "m.tflite")
    result = run_json("extract", path, "list", "cut.tflite", "-g", "2", cwd=tmp_path)
    assert [each["name"] for each in result["outputs"]] == ["doubled"]
    assert (tmp_path / "cut.tflite").exists()
    assert "--output" in refusal("extract", path, "--ops", "1")


def test_no_runtime_is_imported(model):
    paths = [model, write_ir(model.with_suffix(".xml"), model)]
    paths.append(write_tflite_loop(model.with_suffix(".tflite")))
    code = (
        "import sys, narrowgauge\n"
        "for path in sys.argv[1:]: narrowgauge.inspect(path)\n"
        "print({'onnxruntime', 'openvino', 'ai_edge_litert', 'circle_schema'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True) == "set()\n"
