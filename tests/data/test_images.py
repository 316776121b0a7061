import json
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

from narrowgauge import DataError, OptionError
from narrowgauge.data import images
from narrowgauge.data.image_files import decode_pillow
from narrowgauge.data.preprocess_spec import parse
from narrowgauge.data.preprocessing import Preprocessing
from tests.data.support import noise, port, read_all, save_images
from tests.measure.helpers import identity_model
from tests.support.opening import open_samples

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def prepared(folder, spec, height, width, **options):
    [sample] = read_all(folder, [port(1, height, width, 3)], preprocess=spec, **options)
    return sample.inputs["x"][0]


def test_imagenet_is_torchvisions_recipe(tmp_path):
    save_images(tmp_path, "a.png", height=300, width=403)
    image = Image.open(tmp_path / "a.png").resize((343, 256), Image.BILINEAR)
    expected = (np.float32(image.crop((60, 16, 284, 240))) / 255 - MEAN) / STD
    np.testing.assert_array_equal(prepared(tmp_path, "imagenet", 224, 224), expected)
    uncut = (np.float32(noise(300, 403)[38:262, 90:314]) / 255 - MEAN) / STD
    np.testing.assert_array_equal(prepared(tmp_path, "imagenet,resize=none", 224, 224), uncut)


@pytest.mark.parametrize("name", ["nearest", "linear", "cubic", "area", "lanczos4"])
def test_opencv_is_matched_exactly(tmp_path, name):
    save_images(tmp_path, "a.jpg", height=41, width=57)
    method = getattr(cv2, f"INTER_{name.upper()}")
    expected = cv2.resize(cv2.imread(str(tmp_path / "a.jpg")), (24, 16), interpolation=method)
    np.testing.assert_array_equal(prepared(tmp_path, f"bgr,opencv,{name}", 16, 24), expected)


@pytest.mark.parametrize("method", Image.Resampling)
def test_pillow_is_matched_exactly(tmp_path, method):
    save_images(tmp_path, "a.jpg", height=41, width=57)
    expected = Image.open(tmp_path / "a.jpg").resize((24, 16), method)
    np.testing.assert_array_equal(prepared(tmp_path, f"raw,{method.name}", 16, 24), expected)


@pytest.mark.parametrize(("spec", "top"), [("letterbox=32,pad=114", 8), ("yolox", 0)])
def test_letterboxed_boxes_and_masks_map_back(tmp_path, spec, top):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[8:16, 20:40] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    [sample] = read_all(tmp_path, [port(1, 3, 32, 32)], preprocess=spec)
    plane, geometry = sample.inputs["x"][0, 0], sample.details["geometry"]
    assert (np.delete(plane, np.s_[top : top + 16], 0) == 114).all()
    rows, columns = np.nonzero(plane > 127)
    seen = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert geometry.boxes_to_original(seen).tolist() == [[20, 8, 40, 16]]
    truth = pixels[..., 0] // 255
    expected = np.where(plane == 114, 255, plane > 127)
    np.testing.assert_array_equal(geometry.mask_to_network(truth), expected)


@pytest.mark.parametrize(
    "spec",
    [
        "Resize=256, Center-Crop=224, scale=1/255, mean=0.1,0.2,0.3",
        "resize:256 crop:224 div=255 mean=[0.1, 0.2, 0.3]",
        "unit+resize(256)+crop(224);mean=(0.1 0.2 0.3)",
    ],
)
def test_other_spellings_mean_the_same(spec):
    expected = parse("resize=256,crop=224,scale=255,mean=0.1:0.2:0.3")
    assert Preprocessing(**parse(spec)) == Preprocessing(**expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("imagnet", "Did you mean imagenet"), ("std=0", "std=0.5"), (None, "need --preprocess")],
)
def test_a_wrong_or_missing_spec_is_refused(tmp_path, spec, message):
    with pytest.raises(OptionError, match=message):
        read_all(save_images(tmp_path, "a.png"), preprocess=spec)


def test_a_processor_config_is_found_above_the_model(tmp_path):
    save_images(tmp_path, "images/a.png")
    config = {"size": {"shortest_edge": 9}, "crop_size": 8, "resample": 3}
    config |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    image = Image.fromarray(noise()).resize((15, 9), Image.BICUBIC).crop((3, 0, 11, 8))
    (tmp_path / "onnx").mkdir()
    model = identity_model(tmp_path / "onnx" / "model.onnx", [1])
    found = prepared(tmp_path / "images", None, 8, 8, model=model)
    np.testing.assert_allclose(found, (np.asarray(image) / 255 - 0.5) / 0.25, atol=1e-6)


def test_a_function_can_preprocess(tmp_path):
    save_images(tmp_path, "a.png")
    found = prepared(tmp_path, lambda image: np.moveaxis(np.asarray(image), -1, 0) / 2, 12, 20)
    np.testing.assert_array_equal(found, noise() / 2)


@pytest.mark.parametrize("kind", ["L", "LA", "RGBA", "P", "CMYK", "16-bit", "turned"])
def test_every_kind_of_image_reads_like_a_clean_one(tmp_path, kind):
    grey = noise()[..., 0]
    image, file, extra = Image.fromarray(grey), tmp_path / "a.PNG", {}
    if kind == "16-bit":
        image = Image.fromarray(grey.astype(np.uint16) * 257)
    elif kind == "turned":
        image, extra = image.transpose(Image.ROTATE_90), {"exif": Image.Exif()}
        extra["exif"][0x0112] = 6
    else:
        image, file = image.convert(kind), tmp_path / ("a.tiff" if kind == "CMYK" else "a.png")
    image.save(file, **extra)
    for litter in (".DS_Store", "Thumbs.db", "._a.png"):
        (tmp_path / litter).write_bytes(b"\0")
    np.testing.assert_array_equal(prepared(tmp_path, "raw", 12, 20), np.dstack([grey] * 3))


def test_unreadable_images_are_named_and_labels_stay_in_step(tmp_path, caplog):
    save_images(tmp_path, "a.jpg", "b.png", "c.JPEG", height=64, width=64)
    for name in ("a.jpg", "b.png"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    (tmp_path / "b2.jpg").write_text("<html>")
    Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    options = {"preprocess": "raw", "labels": [0, 1, 2, 3, 4]}
    with open_samples(tmp_path, [port(1, 3, 8, 8)], None, **options) as samples:
        assert [(each.name, each.label) for each in samples.read([0])] == [("c.JPEG", 3)]
        assert [each.name for each in samples.skipped] == ["a.jpg", "b.png", "b2.jpg", "huge.png"]
    assert "Skipped 4 of 5" in caplog.text
    assert "over the limit of 80,000,000" in caplog.text


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        read_all(tmp_path, preprocess="raw")


@pytest.mark.parametrize(("limit", "decodes"), [(10**6, 3), (2 * 8 * 8 * 3, 4)])
def test_images_are_decoded_once_in_the_background(tmp_path, monkeypatch, limit, decodes):
    monkeypatch.setattr(images, "CACHE_LIMIT", limit)
    files, threads = sorted(save_images(tmp_path, "a.png", "b.png", "c.png").iterdir()), []

    def decode(path):
        threads.append(threading.current_thread())
        return decode_pillow(path)

    steps = Preprocessing(**parse("stretch=8,inception")).steps(None)
    with images.ImageSamples(files, None, decode, steps, [port(1, 3, 8, 8)]) as samples:
        first, second = ([each.inputs["x"] for each in samples.read(range(3))] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(threads) == decodes
    assert threading.current_thread() not in threads
