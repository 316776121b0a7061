"""A probe logs every step of a loop, and never copies the whole log at each step."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.quantize.subgraphs import END_OF_SHAPE, NO_ENTRY, OPEN_SUBGRAPHS, entries
from tests.conformance.onnx_models import CELL, A
from tests.conformance.tflite_models import ROW, Built, constant, dense, operator
from tests.support import needs
from tests.support.bare_runtimes import interpreter, run_bare
from tests.support.counting import lines_run, superlinear_lines
from tests.support.tiny_models import write_ir, write_onnx

X = np.random.default_rng(0).standard_normal(ROW, np.float32)
STEP = "p = MatMul (h, a)  t = Tanh (p)  new = Add (t, x)"


def onnx_loop(folder, steps, rows="Identity (h)", limit=None, batch=1):
    """Write a Loop that also multiplies `rows`. With `limit` as its trips, its own test ends it."""
    going_on = "Less (at, last)" if limit else "Identity (go)"
    text = f"""net (float[1, 64] x) => (float[1, 64] y, float[n] sums) {{
        y, sums = Loop (trips, yes, x) <body = step (int64 at, bool go, float[1, 64] h)
            => (bool on, float[1, 64] new, float sum) {{
            on = {going_on}  {STEP}
            phase = Mod (at, three)  count = Add (phase, ones)
            repeats = Concat <axis = 0> (count, ones)
            rows = {rows}  q = MatMul (rows, narrow)  sum = ReduceSum <keepdims = 0> (q) }}> }}"""
    settings = {
        "trips": np.array(limit or steps),
        "last": np.array(steps - 1),
        "yes": np.array(True),
    }
    settings |= {"three": np.array(3), "ones": np.array([1])}
    text = text.replace("[1, 64]", f"[{batch}, 64]")
    return write_onnx(folder / "float.onnx", text, {"a": A, "narrow": A[:, :32], **settings})


def onnx_scan(folder, steps):
    text = f"""net (float[1, 64] x) => (float[1, 64] y, float[n, 1, 64] bent) {{
        y, same, bent = Scan (x, x, ticks) <num_scan_inputs = 1,
            body = step (float[1, 64] h, float[1, 64] given, float[1] tick)
            => (float[1, 64] new, float[1, 64] kept, float[1, 64] t) {{
            kept = Add (given, tick)  {STEP.replace("x", "given")} }}> }}"""
    return write_onnx(folder / "float.onnx", text, {"a": A, "ticks": np.zeros((steps, 1), "f")})


def onnx_nested(folder, steps):
    """Write a Loop of one trip around the Loop that takes the steps."""
    text = f"""net (float[1, 64] x) => (float[1, 64] y) {{
        y = Loop (one, yes, x) <body = outer (int64 i, bool c, float[1, 64] start)
            => (bool c2, float[1, 64] last) {{ c2 = Identity (c)
            last = Loop (trips, yes, start) <body = inner (int64 at, bool go, float[1, 64] h)
                => (bool on, float[1, 64] new) {{ on = Identity (go)  {STEP} }}> }}> }}"""
    settings = {"one": np.array(1), "trips": np.array(steps), "yes": np.array(True)}
    return write_onnx(folder / "float.onnx", text, {"a": A, **settings})


def ir_sliced_loop(folder, steps):
    """Write a Loop that goes through an input row by row, as TensorFlow's converted ones do."""
    openvino, ops = needs.module("openvino"), needs.module("openvino.opset13")
    x, h, row = (ops.parameter(ROW, np.float32, name=name) for name in ("x", "h", "row"))
    new = ops.result(ops.add(ops.tanh(ops.matmul(h, A, False, False)), row))
    loop = ops.loop(ops.constant(np.int64(steps)), ops.constant(np.array(True)))
    loop.set_function(openvino.Model([ops.result(ops.constant(np.array(True))), new], [h, row]))
    loop.set_special_body_ports([-1, 0])
    loop.set_merged_input(h, x.output(0), new.output(0))
    loop.set_sliced_input(row, ops.tile(x, np.int64([steps, 1])).output(0), 0, 1, 1, -1, 0)
    y = loop.get_iter_value(new.output(0), -1)
    x.output(0).set_names({"x"})
    y.set_names({"y"})
    return write_ir(folder / "float.xml", openvino.Model([y], [x]))


def add_while(b, steps, start, given, step):
    """Add a WHILE that applies `step` to its state, and return the last state."""
    outer, first = b.current, len(b.model.subgraphs)

    def subgraph_with_state():
        b.subgraph()
        return b.tensor("at", [], "INT32"), b.tensor("h", ROW), b.tensor("given", ROW)

    state = subgraph_with_state()
    goes_on = operator(b, "LESS", [state[0], constant(b, np.int32(steps))], "go", (), of="BOOL")
    b.ends(list(state), [goes_on])
    at, h, same = subgraph_with_state()
    adding = b.schema.AddOptionsT()
    after = operator(b, "ADD", [at, constant(b, np.int32(1))], "after", (), adding, "INT32")
    new = step(b, h, same)
    b.ends([at, h, same], [after, new, same])
    b.current = outer
    results = [b.tensor("count", [], "INT32"), b.tensor("y", ROW), b.tensor("same", ROW)]
    options = b.schema.WhileOptionsT(first, first + 1)
    b.operator("WHILE", [constant(b, np.int32(0)), start, given], results, options)
    return results[1]


def tflite_step(b, h, given):
    bent = operator(b, "TANH", [dense(b, h, A.T, "p")], "t")
    return operator(b, "ADD", [bent, given], "new", ROW, b.schema.AddOptionsT())


