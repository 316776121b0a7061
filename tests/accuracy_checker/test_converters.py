import json

import numpy as np
import pytest
from PIL import Image

from narrowgauge import DataError
from narrowgauge.accuracy_checker import tables
from narrowgauge.accuracy_checker.document import Folders
from tests.accuracy_checker.support import entry


@pytest.fixture
def convert(tmp_path):
    def run(converter, files, **written):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Image.Image):
                content.save(tmp_path / name)
            else:
                text = content if isinstance(content, str) else json.dumps(content)
                (tmp_path / name).write_text(text)
        built = entry(tables.CONVERTERS, {"converter": converter} | written, "converter")
        return built.convert(Folders([tmp_path]))

    return run


def rows(labels):
    return [(name, np.c_[each.classes, each.xyxy].tolist()) for name, each in labels.items()]


@pytest.mark.parametrize("shift", [False, True])
def test_imagenet(convert, shift):
    files = {"val.txt": "b.JPEG 7\nval.zip@a.JPEG 0\n"}
    labels = convert("imagenet", files, annotation_file="val.txt", has_background=shift)
    assert list(labels.items()) == [("b.JPEG", 7 + shift), ("a.JPEG", 0 + shift)]


@pytest.mark.parametrize(
    ("written", "first", "second"),
    [({}, 0, 1), ({"has_background": True}, 1, 2), ({"use_full_label_map": True}, 90, 3)],
)
def test_coco(convert, written, first, second):
    content = {
        "images": [{"id": 9, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 90, "name": "brush"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"id": 1, "image_id": 9, "category_id": 90, "bbox": [1, 2, 3, 4], "iscrowd": 0},
            {"id": 2, "image_id": 9, "category_id": 3, "bbox": [5, 5, 1, 1], "iscrowd": 1},
        ],
    }
    labels = convert("mscoco_detection", {"a.json": content}, annotation_file="a.json", **written)
    assert rows(labels) == [("b.jpg", []), ("a.jpg", [[first, 1, 2, 4, 6], [second, 5, 5, 6, 6]])]
    assert labels["a.jpg"].crowd.tolist() == [False, True]


WIDER = "p/a.jpg\n2\n1 2 3 4 0 0 0 0 0 0 \n5 5 1 1 0 0 0 0 0 0 \np/b.jpg\n0\n0 0 0 0 0 0 0 0 0 0\n"


def test_wider(convert):
    labels = convert("wider", {"w.txt": WIDER}, annotation_file="w.txt", label_start=0)
    assert rows(labels) == [("p/a.jpg", [[0, 1, 2, 4, 6], [0, 5, 5, 6, 6]]), ("p/b.jpg", [])]
    with pytest.raises(DataError, match=r"p/a\.jpg: it announces 3 faces and lists 2"):
        convert("wider", {"w.txt": WIDER.replace("\n2\n", "\n3\n")}, annotation_file="w.txt")


CVAT = """<annotations><meta><task><labels>
<label><name>car</name></label><label><name>plate</name></label></labels></task></meta>
<image name="x/a.jpg"><box label="plate" xtl="1" ytl="2" xbr="3.5" ybr="4" occluded="1"/>
<box label="car" xtl="0" ytl="0" xbr="9" ybr="9" occluded="0"/></image><image name="b.jpg"/>
</annotations>"""


def test_cvat(convert):
    files = {"a.xml": CVAT, "names.json": {"labels": {"car": 5}}}
    labels = convert("cvat_object_detection", files, annotation_file="a.xml")
    assert rows(labels) == [("a.jpg", [[2, 1, 2, 3.5, 4], [1, 0, 0, 9, 9]]), ("b.jpg", [])]
    assert labels["a.jpg"].difficult.tolist() == [True, False]
    some = convert("cvat_object_detection", {}, annotation_file="a.xml", labels_file="names.json")
    assert rows(some)[0] == ("a.jpg", [[5, 0, 0, 9, 9]])
    with pytest.raises(DataError, match="it has no 'xtl'"):
        convert(
            "cvat_object_detection", {"a.xml": CVAT.replace("xtl", "x")}, annotation_file="a.xml"
        )


VOC = """<annotation><filename>a.jpg</filename><object><name>bird</name><difficult>1</difficult>
<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>"""


@pytest.mark.parametrize(
    ("written", "number"),
    [({}, 3), ({"has_background": False}, 2), ({"dataset_meta_file": "meta.json"}, 7)],
)
def test_voc_detection(convert, written, number):
    files = {"val.txt": "a\n", "xml/a.xml": VOC, "meta.json": {"label_map": {"7": "bird"}}}
    labels = convert(
        "voc_detection", files, imageset_file="val.txt", annotations_dir="xml", **written
    )
    assert rows(labels) == [("a.jpg", [[number, 0, 1, 29, 39]])]
    assert labels["a.jpg"].difficult.tolist() == [True]


def test_voc_segmentation(convert):
    mask = Image.fromarray(np.array([[0, 1, 255]], np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0, *[9] * 762])
    files = {
        "ImageSets/Segmentation/val.txt": "a\n",
        "JPEGImages/a.png": mask,
        "SegmentationClass/a.png": mask,
        "meta.json": {"segmentation_colors": [[128, 0, 0], [0, 0, 0]]},
    }
    sets = {"imageset_file": "ImageSets/Segmentation/val.txt"}
    assert convert("voc_segmentation", files, **sets)["a.png"].read().tolist() == [[0, 1, 255]]
    coloured = convert("voc_segmentation", {}, dataset_meta_file="meta.json", **sets)
    assert coloured["a.png"].read().tolist() == [[1, 0, 255]]
