"""Open Model Zoo's own configs, unedited."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from narrowgauge import OptionError
from narrowgauge.api.calibrate import calibrate
from narrowgauge.api.evaluate import evaluate
from tests.support import command, resnet18
from tests.support.needs import module, shared
from tests.support.opening import check_config

COUNT = 40


def test_the_supported_configs_pass_and_the_rest_name_what_is_missing():
    configs = sorted(shared("omz/configs").glob("*.yml"))
    passed, classifiers = 0, 0
    for config in configs:
        try:
            check = check_config(config=config, definitions=shared("omz/dataset_definitions.yml"))
        except OptionError as error:
            assert_names_its_lines(str(error))
        else:
            passed += 1
            classifiers += any(each.dataset.startswith("imagenet") for each in check.pipelines)
    assert (len(configs), passed, classifiers) == (170, 76, 32)


def assert_names_its_lines(message):
    assert re.search(r"\.yml:\d+: ", message)
    missing = re.findall(r"(/.+\.yml):(\d+): .*`(.+)` is not supported", message)
    for file, line, name in missing + re.findall(r"(/.+\.yml):(\d+): .*support `(\w+)`", message):
        assert name in Path(file).read_text().splitlines()[int(line) - 1]


def test_check_on_the_command_line():
    check = command.run_json("evaluate", "-c", shared("omz/configs/resnet-50-tf.yml"), "--check")
    assert [each["framework"] for each in check["pipelines"]] == ["openvino"]
    assert [each["framework"] for each in check["foreign_launchers"]] == ["tf"]
    message = command.refusal("evaluate", "-c", shared("omz/configs/yolof.yml"), "--check")
    assert re.search(r"yolof\.yml:\d+: the adapter `yolof` is not supported", message)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return resnet18.write_resnet18(tmp_path_factory.mktemp("zoo") / "resnet-18-pytorch.onnx")


@pytest.fixture(scope="module")
def expected(model):
    """Top-1 and top-5 from Pillow and ONNX Runtime alone, on Accuracy Checker's subset."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    lines, ranks = shared("imagenet/val.txt").read_text().splitlines(), []
    for name, label in map(str.split, np.random.RandomState(666).choice(lines, COUNT, False)):
        image = Image.open(shared("imagenet/images") / name).convert("RGB")
        image = image.resize((256, 256), Image.Resampling.BILINEAR).crop((16, 16, 240, 240))
        pixels = (np.asarray(image) / 255 - resnet18.MEAN) / resnet18.DEVIATION
        (scores,) = session.run(None, {"data": pixels.transpose(2, 0, 1)[None].astype("f")})[0]
        ranks.append(np.sum(scores > scores[int(label)]))
    return {f"accuracy@top{k}": 100 * np.mean(np.array(ranks) < k) for k in (1, 5)}


def flags(count=COUNT):
    config = shared("omz/configs/resnet-18-pytorch.yml")
    definitions = shared("omz/dataset_definitions.yml")
    return "-c", config, "-d", definitions, "-s", shared("imagenet"), "-ss", count


def test_resnet18_on_onnx_runtime_misses_the_reference(model, expected):
    result = command.run_json("evaluate", *flags(), "-m", model.parent, status=1)
    assert result["metrics"] == pytest.approx(expected)
    assert expected["accuracy@top1"] > 50
    (run,) = result["runs"]
    assert run["runtime"] == "onnxruntime"
    assert [(each["reference"], each["met"]) for each in run["references"]] == [
        (69.754, False),
        (89.088, False),
    ]


@pytest.fixture(scope="module")
def ir(model, tmp_path_factory):
    file = tmp_path_factory.mktemp("ir") / "resnet-18-pytorch.xml"
    return resnet18.write_normalizing_ir(module("openvino"), model, file)


def test_resnet18_on_openvino(ir, expected):
    config = shared("omz/configs/resnet-18-pytorch.yml")
    result = evaluate(config=config, models=ir.parent, source=shared("imagenet"), subset_size=COUNT)
    assert result.metrics == pytest.approx(expected)
    assert (result.runs[0].runtime, result.passed) == ("openvino", False)


def test_resnet18_calibrates_under_the_configs_metric(model, tmp_path):
    result = calibrate(
        config=shared("omz/configs/resnet-18-pytorch.yml"),
        models=model.parent,
        source=shared("imagenet"),
        subset_size=15,
        threads=1,
        metric_name="accuracy@top5",
        threshold=20,
        objective="size",
        output_dir=tmp_path,
    )
    assert result.metric == "accuracy@top5"
    assert (tmp_path / "resnet-18-pytorch_i8.onnx").stat().st_size < model.stat().st_size / 3


def test_the_old_tools_command_line_gives_an_i8_ir(ir, tmp_path):
    (tmp_path / "types.txt").write_text("FullyConnected\n")
    result = command.run_json(
        *("calibrate", *flags(15), "-m", ir.parent, "-a", tmp_path, "-o", tmp_path, "-td", "CPU"),
        *("-p", "INT8", "-th", 20, "-mn", "accuracy@top5", "-mt", "accuracy", "-ic", 3, "-cfc"),
        *("-thstep", 2.5, "-thboundary", 95, "--batch_size", 1, "--progress", "print"),
        *("--ignore_layer_types_path", tmp_path / "types.txt", "--objective", "size"),
        *("--threads", 1),
    )
    assert (result["metric"], result["threshold"]) == ("accuracy@top5", 20)
    assert result["output"] == str(tmp_path / "resnet-18-pytorch_i8.xml")
    weights = (tmp_path / "resnet-18-pytorch_i8.bin").stat().st_size
    assert weights < ir.with_suffix(".bin").stat().st_size / 3
    left = [
        each for each in result["layers"] if each["precision"] == "float" and each["has_weights"]
    ]
    assert "MatMul" in [each["type"] for each in left]
