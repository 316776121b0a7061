"""`--allow resize`: the image shrinks inside the model, and its ports stay as they were."""

import json

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.moves.catalogue import restructured
from narrowgauge.passes.resizing import OpenSizes, Resizing
from tests.calibrate.support import COUNTED
from tests.restructuring.support import opened, written
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import TfliteBuilder, write_onnx

HEIGHT, WIDTH = 96, 128
_RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w1": _RANDOM.random((16, 3, 2, 2), np.float32) / 6,
    "w2": _RANDOM.random((32, 16, 1, 1), np.float32) / 8,
    "w3": _RANDOM.random((1, 32, 1, 1), np.float32) / 16,
    "head": _RANDOM.standard_normal((5, 32), np.float32),
}
BODY = """
    a = Conv <strides = [2, 2]> (x, w1)  b = Relu (a)  c = Conv (b, w2)  d = Relu (c)
    heat = Conv (d, w3)  e = GlobalAveragePool (d)  f = Flatten (e)  y = Gemm <transB = 1> (f, head)
"""
CENTRE = "".join(
    f"""sizes{n} = Shape (heat)  count{n} = Gather (sizes{n}, axis{n})
    end{n} = Cast <to = 1> (count{n})  cells{n} = Range (half, end{n}, one)
    pixels{n} = Add (cells{n}, cells{n})  sums{n} = ReduceSum <keepdims = 0> (heat, others{n})
    total{n} = ReduceSum (sums{n}, last)  shares{n} = Div (sums{n}, total{n})
    moments{n} = Mul (shares{n}, pixels{n})  centre{n} = ReduceSum (moments{n}, last)
    """
    for n in (2, 3)
)
SETTINGS = {"half": np.float32(0.5), "one": np.float32(1), "last": np.int64([-1])}
SETTINGS |= {"axis2": np.int64(2), "others2": np.int64([1, 3])}
SETTINGS |= {"axis3": np.int64(3), "others3": np.int64([1, 2])}


def blobs(count, seed, height=HEIGHT, width=WIDTH):
    """Smooth images, which lose little by shrinking; and each one's centre, as x and y."""
    random = np.random.default_rng(seed)
    centres = random.uniform(0.3, 0.7, (count, 2)) * (width, height)
    rows, columns = np.ogrid[0.5:height, 0.5:width]
    spots = [np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 300) for x, y in centres]
    colours = random.uniform(0.2, 1, (count, 3, 1, 1))
    return (np.array(spots)[:, None] * colours).astype(np.float32), centres


def as_onnx(folder):
    ports = f"(float[N, 3, {HEIGHT}, {WIDTH}] x) => (float[N, 5] y, float[N, 1, 48, 64] heat)"
    return write_onnx(folder / "model.onnx", f"net {ports} {{ {BODY} }}", WEIGHTS)


def as_tflite(folder, **open_sizes):
    b = TfliteBuilder()

    def layer(type, name, shape, *inputs, options):
        b.operator(type, list(inputs), [result := b.tensor(name, shape)], options)
        return result

    def convolution(name, source, weights, stride=1, relu=1):
        kernel = WEIGHTS[weights].transpose(0, 2, 3, 1)
        filters = b.tensor(weights, kernel.shape, data=kernel)
        bias = b.tensor(f"{weights}/bias", [len(kernel)], data=np.zeros(len(kernel)))
        options = b.schema.Conv2DOptionsT(1, stride, stride, relu)
        shape = (1, 48, 64, len(kernel))
        return layer("CONV_2D", name, shape, source, filters, bias, options=options)

    x = b.tensor("x", (1, HEIGHT, WIDTH, 3), **open_sizes)
    d = convolution("d", convolution("b", x, "w1", stride=2), "w2")
    heat, axes = convolution("heat", d, "w3", relu=0), b.tensor("axes", [2], "INT32", [1, 2])
    f = layer("MEAN", "f", (1, 32), d, axes, options=b.schema.ReducerOptionsT())
    head, options = (
        b.tensor("head", (5, 32), data=WEIGHTS["head"]),
        b.schema.FullyConnectedOptionsT(),
    )
    b.ends([x], [layer("FULLY_CONNECTED", "y", (1, 5), f, head, -1, options=options), heat])
    return b.write(folder / "model.tflite")


