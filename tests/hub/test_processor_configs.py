"""Each preprocessor_config.json gives the pixels of transformers itself, or is refused."""

import json

import numpy as np
import pytest
from PIL import Image

from narrowgauge import DataError
from tests.data.support import noise, port, read_all
from tests.support import needs

SIZES = [(61, 97), (113, 59), (40, 40), (37, 211), (350, 467)]
STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CLASSES = [
    "Bit",
    "Blip",
    "CLIP",
    "ConvNext",
    "Detr",
    "Donut",
    "Mask2Former",
    "Owlv2",
    "Siglip",
    "ViT",
]
EDGES = {"shortest_edge": 64, "longest_edge": 107}
SQUARE = {"height": 70, "width": 70}
# As the Hub's older files are: bare numbers, and many keys left to the class.
WRITTEN = [
    ("Beit", {"size": 48, "crop_size": 40, "do_center_crop": True, "reduce_labels": False}),
    ("CLIP", {"size": 48, "crop_size": 45}),
    ("ConvNext", {"size": 48, "crop_pct": 0.875}),
    ("ConvNext", {"size": 48}),
    ("DeiT", {"size": 48, "crop_size": 41}),
    ("Detr", {"size": 64, "max_size": 107, "format": "coco_detection"}),
    ("Detr", {"size": {"shortest_edge": 37, "longest_edge": 210}}),
    ("DPT", {"size": 48}),
    ("DPT", {"size": SQUARE, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("DPT", {"size": SQUARE, "ensure_multiple_of": 32, "do_pad": False, "size_divisor": None}),
    ("EfficientNet", {"size": 48, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("Levit", {"size": 56, "crop_size": 56}),
    ("Mask2Former", {"size": SQUARE, "size_divisor": 32, "_max_size": 1333, "num_labels": 3}),
    ("Mask2Former", {"size": EDGES}),
    ("MaskFormer", {"size": 64, "max_size": 107, "size_divisibility": 32}),
    ("MobileNetV2", {"size": 48, "crop_size": 40}),
    ("MobileViT", {"size": 48, "crop_size": 40, "do_flip_channels": True, "resample": 2}),
    ("MobileViT", {"size": 48, "crop_size": 40, "do_flip_channel_order": False}),
    ("PoolFormer", {"size": 45, "crop_size": 45, "crop_pct": 0.9}),
    ("PoolFormer", {"size": {"height": 45, "width": 54}, "crop_size": 40}),
    ("Segformer", {"size": 48, "reduce_labels": True}),
    ("ViT", {"size": [32, 48], "do_rescale": False, "do_normalize": False}),
    ("ViT", {"size": 48, "do_resize": False}),
    ("Yolos", {"size": 64, "max_size": 107}),
    ("Yolos", {"size": SQUARE}),
]


def reference(name):
    transformers, wanted = needs.module("transformers"), f"{name}ImageProcessorPil"
    if name in ("Eomt", "Mask2Former", "MaskFormer", "OneFormer"):  # torch is only for their masks
        home = f"transformers.models.{name.lower()}.image_processing_pil_{name.lower()}"
        return getattr(needs.module(home), wanted)
    return getattr(transformers, wanted)


def ours(folder, config, sizes):
    (file := folder / "preprocessor_config.json").write_text(json.dumps(config))
    images = [folder / f"{number}.bmp" for number in range(len(sizes))]
    for image, size in zip(images, sizes, strict=True):
        Image.fromarray(noise(*size)).save(image)
    samples = read_all(images, [port(None, 3, None, None)], preprocess=file)
    return [each.inputs["x"][0] for each in samples]


def assert_same_pixels(folder, config, processor, sizes):
    for size, found in zip(sizes, ours(folder, config, sizes), strict=True):
        expected = processor(Image.fromarray(noise(*size)))["pixel_values"][0]
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-5, err_msg=str(size))


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_as_it_saves_itself_and_with_its_defaults_left_out(tmp_path, name):
    processor = reference(name)()
    saved = json.loads(processor.to_json_string())
    assert_same_pixels(tmp_path, saved, processor, SIZES[:1])
    needed = ("image_processor_type", "size", "crop_size", *STATISTICS)
    bare = {key: saved[key] for key in needed if key in saved}
    assert_same_pixels(tmp_path, bare, processor, SIZES[1:2])


@pytest.mark.parametrize(("name", "settings"), WRITTEN)
def test_other_settings(tmp_path, name, settings):
    config = {"feature_extractor_type": f"{name}FeatureExtractor", **STATISTICS, **settings}
    assert_same_pixels(tmp_path, config, reference(name).from_dict(dict(config)), SIZES)


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("Homemade", {}, "HomemadeImageProcessor is not one of transformers"),
        ("ViT", {"auto_map": {"AutoImageProcessor": "own.Processor"}}, "other code is never run"),
        ("ViT", {"image_std": [1, 0, 1]}, "image_std"),
        ("ViT", {"size": 0}, "Size"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, name, settings, said):
    config = {"image_processor_type": f"{name}ImageProcessor", "size": 32, **STATISTICS, **settings}
    with pytest.raises(DataError, match=f"Cannot follow .*json: .*{said}"):
        ours(tmp_path, config, SIZES[:1])
