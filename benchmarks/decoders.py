"""Check the SSD, YOLO and DETR decoders against their makers' own code, on real ONNX exports.

The weights are random. Run it where narrowgauge's own dependencies, torchvision, transformers,
ultralytics and yolov5 are installed:

    PYTHONPATH=src python benchmarks/decoders.py [tests/measure/makers_detections.npz]

With a file name, it also stores the outputs and the makers' detections, which the tests read.
"""

import io
import os
import sys
import warnings

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false")

import numpy as np
import torch

from narrowgauge.measure.box_decoders import BOX_DECODERS, SCORE_FLOOR
from narrowgauge.measure.boxes import Detections

SIZE = (64, 96)
CLASSES = 3


def woken(model, features=None):
    """In a fresh network the signal fades to nothing, unless batch norm has seen some data."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    (features or model.train())(torch.rand(16, 3, *SIZE))
    return model.eval()


def exported(model, image, names):
    import onnxruntime

    file = io.BytesIO()
    torch.onnx.export(
        model, (image,), file, input_names=["images"], output_names=names, dynamo=False
    )
    session = onnxruntime.InferenceSession(file.getvalue())
    return dict(zip(names, session.run(names, {"images": image.numpy()}), strict=True))


def ultralytics_model(config, image):
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.nms import non_max_suppression

    model = DetectionModel(config, nc=CLASSES, verbose=False)
    for name, parameter in model.model[-1].named_parameters():
        if "cv3" in name and name.endswith("2.bias"):
            parameter.fill_(-3)
    woken(model).model[-1].export, model.model[-1].format = True, "onnx"
    outputs = exported(model, image, ["output0"])
    raw = torch.tensor(outputs["output0"])
    return outputs, non_max_suppression(raw, SCORE_FLOOR, 0.7, max_time_img=60)[0]


def yolov5_model(image):
    from yolov5.models import yolo
    from yolov5.utils.general import non_max_suppression

    model = woken(yolo.DetectionModel(f"{yolo.FILE.parent}/yolov5n.yaml", nc=CLASSES))
    model.model[-1].export = True
    outputs = exported(model, image, ["output0"])
    return outputs, non_max_suppression(torch.tensor(outputs["output0"]), SCORE_FLOOR, 0.6)[0]


class SsdBeforeSuppression(torch.nn.Module):
    def __init__(self, ssd):
        super().__init__()
        self.ssd = ssd

    def forward(self, image):
        from torchvision.ops import clip_boxes_to_image

        images = self.ssd.transform(image)[0]
        features = list(self.ssd.backbone(images.tensors).values())
        head = self.ssd.head(features)
        anchors = self.ssd.anchor_generator(images, features)[0]
        boxes = self.ssd.box_coder.decode_single(head["bbox_regression"][0], anchors)
        boxes = clip_boxes_to_image(boxes, SIZE) / torch.tensor(SIZE[::-1] * 2)
        return head["cls_logits"].softmax(-1), boxes[None]


def ssd_model(image, whole):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    settings = {"score_thresh": 0.01, "nms_thresh": 0.45, "detections_per_img": 200}
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES, **settings)
    model.transform.fixed_size = SIZE[::-1]
    woken(model, lambda batch: model.head(list(model.backbone(2 * batch - 1).values())))
    own = model(image)[0]
    expected = torch.column_stack([own["boxes"], own["scores"], own["labels"]])
    if whole:
        return exported(model, image, ["boxes", "scores", "labels"]), expected
    return exported(SsdBeforeSuppression(model).eval(), image, ["scores", "boxes"]), expected


class DetrHeads(torch.nn.Module):
    def __init__(self, detr):
        super().__init__()
        self.detr = detr

    def forward(self, image):
        result = self.detr(image)
        return result.logits, result.pred_boxes


def detr_model(image):
    from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

    backbone = ResNetConfig(hidden_sizes=[16] * 4, depths=[1] * 4, out_features=["stage4"])
    small = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 32, "num_queries": 20}
    config = DetrConfig(backbone_config=backbone, num_labels=CLASSES, init_std=0.2, **small)
    model = DetrForObjectDetection(config).eval()
    own = DetrImageProcessor().post_process_object_detection(model(image), 0, [SIZE])[0]
    expected = torch.column_stack([own["boxes"], own["scores"], own["labels"]])
    return exported(DetrHeads(model).eval(), image, ["logits", "pred_boxes"]), expected


CASES = {
    "yolov5.v5n": yolov5_model,
    "yolov8.v8n": lambda image: ultralytics_model("yolov8n.yaml", image),
    "yolov8.11n": lambda image: ultralytics_model("yolo11n.yaml", image),
    "yolov8.26n": lambda image: ultralytics_model("yolo26n.yaml", image),
    "ssd.whole": lambda image: ssd_model(image, whole=True),
    "ssd.before-nms": lambda image: ssd_model(image, whole=False),
    "detr.small": detr_model,
}


def distance(found: Detections, expected) -> float:
    """The largest gap from a box of the maker's to its nearest among ours, in any column."""
    gaps = np.abs(np.column_stack(found)[:, None] - expected[None]).max(axis=2)
    return float(gaps.min(axis=0).max()) if len(expected) == len(found.scores) else np.inf


@torch.no_grad()
def main() -> int:
    warnings.simplefilter("ignore")
    stored, worst = {}, 0.0
    for case, make in CASES.items():
        torch.manual_seed(0)
        outputs, expected = make(torch.rand(1, 3, *SIZE))
        found = BOX_DECODERS[case.split(".")[0]](outputs, SIZE)
        gap = distance(found, expected.numpy())
        shapes = [list(value.shape) for value in outputs.values()]
        print(f"{case:16} {shapes}: {len(found.scores)} of {len(expected)} boxes, gap {gap:.1e}")
        worst = max(worst, gap)
        stored |= {f"{case}/{name}": value for name, value in outputs.items()}
        stored[f"{case}:expected"] = expected.numpy()
    if sys.argv[1:]:
        np.savez_compressed(sys.argv[1], **stored)
    return int(worst > 0.01)


if __name__ == "__main__":
    sys.exit(main())
