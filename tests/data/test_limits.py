"""Files that are too large or too deep are refused, and none runs code."""

import pytest

from narrowgauge import DataError
from narrowgauge.data import images, text_files
from tests.data.support import labels_of, port, read_all, save_images
from tests.support.opening import open_samples

DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.yaml", DOUBLING + "names: *a40", "more than 200,000 values"),
        ("data.yaml", "names: &own [*own]", "more than 200,000 values"),
        ("data.yaml", "names: " + "[" * 70 + "]" * 70, "more than 64 deep"),
        ("data.yaml", "names: !!python/name:math.pi", "data.yaml:1: not valid, plain YAML"),
        ("data.yaml", "made: 2024-13-01", "not valid YAML"),
        ("coco.json", '{"images": ' + "[" * 100_000, "nested too deeply"),
        ("voc/a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "not VOC XML"),
    ],
    ids=["aliases", "circle", "depth", "python", "date", "json", "entities"],
)
def test_refusals(tmp_path, name, text, message):
    (save_images(tmp_path, "a.png") / "voc").mkdir()
    (tmp_path / name).write_text(text)
    data, labels = (name, None) if name == "data.yaml" else (".", tmp_path / name.split("/")[0])
    with pytest.raises(DataError, match=message):
        labels_of(tmp_path / data, labels=labels)


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (text_files.read_text, text_files.MOST_TEXT_BYTES),
        (text_files.read_yaml, text_files.MOST_YAML_BYTES),
    ],
)
def test_a_file_past_its_limit_is_not_read(tmp_path, read, limit):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(DataError, match="over the limit"):
        read(tmp_path / "sparse")


def test_a_huge_image_is_skipped_unless_it_is_resized_for_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS_AT_ONCE", 1000)
    save_images(save_images(tmp_path, "small.png"), "huge.png", height=40, width=40)
    any_size = [port(None, 3, None, None)]
    with open_samples(tmp_path, any_size, None, preprocess="raw,resize=none") as samples:
        (skipped,) = samples.skipped
    assert skipped.name == "huge.png"
    assert "40×40 pixels" in skipped.reason
    assert len(read_all(tmp_path, any_size, preprocess="raw,resize=8x8")) == 2
    assert len(read_all(tmp_path, [port(1, 3, 40, 40)], preprocess="raw")) == 2
    with pytest.raises(DataError, match=r"small\.png: the model would get 50×50"):
        read_all(tmp_path, any_size, preprocess="raw,resize=50x50")
