import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgauge import OptionError
from narrowgauge.api.extract import extract
from narrowgauge.api.load import load
from tests.support import needs
from tests.support.bare_runtimes import interpreter, run_bare
from tests.support.tiny_models import (
    BRANCHING,
    TfliteBuilder,
    write_ir,
    write_onnx,
    write_tflite_loop,
)


def branching(folder):
    return write_onnx(folder / "m.onnx", BRANCHING, {"w": (2,)})


def shared(name):
    return lambda folder: needs.shared(f"models/{name}")


def as_ir(make, half=False):
    return lambda folder: write_ir(folder / "m.xml", make(folder), half)


MODELS = {
    "onnx": lambda folder: write_onnx(folder / "m.onnx"),
    "onnx-external": lambda folder: write_onnx(folder / "m.onnx", save_as_external_data=True),
    "onnx-if": branching,
    "onnx-detector": shared("FastestDet.onnx"),
    "tflite-while": lambda folder: write_tflite_loop(folder / "m.tflite"),
    "tflite-residual": shared("mlperf-tiny/pretrainedResnet.tflite"),
    "tflite-int8": shared("mlperf-tiny/kws_ref_model.tflite"),
    "tflite-lstm": shared("tflite-micro/trained_lstm_int8.tflite"),
    "tflite-weight-only": shared("tflite-operators/mnist_quantized.tflite"),
    "tflite-composite": shared("tflite-operators/toy_model_with_kv_cache_multi_signature.tflite"),
    "ir": as_ir(lambda folder: write_onnx(folder / "m.onnx"), half=True),
    "ir-if": as_ir(branching),
    "ir-residual": as_ir(shared("mlperf-tiny/pretrainedResnet.tflite")),
}


def inputs_for(graph):
    random, first = np.random.default_rng(0), graph.subgraphs[0]
    tensors = [first.tensors[at] for at in first.inputs]
    return {
        each.tensor_name: np.asarray(random.uniform(0, 9, each.working_shape)).astype(each.dtype)
        for each in tensors
    }


@pytest.mark.parametrize("name", MODELS)
def test_the_halves_of_any_cut_give_the_whole_models_output(tmp_path, name):
    path = MODELS[name](tmp_path)
    graph = load(path)
    inputs, count = inputs_for(graph), len(graph.subgraphs[0].operators)
    whole = run_bare(path, inputs)

    @settings(max_examples=8)
    @given(st.integers(1, count - 1))
    def check(point):
        values = dict(inputs)
        for half in (range(point), range(point, count)):
            part = extract(path, ops=half, output=tmp_path / f"half{path.suffix}").output
            if path.suffix == ".onnx":
                onnx.checker.check_model(part, full_check=True)
            values |= run_bare(part, values)
        for output, expected in whole.items():
            np.testing.assert_allclose(values[output], expected, rtol=1e-4, atol=1e-4)

    check()


@pytest.mark.parametrize("name", ["onnx", "ir"])
def test_between_tensors(tmp_path, name):
    path = MODELS[name](tmp_path)
    first = extract(path, to_tensors="r", output=tmp_path / f"first{path.suffix}")
    second = extract(
        path, from_tensors=["r"], to_tensors=["y"], output=tmp_path / f"s{path.suffix}"
    )
    assert [(each.name, each.shape) for each in second.inputs] == [("r", (None, 8, 6, 10))]
    inputs = {"x": np.ones((3, 4, 12, 10), "f")}
    chained = run_bare(second.output, run_bare(first.output, inputs))
    np.testing.assert_allclose(chained["y"], run_bare(path, inputs)["y"], rtol=1e-4, atol=1e-4)


def test_an_onnx_body_takes_its_captures_and_outer_constants_along(tmp_path):
    path = branching(tmp_path)
    body = extract(path, subgraph=1, output=tmp_path / "body.onnx").output
    onnx.checker.check_model(body, full_check=True)
    weights = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    np.testing.assert_allclose(
        run_bare(body, {"doubled": np.float32([1, 2])})["a"], np.add(weights, [3, 6])
    )


def test_an_ir_body_runs_by_itself(tmp_path):
    path = MODELS["ir-if"](tmp_path)
    body = extract(path, subgraph=2, output=tmp_path / "body.xml")
    (output,) = run_bare(body.output, {body.inputs[0].name: np.float32([1, 2])}).values()
    assert output.tolist() == [-1, -2]


def test_tflite_carries_only_the_bodies_that_it_calls(tmp_path):
    path, output = write_tflite_loop(tmp_path / "m.tflite"), tmp_path / "cut.tflite"
    assert len(load(extract(path, ops=0, output=output).output).subgraphs) == 3
    assert len(load(extract(path, ops=1, output=output).output).subgraphs) == 1
    extract(path, ops="1", subgraph=2, output=output)
    assert run_bare(output, {"value": np.float32([1, 2])})["doubled"].tolist() == [2, 4]