def tflite_while(folder, steps):
    return Built(lambda b, x: add_while(b, steps, x, x, tflite_step)).write(folder)


def tflite_nested(folder, steps):
    def inner(b, h, given):
        return add_while(b, steps, h, given, tflite_step)

    return Built(lambda b, x: add_while(b, 1, x, x, inner)).write(folder)


def ragged(folder, steps):
    return onnx_loop(folder, steps, rows="Tile (h, repeats)")


def ended_by_its_test(folder, steps):
    return onnx_loop(folder, steps, limit=2**63 - 1)


def ended_before_its_limit(folder, steps):
    return onnx_loop(folder, steps, limit=10**9)


def open_batch(folder, steps):
    return onnx_loop(folder, steps, batch="N")


FROM_ONNX = (onnx_loop, open_batch, ragged, ended_by_its_test, ended_before_its_limit)
FROM_ONNX += (onnx_nested, onnx_scan)
WRITERS = {
    "onnx": FROM_ONNX,
    "openvino": (*FROM_ONNX, ir_sliced_loop),
    "tflite": (tflite_while, tflite_nested),
}
CASES = {
    f"{format}:{write.__name__}": (format, write) for format in WRITERS for write in WRITERS[format]
}
SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "tflite": ".tflite"}


def probe_of(case, folder, steps):
    """Write a probe of the smallest product's input, and return its path and its port."""
    format, write = CASES[case]
    needs.module({"onnx": "onnxruntime", "tflite": "ai_edge_litert"}.get(format, format))
    source = open_source(write(folder, steps), None, format, [OPEN_SUBGRAPHS])
    products = [layer for layer in source.network.layers if layer.weights]
    (tensor,) = min(products, key=lambda layer: layer.weights.size).inputs
    path = folder / f"probe{SUFFIXES[format]}"
    return path, source.write_probe([tensor], path)[tensor]


def logged(case, folder, steps):
    path, port = probe_of(case, folder, steps)
    return list(entries(run_bare(path, {"x": X})[port]))


def states(steps):
    """Yield the state that each step of the loops above starts from."""
    state = X
    for _ in range(steps):
        yield state
        state = np.tanh(state @ A) + X


@pytest.mark.parametrize("steps", [1, 75])
@pytest.mark.parametrize("case", CASES)
def test_every_step_is_logged_once_and_in_order(tmp_path, case, steps):
    values = logged(case, tmp_path, steps)
    assert len(values) == steps
    for step, (value, state) in enumerate(zip(values, states(steps), strict=True)):
        rows = step % 3 + 1 if case.endswith("ragged") else 1
        assert value.shape == (rows, 64)
        np.testing.assert_allclose(value, np.repeat(state, rows, axis=0), atol=1e-3)


@pytest.mark.parametrize(
    "case", ["onnx:onnx_nested", "tflite:tflite_while", "tflite:tflite_nested"]
)
def test_a_loop_that_takes_no_step_logs_nothing(tmp_path, case):
    assert logged(case, tmp_path, 0) == []


def test_padding_between_entries_is_skipped():
    entry = [2, END_OF_SHAPE, NO_ENTRY, 5]  # a value may equal a mark
    log = np.float32([NO_ENTRY, *entry, *[NO_ENTRY] * 10_000, *entry, NO_ENTRY])
    assert [value.tolist() for value in entries(log)] == [[NO_ENTRY, 5]] * 2


def test_an_onnx_loop_copies_each_value_only_a_few_times(tmp_path):
    runtime = needs.module("onnxruntime")

    def bytes_made(steps):
        options = runtime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = runtime.InferenceSession(probe_of("onnx:ragged", tmp_path, steps)[0], options)
        session.run(None, {"x": X})
        events = json.loads(Path(session.end_profiling()).read_text())
        return sum(int(event.get("args", {}).get("output_size", 0)) for event in events)

    assert bytes_made(512) < 6 * bytes_made(128)


def test_an_ir_loop_carries_no_log(tmp_path):
    path, _ = probe_of("openvino:ragged", tmp_path, 8)
    loops = ElementTree.parse(path).findall("layers/layer[@type='Loop']")
    shapes = {
        loop.find(f"body/layers/layer[@id='{edge.get('to-layer')}']/data").get("shape")
        for loop in loops
        for edge in loop.iterfind("back_edges/edge")
    }
    assert shapes == {"1,64", "1"}  # the model's state, and the counts of steps and of elements


def test_a_tflite_step_appends_to_the_log_of_one_short_round(tmp_path):
    path, port = probe_of("tflite:tflite_while", tmp_path, 200)
    model = interpreter(path, experimental_preserve_all_tensors=True)
    model.allocate_tensors()
    model.set_tensor(model.get_input_details()[0]["index"], X)
    model.invoke()
    graph = narrowgauge.load(path)
    (step,) = (s for s in graph.subgraphs if "TANH" in {op.type for op in s.operators})
    carried = model.get_tensor_details(step.index)[step.outputs[-1]]
    assert 64 < carried["shape"][0] < 10 * 64
    assert len(list(entries(run_bare(path, {"x": X})[port]))) == 200


def test_a_long_stream_is_observed_in_linear_time(tmp_path):
    model = CELL.write(tmp_path)

    def lines_at(steps):
        stream = np.random.default_rng(0).standard_normal((1, steps, 64), np.float32)
        options = {"search": False, "stream": True, "threads": 1, "run_dir": "none"}
        options["output"] = tmp_path / f"{steps}.onnx"
        return lines_run(lambda: narrowgauge.calibrate(model, stream, **options))

    short, long = lines_at(300), lines_at(1200)
    assert sum(long.values()) > 2 * sum(short.values())
    assert superlinear_lines(short, long, growth=4, fewest=1200) == {}
