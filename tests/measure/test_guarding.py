"""`calibrate` under task metrics, on a small detector whose boxes and scores share one output."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from narrowgauge import calibrate
from narrowgauge.measure.box_decoders import yolov8

SIDE = 256


def write_detector(path):
    """Ends as YOLOv8 does, in one Concat of boxes in pixels and scores from 0 to 1."""
    rng, nodes, constants = np.random.default_rng(0), [], []

    def add(operator, *inputs, **attributes):
        name, names = f"{operator}{len(nodes)}", []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(value, f"constant{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def convolve(source, before, after, size=1, gain=1.4, bias=0.0):
        kernel = rng.normal(0, gain / size / before**0.5, (after, before, size, size))
        kernel -= kernel.mean(axis=(1, 2, 3), keepdims=True)
        biases = np.full(after, bias, np.float32)
        return add("Conv", source, np.float32(kernel), biases, pads=[size // 2] * 4)

    def pool(source, size):
        return add("AveragePool", source, kernel_shape=[size] * 2, strides=[size] * 2)

    x = add("Relu", convolve(add("Relu", convolve(pool("images", 8), 3, 32, 3)), 32, 64, 3))
    levels, anchors = [], []
    for stride in (8, 16, 32):
        head = convolve(x if stride == 8 else pool(x, stride // 8), 64, 7, gain=2.5, bias=-5)
        levels.append(add("Reshape", head, np.array([1, 7, -1])))
        centres = (np.indices((SIDE // stride,) * 2).reshape(2, -1)[::-1] + 0.5) * stride
        anchors.append(np.vstack([centres, np.full_like(centres, 3 * stride)]))
    rows = add("Sigmoid", add("Concat", *levels, axis=2))
    offsets, scores = (add("Slice", rows, *np.array([[a], [b], [1]])) for a, b in ((0, 4), (4, 7)))
    output = add("Concat", add("Add", offsets, np.float32(np.hstack(anchors))), scores, axis=1)
    graph = helper.make_graph(
        nodes,
        "detector",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, 7, 1344])],
        constants,
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def outputs_of(model, images):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": each[None]})[0] for each in images])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    model = write_detector(tmp_path_factory.mktemp("guarding") / "detector.onnx")
    coarse = np.random.default_rng(1).normal(size=(40, 3, SIDE // 8, SIDE // 8))
    images = np.float32(coarse).repeat(8, axis=2).repeat(8, axis=3)
    expected, labels = outputs_of(model, images), []
    for output in expected:
        found = yolov8({"output": output[None]}, (SIDE, SIDE))
        sure = found.take(found.scores > 0.25)
        labels.append({"boxes": sure.corners.clip(0, SIDE), "classes": sure.classes})
    return model, images, labels, expected[:, 4:]


@pytest.mark.parametrize(
    ("labelled", "asked", "guarded"),
    [
        (True, ["ap", "map:4", "relative-error"], {"ap": 10, "map": 4, "relative-error": 10}),
        (False, None, {"box-agreement": 10, "cut-off-agreement": 10}),
    ],
)
def test_the_scores_survive(case, tmp_path, labelled, asked, guarded):
    model, images, labels, expected = case
    result = calibrate(
        model,
        images,
        labels=labels if labelled else None,
        metric=asked,
        threshold=10,
        objective="size",
        output=tmp_path / "int8.onnx",
        threads=1,
    )
    assert {each.name: each.threshold for each in result.metrics} == guarded
    assert all(each.drop <= each.threshold for each in result.metrics)
    assert (tmp_path / "int8.onnx").stat().st_size < 0.6 * model.stat().st_size
    scores, sure = outputs_of(tmp_path / "int8.onnx", images)[:, 4:], expected > 0.25
    assert sure.sum() > 40
    assert np.abs(scores - expected)[sure].mean() < 0.03