def test_options_versions_quantization_and_custom_operators_survive(tmp_path):
    b = TfliteBuilder()
    s = b.schema
    scales = s.QuantizationParametersT(scale=[0.5, 0.25], zeroPoint=[0, 0], quantizedDimension=3)
    x, a, c, y = (b.tensor(name, [1, 9, 9, 2]) for name in "xacy")
    w = b.tensor("w", [1, 1, 1, 2], "INT8", [3, 4], quantization=scales)
    b.operator("RELU", [x], [a])
    b.operator(
        "DEPTHWISE_CONV_2D", [a, w, -1], [c], s.DepthwiseConv2DOptionsT(0, 1, 1, 1, 3, 2, 4), 6
    )
    raw = list(flexbuffers.Dumps({"limit": 10}))
    b.operator("CUSTOM", [c], [y], custom="Mine", customOptions=raw)
    b.ends([x], [y])
    output = extract(b.write(tmp_path / "m.tflite"), ops="1-2", output=tmp_path / "c.tflite").output
    model = s.ModelT.InitFromPackedBuf(output.read_bytes(), 0)
    depthwise, custom = model.subgraphs[0].operators
    assert vars(depthwise.builtinOptions) == vars(b.current.operators[1].builtinOptions)
    assert [(each.version, each.customCode) for each in model.operatorCodes] == [
        (6, None),
        (1, b"Mine"),
    ]
    assert custom.customOptions.tolist() == raw
    kept = model.subgraphs[0].tensors[depthwise.inputs[1]].quantization
    assert (kept.scale.tolist(), kept.quantizedDimension) == ([0.5, 0.25], 3)


def test_tflite_variables_keep_their_handle_and_first_value(tmp_path):
    b = TfliteBuilder()
    handle_options = b.schema.VarHandleOptionsT("", "state")
    x, handle = b.tensor("x", [2]), b.tensor("handle", [], "RESOURCE")
    state, y = b.tensor("state", [2]), b.tensor("y", [2])
    b.operator("CALL_ONCE", [], [], b.schema.CallOnceOptionsT(1))
    b.operator("VAR_HANDLE", [], [handle], handle_options)
    b.operator("READ_VARIABLE", [handle], [state])
    b.operator("ADD", [x, state], [y], b.schema.AddOptionsT())
    b.ends([x], [y])
    b.subgraph()
    b.operator("VAR_HANDLE", [], [b.tensor("handle", [], "RESOURCE")], handle_options)
    b.operator("ASSIGN_VARIABLE", [0, b.tensor("first", [2], data=[5, 6])], [])
    cut = extract(b.write(tmp_path / "m.tflite"), ops="2-3", output=tmp_path / "c.tflite")
    assert run_bare(cut.output, {"x": np.float32([1, 1])})["y"].tolist() == [6, 7]


def test_block_scales_and_the_signature_survive(tmp_path):
    for name in ("single_fc_bias_sub_channel_weight_only_sym_weight", "two_signatures"):
        path = needs.shared(f"models/tflite-operators/{name}.tflite")
        output = extract(path, subgraph=0, output=tmp_path / "c.tflite", force=True).output
        ((key, ends),) = interpreter(output).get_signature_list().items()
        assert interpreter(path).get_signature_list()[key] == ends
        inputs = inputs_for(load(path))
        np.testing.assert_equal(run_bare(output, inputs), run_bare(path, inputs))


def test_circle_stays_circle(tmp_path):
    circle = needs.module("circle_schema").circle
    path = needs.shared("models/circle/while_000.circle")
    data = extract(path, ops=[0], output=tmp_path / "c.circle").output.read_bytes()
    assert circle.Model.Model.ModelBufferHasIdentifier(data, 0)
    model = circle.Model.ModelT.InitFromPackedBuf(data, 0)
    options = model.subgraphs[0].operators[0].builtinOptions
    assert model.subgraphs[options.bodySubgraphIndex].name == b"WHILE_BODY"


@pytest.mark.parametrize(
    "text",
    ["1-3 5", "1\r\n2\r\n3\r\n5\r\n", "\ufeff1 - 3;5  # the tail\n", "[5, 1, 2, 3, 3]", "1–3\t5"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_list_files(tmp_path, text, encoding):
    (listed := tmp_path / "ops.txt").write_text(text, encoding)
    cut = extract(write_onnx(tmp_path / "m.onnx"), ops=str(listed), output=tmp_path / "c.onnx")
    assert cut.operators == (1, 2, 3, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ops": "3-99999999999"}, "out of range: subgraph 0 has operators 0 to 11"),
        ({"ops": [-1]}, "Operator -1 is out of range"),
        ({"ops": "7-3"}, "runs backwards"),
        ({"ops": "3,x"}, "'x' is not an index"),
        ({"ops": ""}, "No operator is selected"),
        ({"ops": "absent.txt"}, "does not exist"),
        ({"subgraph": 1}, "Subgraph 1 is out of range"),
        ({}, "Say what to cut"),
        ({"ops": 1, "to_tensors": "y"}, "not both"),
        ({"to_tensors": "flatt"}, "Did you mean 'flat'"),
        ({"from_tensors": "flat", "to_tensors": "r"}, "do not depend on 'flat'"),
        ({"from_tensors": "w"}, "is a constant"),
        ({"ops": 1, "output": "c.tflite"}, "End the output's name in .onnx"),
        ({"ops": 1, "output": "m.onnx"}, "also an input"),
    ],
    ids=str,
)
def test_a_bad_request_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = write_onnx(tmp_path / "m.onnx").read_bytes()
    with pytest.raises(OptionError, match=message):
        extract("m.onnx", **{"output": "c.onnx"} | arguments)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_a_cut_never_replaces_the_sources_weights(tmp_path):
    path = MODELS["ir"](tmp_path)
    weights = path.with_suffix(".bin").rename(tmp_path / "cut.bin")
    before = weights.read_bytes()
    with pytest.raises(OptionError, match="also an input"):
        extract(path, ops="0-3", weights=weights, output=tmp_path / "cut.xml")
    assert weights.read_bytes() == before
