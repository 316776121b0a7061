"""`calibrate` on TFLite, as its users call it."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError, OptionError
from tests.support import command
from tests.support.tiny_models import TfliteBuilder, write_onnx, write_tflite_loop
from tests.tflite.cases import CASES, STEP, Case, Input, images, weights, write_classifier
from tests.tflite.devices import (
    after_vela,
    as_circle,
    assert_close,
    first_of,
    interpreter,
    on_litert,
    on_micro,
    on_onert,
    quantized,
)

IMAGE = first_of(images())


@pytest.fixture
def model(tmp_path):
    return write_classifier(tmp_path / "float.tflite")


def types_in(path):
    return [each.type for each in narrowgauge.load(path).operators]


@pytest.mark.parametrize("platform", ["host", "arm64", "x86-avx2", "tflite-micro"])
@pytest.mark.parametrize("io_type", ["float", "int8", "uint8"])
def test_ports_have_the_type_asked_for_and_keep_their_names(model, io_type, platform):
    result = quantized(model, images(), io_type=io_type, platform=platform)
    written = interpreter(result.output)
    ports = [*written.get_input_details(), *written.get_output_details()]
    assert [each["name"] for each in ports] == ["x", "y"]
    assert {np.dtype(each["dtype"]).name.removesuffix("32") for each in ports} == {io_type}
    reported = [(p.scale, p.zero_point) for p in (*result.integer_inputs, *result.integer_outputs)]
    assert reported == [each["quantization"] for each in ports if io_type != "float"]
    assert result.integer_share == pytest.approx(1)
    assert_close(on_litert(result.output, IMAGE), on_litert(model, IMAGE))
    if platform == "tflite-micro":
        assert_close(on_micro(result, IMAGE), on_litert(model, IMAGE))


def test_a_microcontrollers_verdict_is_on_the_outputs_that_it_gives(tmp_path):
    """Rounding twice, as its convolutions do, changes a few values of so small a sum."""
    operands = Input((1, 16, 16, 1)), weights(16, 1, 2, 1), weights(16)
    case, scored = Case("CONV_2D", operands, ((1, 16, 16, 16),), "Conv2D", STEP), []

    def noting(outputs, _):
        scored.append(np.ravel(outputs["y0"]))
        return True

    model, samples = case.write(tmp_path / "float.tflite"), case.samples(30)
    result = quantized(model, samples, search=True, platform="tflite-micro", metric=noting)
    on_device = [on_micro(result, [each])[0].ravel() for each in samples["x0"]]
    matched = [any(np.allclose(each, e, atol=1e-5) for e in scored) for each in on_device]
    assert sum(matched) >= result.samples.holdout > 0


def test_uint8_ports_stay_on_the_npu(model):
    result = quantized(model, images(), platform="ethos-u", io_type="uint8")
    assert after_vela(result.output) == ["ethos-u"]


def test_integer_ports_hold_around_layers_in_float(model):
    result = quantized(model, images(), io_type="uint8", exclude="first,y")
    assert types_in(result.output)[0] == "DEQUANTIZE"
    assert types_in(result.output)[-1] == "QUANTIZE"
    assert_close(on_litert(result.output, IMAGE), on_litert(model, IMAGE))


def test_the_search_puts_integer_ports_around_a_mixed_model(tmp_path):
    b = TfliteBuilder()
    x, a, bent, y = (b.tensor(name, (1, 16)) for name in ("x", "a", "bent", "y"))
    # One channel a thousand times the others' ruins any 8-bit tensor between the two layers.
    spike = np.float32([1000] + [1] * 15)
    for data, values, result in ((x, np.diag(spike), a), (bent, np.diag(1 / spike), y)):
        weights = b.tensor(f"w{result}", (16, 16), data=values)
        b.operator(
            "FULLY_CONNECTED", [data, weights, -1], [result], b.schema.FullyConnectedOptionsT()
        )
        if result == a:
            b.operator("ABS", [a], [bent])
    b.ends([x], [y])
    model = b.write(tmp_path / "float.tflite")
    rows = np.random.default_rng(0).uniform(0, 1, (200, 1, 16)).astype(np.float32)
    options = {"io_type": "uint8", "platform": "arm64", "metric": "relative-error"}
    result = quantized(model, {"x": rows}, search=True, **options)
    assert result.verdict == "met"
    assert [each.type for each in (*result.integer_inputs, *result.integer_outputs)] == [
        "uint8"
    ] * 2
    assert result.integer_share < 1
    assert_close(on_litert(result.output, [rows[0]]), on_litert(model, [rows[0]]))


def test_an_output_that_is_cast_from_integers_gets_its_integer_port(tmp_path):
    b = TfliteBuilder()
    x, best, y = b.tensor("x", (1, 4)), b.tensor("best", (1,), "INT32"), b.tensor("y", (1,))
    scores, swap = b.tensor("scores", (1, 4)), b.tensor("w", (4, 4), data=np.eye(4)[::-1])
    b.operator("FULLY_CONNECTED", [x, swap, -1], [scores], b.schema.FullyConnectedOptionsT())
    axis, options = (
        b.tensor("axis", (), "INT32", 1),
        b.schema.ArgMaxOptionsT(b.schema.TensorType.INT32),
    )
    b.operator("ARG_MAX", [scores, axis], [best], options)
    b.operator("CAST", [best], [y])
    b.ends([x], [y])
    rows = np.eye(4, dtype=np.float32)[:, None]
    result = quantized(b.write(tmp_path / "float.tflite"), {"x": rows}, io_type="uint8")
    assert [round(float(on_litert(result.output, [row])[0][0])) for row in rows] == [3, 2, 1, 0]


def test_an_excluded_layer_keeps_its_float16_weights(tmp_path):
    model = write_classifier(tmp_path / "half.tflite", half=True)
    result = quantized(model, images(), exclude="second")
    tensors = narrowgauge.load(result.output).main.tensors
    assert {each.tensor_name for each in tensors if each.type_name == "FLOAT16"} == {"w216", "b216"}
    executed = {each.name: each.executed for each in result.layers if each.has_weights}
    assert executed == {"first": "int8", "second": "float32", "logits": "int8"}
    assert_close(on_litert(result.output, IMAGE), on_litert(model, IMAGE))


def test_float16_weights_reach_a_microcontroller_as_integers(tmp_path):
    model = write_classifier(tmp_path / "half.tflite", half=True)
    result = quantized(model, images(), platform="ethos-u")
    assert_close(on_micro(result, IMAGE), on_litert(model, IMAGE))


@pytest.mark.parametrize(
    "options", [{}, {"io_type": "uint8"}, {"platform": "ethos-u"}, {"objective": "size"}]
)
def test_apply_writes_the_same_bytes(model, options, tmp_path):
    result = quantized(model, images(), **options)
    again = narrowgauge.apply(model, result.plan, tmp_path / "again.tflite")
    assert again.output.read_bytes() == result.output.read_bytes()


@pytest.mark.parametrize("objective", ["latency", "size"])
def test_every_start_of_the_search_runs(model, objective, tmp_path):
    result = narrowgauge.calibrate(
        model,
        images(),
        platform="arm64",
        objective=objective,
        threshold=5,
        output=tmp_path / "int8.tflite",
        export_finalists=tmp_path / "finalists",
        progress="none",
    )
    assert result.verdict in ("met", "inconclusive")
    assert len(result.attempts) >= 3
    assert not any(each.failure for each in result.attempts)
    assert result.speedup is None
    assert any("Latency was not measured" in note for note in result.notes)
    assert result.output.read_bytes() == result.finalists[0].read_bytes()
    for finalist in result.finalists:
        assert_close(on_litert(finalist, IMAGE), on_litert(model, IMAGE))
    timed = narrowgauge.benchmark(
        list(result.finalists), benchmark_iterations_count=2, progress="none"
    )
    assert len(timed.models) == len(result.finalists)


@pytest.mark.parametrize("type", ["GATHER", "EMBEDDING_LOOKUP"])
def test_a_table_is_stored_in_8_bits_with_a_scale_for_each_row(type, tmp_path):
    table = weights(64, 16) * np.geomspace(1e-3, 1, 64, dtype=np.float32)[:, None]
    case = CASES[type]
    operands = tuple(table if isinstance(each, np.ndarray) else each for each in case.operands)
    model = case.__class__(type, operands, case.results, case.options).write(tmp_path / "f.tflite")
    result = quantized(model, case.samples(), objective="size")
    assert result.size < 0.6 * result.float_size
    rows = np.array([0, 1, 30, 62, 63], np.int32)
    assert_close(on_litert(result.output, [rows])[0], table[rows], 0.005)


def test_circle_keeps_in_float_what_onert_has_no_kernel_for(model):
    result = quantized(as_circle(model), images())
    layers = {each.name: each for each in result.layers}
    assert layers["second"].precision == "int8"
    assert layers["logits"].reason == "has no int8 kernel in onert"
    assert_close(on_onert(result.output, IMAGE), on_litert(model, IMAGE))


def test_a_loop_survives(tmp_path):
    model = write_tflite_loop(tmp_path / "loop.tflite")
    samples = {"x": np.random.default_rng(0).uniform(-1, 1, (16, 2)).astype(np.float32)}
    result = quantized(model, samples)
    assert {each.type: each.precision for each in result.layers} == {
        "WHILE": "float",
        "ABS": "int8",
    }
    assert_close(on_litert(result.output, first_of(samples)), [np.abs(samples["x"][0] * 8)])


def write_flattening(path):
    """A batch of any size, flattened to a shape that is computed, as Keras exports it."""
    b = TfliteBuilder()
    x = b.tensor("x", (1, 4, 8), shapeSignature=[-1, 4, 8])
    sizes, batch, target = (b.tensor(n, s, "INT32") for n, s in (("s", [3]), ("n", []), ("t", [2])))
    flat, y = (b.tensor(n, (1, w), shapeSignature=[-1, w]) for n, w in (("flat", 32), ("y", 6)))
    zero, one = b.tensor("zero", [1], "INT32", [0]), b.tensor("one", [1], "INT32", [1])
    b.operator("SHAPE", [x], [sizes], b.schema.ShapeOptionsT(2))
    slicing = b.schema.StridedSliceOptionsT(shrinkAxisMask=1)
    b.operator("STRIDED_SLICE", [sizes, zero, one, one], [batch], slicing)
    b.operator(
        "PACK", [batch, b.tensor("width", [], "INT32", 32)], [target], b.schema.PackOptionsT(2)
    )
    b.operator("RESHAPE", [x, target], [flat])
    matrix = b.tensor("w", (6, 32), data=weights(6, 32))
    b.operator("FULLY_CONNECTED", [flat, matrix, -1], [y], b.schema.FullyConnectedOptionsT())
    b.ends([x], [y])
    return b.write(path)


@pytest.mark.parametrize("platform", ["host", "ethos-u"])
def test_an_open_batch_survives(platform, tmp_path):
    model = write_flattening(tmp_path / "float.tflite")
    values = np.random.default_rng(0).uniform(-1, 1, (16, 4, 8)).astype(np.float32)
    written = quantized(model, {"x": values}, platform=platform, io_type="int8").output
    assert "DEQUANTIZE" not in types_in(written)
    resized = interpreter(written)
    resized.resize_tensor_input(resized.get_input_details()[0]["index"], (3, 4, 8), strict=True)
    resized.allocate_tensors()
    resized.invoke()
    assert resized.get_tensor(resized.get_output_details()[0]["index"]).shape == (3, 6)
    if platform == "ethos-u":
        assert after_vela(written) == ["ethos-u"]


@pytest.mark.parametrize(("limit", "word"), [("ram_limit", "RAM"), ("flash_limit", "flash")])
def test_a_limit_is_met_to_the_byte(model, limit, word):
    footprint = quantized(model, images(), platform="tflite-micro").footprint
    needed = footprint.arena_size if word == "RAM" else footprint.flash_size
    fits = quantized(model, images(), "fits", platform="tflite-micro", **{limit: needed})
    assert fits.verdict == "unchecked"
    over = quantized(model, images(), "over", platform="tflite-micro", **{limit: needed - 1})
    assert over.verdict == "missed"
    assert f"{needed:,} bytes of {word}" in over.summary
    assert over.output.name == "over.missed.tflite"
    assert not model.with_name("over.tflite").exists()


def test_the_command_shows_the_footprint_and_fails_over_a_limit(model, tmp_path):
    np.savez(tmp_path / "data.npz", **images())
    flags = ("--platform", "tflite-micro", "--ram-limit", "2K", "--flash-limit", "1 MiB")
    done = command.run("calibrate", model, "--data", "data.npz", *flags, "--verbose", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    for words in ("missed", "(limit 2,048)", "(limit 1,048,576)", "zero point -128", "SOFTMAX"):
        assert words in done.stdout
    assert "Raise --ram-limit" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"io_type": "int16"}, "float, int8 or uint8"),
        ({"platform": "ethos-u", "io_type": "float"}, "cannot convert floats"),
        ({"ram_limit": "64K"}, "for microcontrollers"),
        ({"platform": "tflite-micro", "flash_limit": "plenty"}, "such as 256K"),
        ({"platform": "tflite-micro", "ram_limit": 0}, "such as 256K"),
        ({"platform": "tflite-micro", "exclude": "first"}, "none can be excluded"),
        ({"platform": "tensorrt"}, "not on litert"),
    ],
)
def test_wishes_that_cannot_be_met_are_refused(model, options, words, tmp_path):
    with pytest.raises(OptionError, match=words):
        quantized(model, images(), **options)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("options", [{"io_type": "int8"}, {"platform": "tflite-micro"}])
def test_onnx_is_refused_what_only_tflite_has(options, tmp_path):
    with pytest.raises(OptionError, match=r"TFLite|litert"):
        quantized(write_onnx(tmp_path / "float.onnx"), {}, **options)


def test_a_microcontroller_needs_fixed_sizes_and_a_kernel_for_index_operators(tmp_path):
    b = TfliteBuilder()
    x, y = (b.tensor(name, (1, 1), shapeSignature=[1, -1]) for name in "xy")
    b.operator("ABS", [x], [y])
    b.ends([x], [y])
    with pytest.raises(ModelError, match=r"input x .* open size"):
        quantized(b.write(tmp_path / "open.tflite"), {}, platform="tflite-micro")

    b = TfliteBuilder()
    x, y = b.tensor("x", (1, 4), "INT32"), b.tensor("y", (1,), "INT32")
    b.operator("REDUCE_PROD", [x, b.tensor("axis", [1], "INT32", [1])], [y])
    b.ends([x], [y])
    with pytest.raises(ModelError, match=r"REDUCE_PROD \(y\) has no kernel"):
        quantized(b.write(tmp_path / "product.tflite"), {}, platform="tflite-micro")
