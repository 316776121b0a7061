"""All the work counts, wherever it lies, and `inspect` and `calibrate` agree on it."""

import numpy as np
import onnx
import pytest
from rich.console import Console

import narrowgauge
from narrowgauge.platforms import openvino as openvino_platform
from narrowgauge.platforms.table import EIGHT_BITS
from narrowgauge.report.calibration_text import show_calibration
from tests.calibrate.support import calibrated, kernel, normal, write
from tests.support import needs
from tests.support.tiny_models import TfliteBuilder, write_ir

T, W = 6, 16
DATA = normal(8, T, W)
DENSE = T * W * W
MIXING = 2 * T * T * W
NET = """net (float[1, T, 16] x) => (float[?, ?, ?] y) {{ [dense] y = MatMul (x, w)  {} }}"""
STEP = "(float[1, 16] s, float[1, 16] row) => (float[1, 16] t) { t = MatMul (row, v) }"
TURN = """(int64 i, bool go, float[1, 6, 16] s) => (bool on, float[1, 6, 16] t) {
    on = Identity (go)  t = MatMul (s, v) }"""
WEIGHTS = {
    **dict.fromkeys("wv", kernel(W, W)),
    "left": kernel(5, T),
    **dict.fromkeys(("gates", "again"), kernel(1, 3 * W, W)),
    "qkv": kernel(W, 3 * W),
    "bias": normal(3 * W),
    "row": normal(1, W),
    "four": np.array(4),
    "yes": np.array(True),
}
# Operators that read `x` and give `z`, and their work as counted by hand.
HEAVY = {
    "Einsum": ('z = Einsum <equation = "btc,cd->btd"> (x, v)', DENSE),
    "GRU": ("z = GRU <hidden_size = 16> (x, gates, again)", 6 * DENSE),
    "MatMul": ("z = MatMul (left, x)", 5 * T * W),
    "Attention": ("z = com.microsoft.Attention <num_heads = 2> (x, qkv, bias)", 3 * DENSE + MIXING),
    "MultiHeadAttention": (
        "z = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)",
        MIXING,
    ),
    "If": (
        """top = ReduceMax <keepdims = 0> (x)  flag = Cast <to = 9> (top)
        z = If (flag) <then_branch = a () => (float[?, ?, ?] p) { p = MatMul (x, qkv) },
                       else_branch = b () => (float[?, ?, ?] q) { q = MatMul (x, v) }>""",
        3 * DENSE,
    ),
    "Loop": (f"z = Loop (four, yes, x) <body = b {TURN}>", 4 * DENSE),
    "Scan": (
        f"""r = Transpose <perm = [1, 0, 2]> (x)
        z = Scan (row, r) <num_scan_inputs = 1, body = b {STEP.replace("row", "piece")}>""",
        DENSE,
    ),
}
BODIES = ("If", "Loop", "Scan")


def beside_a_dense_layer(folder, operators):
    text = NET.replace("y) {{", "y, float[] z) {{").format(operators)
    words = text.replace("(", " ").replace(")", " ").replace(",", " ").split()
    return write(folder, text, {name: WEIGHTS[name] for name in WEIGHTS if name in words})


def shown(result):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(show_calibration(result, verbose=True))
    return capture.get()


@pytest.mark.parametrize("type", HEAVY)
def test_any_heavy_operator_counts(tmp_path, type):
    operators, work = HEAVY[type]
    path = beside_a_dense_layer(tmp_path, operators)
    assert narrowgauge.inspect(path, shape=f"1,{T},{W}").totals.multiply_accumulates == DENSE + work
    result = calibrated(path, DATA, search=False)
    assert result.layers[0].work_share == pytest.approx(DENSE / (DENSE + work))
    in_float = {"GRU": work, "Attention": MIXING, "MultiHeadAttention": MIXING}.get(type, 0)
    assert result.integer_share == pytest.approx(1 - in_float / (DENSE + work))
    assert type in BODIES or type not in shown(result).partition("weightless")[2]


def test_a_loop_of_unknown_length_counts_as_the_samples_ran_it(tmp_path):
    limit = "top = ReduceMax <keepdims = 0> (x)  trips = Cast <to = 7> (top)"
    path = beside_a_dense_layer(tmp_path, f"{limit}  z = Loop (trips, yes, x) <body = b {TURN}>")
    assert not narrowgauge.inspect(path, shape=f"1,{T},{W}").totals.work_is_whole
    trips = DATA.max(axis=(1, 2)).astype(int).mean()
    result = calibrated(path, DATA, search=False)
    assert result.layers[0].work_share == pytest.approx(1 / (1 + trips))