def shrunk(model, images, suffix):
    if suffix == ".xml":
        needs.module("openvino")
    options = COUNTED | {"metric": "relative-error", "threshold": 8, "allow": "resize"}
    return narrowgauge.calibrate(model, images, output=model.with_name(f"out{suffix}"), **options)


@pytest.mark.parametrize("suffix", [".onnx", ".xml", ".tflite"])
def test_scores_and_maps_keep_their_shapes_and_the_plan_replays_it(tmp_path, suffix):
    is_tflite = suffix == ".tflite"
    model = (as_tflite if is_tflite else as_onnx)(tmp_path)
    images = blobs(121, seed=1)[0].transpose((0, 2, 3, 1) if is_tflite else (0, 1, 2, 3))
    result = shrunk(model, images[1:], suffix)
    assert result.moves["resize"].startswith("image shrunk from 96×128 to ")
    expected, found = (run_bare(each, {"x": images[:1]}) for each in (model, result.output))
    for name, values in expected.items():
        assert found[name].shape == values.shape
        assert np.linalg.norm(found[name] - values) < 0.1 * np.linalg.norm(values)
    again = narrowgauge.apply(model, result.plan, tmp_path / f"again{suffix}")
    assert again.output.read_bytes() == result.output.read_bytes()


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_coordinates_come_back_in_the_pixels_of_an_image_of_any_size(tmp_path, suffix):
    box = "box = Concat <axis = 1> (centre3, centre2, y)"
    text = f"net (float[N, 3, H, W] x) => (float[N, 7] box) {{ {BODY} {CENTRE} {box} }}"
    model = write_onnx(tmp_path / "model.onnx", text, WEIGHTS | SETTINGS)
    result = shrunk(model, blobs(120, seed=1)[0], suffix)
    assert "resize" in result.moves
    for size in ((HEIGHT, WIDTH), (192, 160)):
        images, centres = blobs(3, 2, *size)
        found = run_bare(result.output, {"x": images})["box"]
        np.testing.assert_allclose(found[:, :2], centres, atol=2)


def test_a_network_that_takes_one_size_is_left_at_it(tmp_path):
    body = "a = Conv <strides = [8, 8]> (x, w1)  f = Flatten (a)  y = Gemm <transB = 1> (f, dense)"
    text = f"net (float[N, 3, {HEIGHT}, {WIDTH}] x) => (float[N, 5] y) {{ {body} }}"
    model = write_onnx(tmp_path / "model.onnx", text, {"w1": WEIGHTS["w1"], "dense": (5, 3072)})
    result = shrunk(model, blobs(120, seed=1)[0], ".onnx")
    assert "resize" not in result.moves
    assert any("--allow resize found no place" in each for each in result.notes)


def u_net(stride):
    """Return a body whose branches meet only where the stride divides both sides."""
    return f"""a = Conv (x, w0)  low = AveragePool <kernel_shape = [{stride}, {stride}],
        strides = [{stride}, {stride}]> (a)  up = Resize (low, , factors{stride})
        both = Concat <axis = 1> (a, up)  d = Relu (both)"""


PICKY = {
    # Its window has no padding, so it needs 9 pixels, and its map is no share of the image.
    "unpadded": (
        "a = Conv (x, wide)  d = Conv <strides = [2, 2]> (a, w3x3)",
        "H, W",
        [(9, 9), (24, 24), (24, 128), (95, 128), (128, 96), (131, 177), (192, 256)],
    ),
    "stride 32": (u_net(32), "H, W", [(32, 32), (64, 160), (160, 224), (224, 288)]),
    "one open side": (u_net(8), f"{HEIGHT}, W", [(HEIGHT, 8), (HEIGHT, 104), (HEIGHT, 200)]),
}


