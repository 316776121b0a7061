"""Copies, near copies and named groups are joined, and distinct samples are not."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from narrowgauge import DataError, OptionError
from narrowgauge.data import images
from narrowgauge.data.groups import joint_groups
from narrowgauge.data.image_files import decode_pillow
from tests.data.support import noise, port, save_images, word_model
from tests.support import needs
from tests.support.opening import open_samples

IMAGE = [port(None, 3, 64, 64)]
IDS = [port(None, None, name="input_ids", dtype="int64")]


def groups_of(data, ports=IMAGE, model=None, **options):
    with open_samples(data, ports, model, **options) as samples:
        return samples.groups()


def photographs(count):
    files = sorted(needs.shared("imagenet/images").iterdir())[:count]
    return [decode_pillow(file) for file in files]


def test_an_image_is_known_by_its_pixels_and_decoded_once(tmp_path):
    for name in "ab":
        Image.fromarray(noise()).save(tmp_path / f"{name}.jpg", comment=name)
    Image.open(tmp_path / "a.jpg").save(tmp_path / "c.png")
    save_images(tmp_path, "d.png")
    files, decoded = sorted(tmp_path.iterdir()), []

    def decode(path):
        decoded.append(path)
        return decode_pillow(path)

    with images.ImageSamples(files, None, decode, [], [port(1, 3, 12, 20)]) as samples:
        assert samples.fingerprint(0) == samples.fingerprint(1) == samples.fingerprint(2)
        assert samples.groups() == [0, 0, 0, 1]
        assert len(list(samples.read(range(4)))) == len(decoded) == 4


def test_images_saved_again_are_one_group(tmp_path):
    for index, pixels in enumerate(photographs(10)):
        for quality, side in ((30, 227), (90, 160)):
            Image.fromarray(pixels).resize((side, side)).save(
                tmp_path / f"{quality}-{index}.jpg", quality=quality
            )
    assert groups_of(tmp_path, preprocess="imagenet") == [*range(10), *range(10)]


def test_frames_of_a_pan_are_one_group_in_any_order():
    random = np.random.default_rng(0)
    frames = [
        scene[2 * step :, 3 * step :][:160, :160] / 255 + random.normal(0, 0.02, (160, 160, 3))
        for scene in photographs(6)
        for step in range(12)
    ]
    order = random.permutation(len(frames))
    found = groups_of([frames[at] for at in order], [port(None, 3, 160, 160)])
    assert len(set(found)) == len(set(zip(found, order // 12, strict=True))) == 6


def text_lines():
    for number in range(1000, 1060):
        line = Image.new("L", (320, 48), 255)
        ImageDraw.Draw(line).text((4, 8), f"Invoice no. {number}", 0, ImageFont.load_default(26))
        yield np.asarray(line)[None]


def digits():
    small = needs.module("sklearn.datasets").load_digits().images[:300]
    return (cv2.resize(each, (32, 32))[None] for each in small)


@pytest.mark.parametrize(
    "make",
    [
        text_lines,
        digits,
        lambda: photographs(100),
        lambda: np.random.default_rng(0).normal(size=(100, 3, 32, 32)),
        lambda: 100 + np.eye(30),
    ],
    ids=["text-lines", "digits", "photographs", "noise", "vectors"],
)
def test_distinct_samples_stay_apart(make):
    data = [np.asarray(sample, np.float32) for sample in make()]
    assert groups_of(data, [port(None, *data[0].shape)]) == list(range(len(data)))


def test_texts_are_joined_whatever_their_case_spacing_and_punctuation(tmp_path):
    texts = ["Very good!", "very  good", "very bad", "?", "!", "1 + 2", "1 < 2"]
    assert groups_of(texts, IDS, word_model(tmp_path)) == [0, 0, 1, 2, 3, 4, 5]


def test_a_column_names_groups_across_data_sets(tmp_path):
    model = word_model(tmp_path)
    (tmp_path / "a.csv").write_text("text,who\ngood,ann\n,bo\nbad,cy\nvery,ann\nodd,\nodder,\n")
    (tmp_path / "b.csv").write_text("text,who\nnew,di\nnewer,cy\nOdd,ed\n")
    with (
        open_samples(tmp_path / "a.csv", IDS, model, group_column="who") as first,
        open_samples(tmp_path / "b.csv", IDS, model, group_column="who") as second,
    ):
        assert joint_groups(first, second) == [[0, 1, 0, 2, 3], [4, 1, 2]]


def test_groups_of_images_come_from_a_label_list_or_the_folders(tmp_path):
    save_images(tmp_path, "x/a.png", "x/b.png", "y/c.png", "y/d.png")
    (tmp_path / "x/b.png").write_text("damaged")
    (tmp_path / "l.csv").write_text("file,kind,clip\nd.png,0,7\nc.png,1,8\nb.png,1,8\na.png,1,7\n")
    listed = {"labels": tmp_path / "l.csv", "group_column": "clip"}
    assert groups_of(tmp_path, preprocess="raw", **listed) == [0, 1, 0]
    assert groups_of(tmp_path, preprocess="raw", group_by="folder") == [0, 1, 1]
    assert groups_of(tmp_path, preprocess="raw", group_by="folder", **listed) == [0, 0, 0]
    with pytest.raises(DataError, match="--group-column needs"):
        groups_of(tmp_path, preprocess="raw", group_column="clip")


def test_an_array_names_groups(tmp_path):
    np.savez(tmp_path / "d.npz", features=np.eye(4), labels=[0, 1, 0, 1], patient=[0, 5, 5, 0])
    assert groups_of(tmp_path / "d.npz", [port(1, 4)], group_column="patient") == [0, 1, 1, 0]
    with pytest.raises(DataError, match="no array 'who'"):
        groups_of(tmp_path / "d.npz", [port(1, 4)], group_column="who")
    with pytest.raises(OptionError, match="a file for each sample"):
        groups_of(np.eye(4), [port(1, 4)], group_by="folder")