def test_a_local_function_counts_at_each_call(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
    net (float[1, 6, 16] x) => (float[1, 6, 16] y) {
        [one] a = local.Twice (x, w)  [two] y = local.Twice (a, w) }
    <domain: "local", opset_import: ["" : 17]>
    Twice (p, m) => (r) { q = MatMul (p, m)  r = MatMul (q, m) }"""
    model, path = onnx.parser.parse_model(text), tmp_path / "m.onnx"
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS["w"], "w"))
    onnx.save(model, path)
    assert narrowgauge.inspect(path).totals.multiply_accumulates == 4 * DENSE
    assert calibrated(path, DATA, search=False, exclude="two").integer_share == pytest.approx(1 / 2)


def test_shapes_pass_through_fused_attention(tmp_path):
    operators, work = HEAVY["Attention"]
    path = beside_a_dense_layer(tmp_path, f"a{operators[1:]}  z = MatMul (a, v)")
    totals = narrowgauge.inspect(path, shape=f"1,{T},{W}").totals
    assert totals.multiply_accumulates == 2 * DENSE + work


def test_a_tensor_iterator_counts_each_step(tmp_path):
    path = write_ir(tmp_path / "m.xml", beside_a_dense_layer(tmp_path, HEAVY["Scan"][0]))
    assert narrowgauge.inspect(path, shape=f"1,{T},{W}").totals.multiply_accumulates == 2 * DENSE
    result = narrowgauge.calibrate(path, DATA, output_dir=tmp_path, search=False, threads=1)
    assert [e.work_share for e in result.layers if e.has_weights] == pytest.approx([1 / 2] * 2)


def test_a_tflite_loop_counts_each_trip(tmp_path):
    b = TfliteBuilder()

    def dense(data):
        result, weights = b.tensor("product", [1, W]), b.tensor("w", [W, W], data=WEIGHTS["w"])
        b.operator(
            "FULLY_CONNECTED", [data, weights, -1], [result], b.schema.FullyConnectedOptionsT()
        )
        return result

    def carried(prefix=""):
        return [b.tensor(f"{prefix}step", [], "INT32"), b.tensor(f"{prefix}value", [1, W])]

    x, ends = b.tensor("x", [1, W]), carried()
    start = [b.tensor("zero", [], "INT32", 0), dense(x)]
    b.operator("WHILE", start, ends, b.schema.WhileOptionsT(1, 2))
    b.ends([x], ends[1:])
    b.subgraph()
    given, go_on = carried(), b.tensor("go_on", [], "BOOL")
    b.operator("LESS", [given[0], b.tensor("three", [], "INT32", 3)], [go_on])
    b.ends(given, [go_on])
    b.subgraph()
    given, after = carried(), b.tensor("after", [], "INT32")
    b.operator("ADD", [given[0], b.tensor("one", [], "INT32", 1)], [after], b.schema.AddOptionsT())
    b.ends(given, [after, dense(given[1])])
    path = b.write(tmp_path / "m.tflite")
    assert narrowgauge.inspect(path).totals.multiply_accumulates == 4 * W * W
    result = narrowgauge.calibrate(path, DATA[0], output_dir=tmp_path, search=False, threads=1)
    assert [e.work_share for e in result.layers if e.has_weights] == pytest.approx([1 / 4, 3 / 4])


def test_a_model_for_tensorrt_is_counted_as_planned(tmp_path):
    result = calibrated(write(tmp_path), normal(8, 16, 8, 8), search=False, platform="tensorrt")
    assert "100.0% of the multiply-accumulates, as planned" in shown(result)


def test_openvino_counts_a_product_that_it_renames_and_not_one_that_it_unpacks(
    tmp_path, monkeypatch
):
    needs.module("openvino")
    text = "net (float16[1, 16] x) => (float16[1, 16] y) { y = MatMul (x, w) }"
    path = write(tmp_path, text, {"w": WEIGHTS["w"].astype(np.float16)})
    options = {"output": tmp_path / "out.xml", "search": False, "threads": 1}
    (layer,) = [e for e in narrowgauge.calibrate(path, DATA[0], **options).layers if e.work_share]
    assert layer.executed == "int8"
    monkeypatch.setitem(openvino_platform.CPU.schemes, "latency", (EIGHT_BITS,))
    assert narrowgauge.calibrate(path, DATA[0], **options).integer_share == 0