def picky_model(folder, body, sides):
    random = np.random.default_rng(0)
    shapes = {"w0": (16, 3, 1, 1), "wide": (16, 3, 7, 7), "w3x3": (32, 16, 3, 3)}
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {f"factors{n}": np.float32([1, 1, n, n]) for n in (8, 24, 32)}
    text = f"""net (float[N, 3, {sides}] x) => (float[N, 32] y, float[N, 32, R, C] heat) {{
        {body}  heat = Neg (d)  e = GlobalAveragePool (d)  y = Flatten (e) }}"""
    return write_onnx(folder / "model.onnx", text, weights)


def flat_images(count, height, width):
    colours = np.random.default_rng(0).uniform(-1, 1, (count, 3, 1, 1))
    return np.broadcast_to(colours, (count, 3, height, width)).astype(np.float32)


def assert_runs_like_float(model, written, sizes):
    for size in sizes:
        image = {"x": flat_images(1, *size)}
        expected, found = (run_bare(path, image) for path in (model, written))
        for name, values in expected.items():
            assert found[name].shape == values.shape, size
            assert np.linalg.norm(found[name] - values) < 0.1 * np.linalg.norm(values), size


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize("kind", PICKY)
def test_open_sizes_run_wherever_the_float_model_does(tmp_path, kind, suffix):
    body, sides, sizes = PICKY[kind]
    model = picky_model(tmp_path, body, sides)
    result = shrunk(model, flat_images(60, HEIGHT, WIDTH), suffix)
    assert "resize" in result.moves
    assert json.loads(result.plan.read_text())["format_version"] == 3
    assert_runs_like_float(model, result.output, [(HEIGHT, WIDTH), *sizes])
    again = narrowgauge.apply(model, result.plan, tmp_path / f"again{suffix}")
    assert again.output.read_bytes() == result.output.read_bytes()


def test_a_stride_that_is_no_power_of_two_is_kept(tmp_path):
    model = picky_model(tmp_path, u_net(24), "H, W")
    result = shrunk(model, flat_images(60, 192, 192), ".onnx")
    assert result.moves["resize"].endswith("96×96")
    assert_runs_like_float(model, result.output, [(24, 24), (144, 168), (264, 312), (408, 408)])


def test_no_image_shrinks_further_than_was_checked(tmp_path):
    text = """net (float[1, 3, H, W] x) => (int64[4] sizes) { a = Relu (x)  sizes = Shape (a) }"""
    rule = OpenSizes(steps=(32, 64))
    resizing = Resizing(input="x", axes=(2, 3), seen=(96, 128), size=(64, 64), open_sizes=rule)
    source = opened(write_onnx(tmp_path / "model.onnx", text, {}), ".onnx")
    path = written(restructured(source, {"resizing": resizing}), tmp_path, ".onnx")
    expected = {
        (96, 128): (64, 64),
        (192, 256): (128, 128),
        (200, 300): (136, 172),
        (1, 1): (1, 1),
        (64, 64): (64, 64),
        (24, 1000): (24, 1000),
        (95, 128): (95, 128),
    }
    found = {size: run_bare(path, {"x": flat_images(1, *size)})["sizes"] for size in expected}
    assert {size: tuple(shape[2:]) for size, shape in found.items()} == expected


def test_a_tflite_model_with_open_sizes_is_not_resized(tmp_path):
    model = as_tflite(tmp_path, shapeSignature=[1, -1, -1, 3])
    result = shrunk(model, blobs(60, seed=1)[0].transpose(0, 2, 3, 1), ".tflite")
    assert "resize" not in result.moves
    assert any("has no fixed size" in note for note in result.notes)
