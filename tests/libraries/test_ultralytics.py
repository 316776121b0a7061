"""Ultralytics' exports are scored as its own `val` scores them, and what is written loads there."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import narrowgauge
from tests.support import needs

SIZE = 128
HEADS = {
    "detect": ("yolo11n.yaml", "ap", "box"),
    "segment": ("yolo11n-seg.yaml", "mask-ap", "seg"),
    "pose": ("yolo11n-pose.yaml", "keypoint-ap", "pose"),
    "obb": ("yolo11n-obb.yaml", "obb-ap", "box"),
    "end-to-end": ("yolo26n.yaml", "ap", "box"),
}


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        open_image = Image.open
        library = needs.module("ultralytics")
        patch.setattr("ultralytics.data.utils.check_font", lambda font: None)  # it would download
        yield library.YOLO
        Image.open = open_image  # the library replaces it for everyone


def save_images(folder, count, seed):
    folder.mkdir(parents=True)
    for number, colours in enumerate(
        np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3))
    ):
        image = Image.fromarray(colours.astype(np.uint8)).resize((SIZE, SIZE), Image.BICUBIC)
        image.save(folder / f"{number:02}.png")
    return sorted(folder.iterdir())


def lively_checkpoint(yolo, config, images, path):
    """Save a random model that finds a few objects, which a fresh one does not."""
    import torch
    from ultralytics.nn.tasks import yaml_model_load

    torch.manual_seed(0)
    (layers := path.with_name(config)).write_text(
        yaml.safe_dump(yaml_model_load(config) | {"nc": 3})
    )
    model = yolo(layers)
    network = model.model
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.weight.data.fill_(0.3)  # nearly linear, or small errors would grow in each layer
            module.bias.data.fill_(1)
        elif isinstance(module, torch.nn.Conv2d) and "cv3" in name and module.bias is not None:
            module.weight.data -= module.weight.data.mean(dim=1, keepdim=True)
            module.weight.data *= 12
            module.bias.data.fill_(-30 if "cv3.0" in name else -7)  # none on the finest grid
        elif isinstance(module, torch.nn.Conv2d) and "cv2" in name and module.bias is not None:
            steps = torch.arange(module.out_channels) % 16  # boxes that stay within their cells
            module.bias.data = -1.25 * steps if module.out_channels > 4 else torch.full((4,), 0.4)
            module.weight.data *= 0.1
    if model.task == "segment":  # masks that fill most of their boxes, and are not specks
        network.model[-1].proto.cv3.bn.bias.data.fill_(1)
        for branch in network.model[-1].cv4:
            branch[-1].bias.data.fill_(0.03)
    pixels = np.stack([np.asarray(Image.open(image)) for image in images]).transpose(0, 3, 1, 2)
    with torch.no_grad():
        network.train()(torch.from_numpy(pixels / np.float32(255)))
    network.args = {**network.args, "imgsz": SIZE}
    torch.save({"model": network.eval(), "train_args": {"imgsz": SIZE, "task": model.task}}, path)
    return path


def label_by_predictions(model, images, task):
    """Label the images with the model's surest objects, moved a little.

    Those at the edge are left out: `val` matches boxes before it clips them, and COCO after.
    """
    rng, results = np.random.default_rng(0), model(images[0].parent, conf=0.001)
    objects = [found.obb if task == "obb" else found.boxes for found in results]
    least = np.sort(np.concatenate([each.conf for each in objects]))[-200:][0]
    for image, found, boxes in zip(images, results, objects, strict=True):
        corners, lines = boxes.xyxy.numpy(), []
        is_inside = (corners.min(axis=1) > 1) & (corners.max(axis=1) < SIZE - 1)
        for index in np.flatnonzero(is_inside & (boxes.conf.numpy() >= least)):
            kind = boxes.cls[index]
            shape = (boxes.xyxyxyxyn if task == "obb" else boxes.xywhn)[index].numpy()
            shape = found.masks[index].xyn[0] if task == "segment" else shape
            values = np.ravel(shape) + rng.normal(0, 0.006)
            if task == "pose":
                points = found.keypoints.xyn[index].numpy() + rng.normal(0, 0.006, (17, 2))
                values = np.r_[values, np.c_[points, np.ones(17)].ravel()]
            if len(values) > 4 or task != "segment":
                lines.append(" ".join(map(str, [int(kind), *np.clip(values, 0, 1)])))
        file = Path(str(image).replace("images", "labels")).with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(lines))


@pytest.mark.parametrize("head", HEADS)
def test_each_head_is_scored_as_val_scores_it(yolo, tmp_path, monkeypatch, head):
    monkeypatch.chdir(tmp_path)
    config, metric, kind = HEADS[head]
    training = save_images(tmp_path / "images" / "train", 16, seed=0)
    images = save_images(tmp_path / "images" / "val", 24, seed=1)
    model = yolo(lively_checkpoint(yolo, config, images + training, tmp_path / "tiny.pt"))
    exported = model.export(format="onnx", simplify=False)
    label_by_predictions(yolo(exported, task=model.task), images, model.task)
    settings = {"train": "images/train", "val": "images/val", "names": model.names}
    settings |= {"kpt_shape": [17, 3]} if head == "pose" else {}
    (data := tmp_path / "data.yaml").write_text(yaml.safe_dump(settings))

    def by_library(file):
        scores = yolo(file, task=model.task).val(data=data, plots=False, project=tmp_path)
        return 100 * getattr(scores, kind).map

    result = narrowgauge.calibrate(exported, data, search=False)

    assert result.samples.calibration == len(training)
    assert narrowgauge.compare(exported, result.output, data).metrics[0].name == metric
    for file in (exported, result.output):
        assert narrowgauge.evaluate(file, data).metrics[metric] == pytest.approx(
            by_library(file), abs=1
        )
    assert by_library(exported) > 2


def test_a_checkpoint_is_exported_and_an_openvino_folder_comes_back(yolo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = save_images(tmp_path / "images", 16, seed=0)
    checkpoint = lively_checkpoint(yolo, "yolo11n.yaml", images, tmp_path / "tiny.pt")
    (own := tmp_path / "tiny.onnx").write_text("the user's own file")

    as_onnx = narrowgauge.calibrate(checkpoint, images[0].parent, search=False).output
    assert own.read_text() == "the user's own file"
    folder = yolo(checkpoint).export(format="openvino")
    as_ir = narrowgauge.calibrate(folder, images[0].parent, search=False).output.parent

    converted = tmp_path / "converted_openvino_model" / "tiny.xml"
    narrowgauge.calibrate(checkpoint, images[0].parent, search=False, output=converted)

    def confidences(model):
        results = yolo(model, task="detect")(images[0].parent, conf=0.001)
        return sum(float(result.boxes.conf.sum()) for result in results)

    for written in (as_onnx, as_ir, converted.parent):
        assert yolo(written, task="detect").names == yolo(checkpoint).names
        assert confidences(written) == pytest.approx(confidences(checkpoint), rel=0.5)
