from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from narrowgauge import DataError
from narrowgauge.data import folders
from narrowgauge.data.annotations.class_lists import class_names
from narrowgauge.data.annotations.lists import Columns
from narrowgauge.data.image_files import mask_reader
from narrowgauge.data.samples import TargetImage
from tests.data.support import labels_of, noise, port, read_all, save_images
from tests.support import needs

NAMES = ("a.jpg", "b b.jpg", "c.JPEG")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 2\nb b.jpg 0\nc.JPEG 1",
        "c.JPEG\t1\r\n\r\na.jpg\t2\r\nb b.jpg\t0\r\n",
        "My labels\n\nFile Name;Label\na.jpg;2\nb b.jpg;0\nc.JPEG;1\n",
        'Export,,\nbild,klasse,\n"a.jpg", 2,\n"b b.jpg", 0,\n"c.JPEG", 1.0,\n',
        "sep=;\rlabel;image\r2;val\\a.jpg\r0;val\\b b.jpg\r1;val\\c.jpeg\r",
        "id,label\na,2\nb b,0\nc,1\n",
        "2\n0\n1\n",
        "a.jpg 3\nb b.jpg 1\nc.JPEG 2\n",
    ],
)
def test_label_lists_as_people_save_them(tmp_path, text, encoding):
    (save_images(tmp_path, *NAMES) / "val.txt").write_bytes(text.encode(encoding))
    found = labels_of(tmp_path, labels=tmp_path / "val.txt", outputs=[port(1, 3)])
    assert found == dict(zip(NAMES, [2, 0, 1], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n2\n", "2 labels for 3 samples"),
        ("x.jpg 1\ny.jpg 2\n", "labels none of the images"),
        ("a.jpg 1\nc.JPEG 2\na.jpg 0\n", "line 3, gives a.jpg a second"),
        ("a.jpg 1\nb b.jpg ?\nc.JPEG 2\n", "line 2: the label '\\?'"),
    ],
)
def test_doubtful_lists_are_refused(tmp_path, text, message):
    (save_images(tmp_path, *NAMES) / "val.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        labels_of(tmp_path, labels=tmp_path / "val.txt")


def test_class_folders_count_by_name_by_number_or_by_a_list(tmp_path):
    named = save_images(tmp_path / "named", "dog/1.png", "cat/1.png")
    assert labels_of(named) == {"cat/1.png": 0, "dog/1.png": 1}
    assert labels_of(named, label_offset=1) == {"cat/1.png": 1, "dog/1.png": 2}
    assert labels_of(named, labels="none") == {"cat/1.png": None, "dog/1.png": None}
    for text, cat in (("dog\nfox\ncat\n", 2), ("cat/1.png 5\ndog/1.png 0\n", 5)):
        (tmp_path / "list.txt").write_text(text)
        assert labels_of(named, labels=tmp_path / "list.txt") == {"cat/1.png": cat, "dog/1.png": 0}
    numbered = save_images(tmp_path / "numbered", "10/1.png", "2/1.png")
    assert labels_of(numbered) == {"10/1.png": 10, "2/1.png": 2}


@pytest.mark.parametrize(
    ("data", "labels"), [("data.yaml", None), (".", None), ("images/val", "labels/val")]
)
def test_yolo_text(tmp_path, data, labels):
    save_images(tmp_path, "images/val/a.png", "images/val/b.png")
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / "labels/val/a.txt").write_text("1 0.5 0.5 0.5 0.5\r\n0 0 0 0.5 0 0.25 1\r\n")
    (tmp_path / "data.yaml").write_text("path: ../gone\nval: images/val\nnames: [cat, dog]\n")
    found = labels_of(tmp_path / data, labels=labels and tmp_path / labels)
    assert found["a.png"].xyxy.tolist() == [[5, 3, 15, 9], [0, 0, 10, 12]]
    assert found["a.png"].classes.tolist() == [1, 0]
    assert len(found["b.png"]) == 0


def test_voc_xml(tmp_path):
    save_images(tmp_path, "JPEGImages/a.jpg")
    (tmp_path / "Annotations").mkdir()
    (tmp_path / "Annotations/a.xml").write_text(
        "<annotation><object><name>dog</name><difficult>1</difficult><bndbox><xmin>1</xmin>"
        "<ymin>3</ymin><xmax>20</xmax><ymax>9</ymax></bndbox></object></annotation>"
    )
    boxes = labels_of(tmp_path)["a.jpg"]
    assert boxes.xyxy.tolist() == [[0, 2, 20, 9]]
    assert (boxes.classes.tolist(), boxes.difficult.tolist()) == ([11], [True])


def test_palette_masks_give_their_indices(tmp_path):
    save_images(tmp_path, "a.jpg")
    classes = np.arange(240, dtype=np.uint8).reshape(12, 20)
    mask = Image.fromarray(classes)
    mask.putpalette(list(range(256))[::-1] * 3)
    (tmp_path / "masks").mkdir()
    mask.save(tmp_path / "masks/a.png")
    [found] = labels_of(tmp_path, labels=tmp_path / "masks").values()
    np.testing.assert_array_equal(found.read(), classes)


def test_coco_agrees_with_pycocotools():
    file = needs.shared("coco50/instances_val2017.json")
    reference = needs.module("pycocotools.coco").COCO(file)
    found = labels_of(needs.shared("coco50/val2017"), labels=file)
    assert len(found) == 50
    for image in reference.imgs.values():
        boxes, objects = found[image["file_name"]], reference.imgToAnns[image["id"]]
        xywh = np.hstack([boxes.xyxy[:, :2], boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]])
        np.testing.assert_allclose(xywh, np.reshape([each["bbox"] for each in objects], (-1, 4)))
        ids = [boxes.category_ids[index] for index in boxes.classes]
        assert list(zip(ids, boxes.crowd, boxes.area, strict=True)) == [
            (each["category_id"], each["iscrowd"], each["area"]) for each in objects
        ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image,class\na.jpg,Cat.\nb\u00a0b.jpg,dog\nc.JPEG,cat\n", [0, 1, 0]),
        ("image,class\na.jpg,C++\nb b.jpg,C\nc.JPEG,C#\n", [2, 0, 1]),
        ("a.jpg;3,125\nb b.jpg;0,5\nc.JPEG;2\nTotal;5,625\n", [3.125, 0.5, 2]),
        ("Validation set\nfilename label\na.jpg 2\nb b.jpg 0\nc.JPEG 1\n", [2, 0, 1]),
    ],
)
def test_labels_as_people_type_them(tmp_path, text, expected):
    (save_images(tmp_path, *NAMES) / "val.csv").write_text(text, "utf-8")
    assert list(labels_of(tmp_path, labels=tmp_path / "val.csv").values()) == expected


def test_a_class_lists_header_is_no_class(tmp_path):
    save_images(tmp_path, "cat/1.png", "dog/1.png")
    (tmp_path / "classes.txt").write_text("# pets\nClass name\ndog\ncat\n")
    assert labels_of(tmp_path, labels=tmp_path / "classes.txt") == {"cat/1.png": 1, "dog/1.png": 0}


@pytest.mark.parametrize(("values", "expected"), [([0, 255], [0, 1]), ([3, 255], [3, 255])])
def test_white_is_a_class_only_in_black_and_white_masks(tmp_path, values, expected):
    (save_images(tmp_path, "a.jpg") / "masks").mkdir()
    Image.fromarray(np.uint8([values])).save(tmp_path / "masks/a_mask.png")
    assert labels_of(tmp_path, labels=tmp_path / "masks")["a.jpg"].read().tolist() == [expected]


@pytest.mark.parametrize("form", ["{}\t{}", "{} {}", "{}|{}", '{},"{}"'])
@pytest.mark.parametrize(
    "texts",
    [
        ("007", "12", "3.50"),
        ("AB12", "0815", "42"),
        ("label", "see a.com now", "Total"),
        ("one, two", "three, four", "5,6"),
        ("a; b", "c | d; e", "f; g"),
    ],
)
def test_transcriptions_stay_as_written(tmp_path, form, texts):
    if form == "{}|{}":
        texts = tuple(text.replace("|", "") for text in texts)
    lines = [form.format(*each) for each in zip(NAMES, texts, strict=True)]
    (save_images(tmp_path, *NAMES) / "gt.txt").write_text("\n".join(lines))
    options = {"labels": tmp_path / "gt.txt", "outputs": [port(None, None, 97)]}
    samples = read_all(tmp_path, preprocess="raw", **options)
    assert tuple(each.label for each in samples) == texts
    assert tuple(each.details["label_text"] for each in samples) == texts
    assert {type(each.label) for each in samples} == {str}


@pytest.mark.parametrize(
    ("texts", "output", "labels"),
    [
        (["b", "a", "c", "d"], (None, 4), [1, 0, 2, 3]),
        (["b", "a", "b", "a"], (None, None, 97), [1, 0, 1, 0]),
        (["b", "a", "c", "d"], (26, 1, 37), ["b", "a", "c", "d"]),
    ],
)
def test_names_are_numbered_only_as_classes(texts, output, labels):
    samples = read_all(np.eye(4), [port(None, 4)], labels=texts, outputs=[port(*output)])
    assert [each.label for each in samples] == labels
    assert [each.details["label_text"] for each in samples] == texts


def test_array_files_get_their_labels_by_name(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.zeros(4))
    (tmp_path / "text").write_text("b.wav|so it ends\na.wav|so it starts\n")
    options = {"labels": tmp_path / "text", "outputs": [port(1, None, 29)]}
    samples = read_all(tmp_path, [port(1, 4)], **options)
    assert [each.label for each in samples] == ["so it starts", "so it ends"]


def test_target_images_are_no_masks(tmp_path):
    save_images(tmp_path / "low", "a.png")
    save_images(tmp_path / "high", "a.png", height=24, width=40)
    target = labels_of(tmp_path / "low", labels=tmp_path / "high")["a.png"]
    assert isinstance(target, TargetImage)
    np.testing.assert_array_equal(target.read(), noise(24, 40), strict=True)
    Image.fromarray(noise()[..., 0] // 16).save(tmp_path / "high/a.png")
    assert labels_of(tmp_path / "low", labels=tmp_path / "high")["a.png"].path.name == "a.png"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "cat 2\nfox 1\ndog 0\n"),
        ("c.txt", "0 dog\n1 fox\n2 cat\n"),
        ("c.txt", "2: 'cat'\n0: 'dog'\n"),
        ("c.csv", "id,name\n2,cat\n1,fox\n0,dog\n"),
        ("c.csv", "sep=;\nPets;\nid;name\n2.0;cat\n1.0;fox\n0.0;dog\n"),
        ("c.txt", "dog a hound\nfox a vixen\ncat a tabby\n"),
        ("c.json", '["dog", "fox", "cat"]'),
        ("c.json", '{"cat": 2, "dog": 0}'),
        ("c.json", '{"id2label": {"2": "cat", "1": "fox", "0": "dog"}}'),
        ("c.json", '{"2": ["cat", "tabby"], "0": ["dog", "hound"]}'),
    ],
)
def test_a_class_lists_numbers_hold(tmp_path, name, text):
    (save_images(tmp_path, "cat/1.png", "dog/1.png") / name).write_text(text)
    assert labels_of(tmp_path, labels=tmp_path / name) == {"cat/1.png": 2, "dog/1.png": 0}


@pytest.mark.parametrize(
    ("header", "extra", "expected"),
    [
        (",filename,species", "012", [1, 0, 1]),
        ("number,filename,species", "757", [7, 5, 7]),
        ("fold,filename,species", "011", None),
    ],
)
def test_the_label_column_is_taken_only_if_no_other_fits(tmp_path, header, extra, expected):
    rows = map(",".join, zip(extra, NAMES, ["dog", "cat", "dog"], strict=True))
    file = save_images(tmp_path, *NAMES) / "val.csv"
    file.write_text("\n".join([header, *rows]))
    if expected is None:
        with pytest.raises(DataError, match=r"`fold` or `species`\. Give --label-column"):
            labels_of(tmp_path, labels=file)
    else:
        assert list(labels_of(tmp_path, labels=file).values()) == expected


def test_matching_labels_is_linear_where_folders_reuse_names(tmp_path, monkeypatch):
    files = [tmp_path / f"clip{clip}/{frame}.jpg" for clip in range(500) for frame in range(4)]
    (tmp_path / "l.txt").write_text(
        "\n".join(f"{file.parent.name}/{file.name} {at}" for at, file in enumerate(files))
    )
    counted = Mock(wraps=folders._backwards)
    monkeypatch.setattr(folders, "_backwards", counted)
    listing = folders.label_images(files, tmp_path, tmp_path / "l.txt", Columns())
    assert list(map(int, listing.labels)) == list(range(2000))
    assert counted.call_count <= 3 * len(files)


def test_a_score_beside_class_names_is_asked_about(tmp_path):
    save_images(tmp_path, *NAMES, "d.jpg")
    rows = map(",".join, zip([*NAMES, "d.jpg"], ["cat", "dog"] * 2, "0111", strict=True))
    (tmp_path / "l.csv").write_text("\n".join(["file,species,score", *rows]))
    with pytest.raises(DataError, match="`score` or `species`"):
        labels_of(tmp_path, labels=tmp_path / "l.csv")


def test_a_class_list_that_lacks_a_folder_or_has_a_title_is_named(tmp_path):
    file = save_images(tmp_path, "cat/1.png", "dog/1.png") / "c.txt"
    file.write_text("0 dog\n1 kitten\n")
    with pytest.raises(DataError, match="but not the folder cat"):
        labels_of(tmp_path, labels=file)
    file.write_text("My pets\ndog\ncat\n")
    with pytest.raises(DataError, match=r"3 names \(My pets, dog, cat\), but the model scores 2"):
        labels_of(tmp_path, labels=file, outputs=[port(1, 2)])


def test_a_missing_class_folder_does_not_shift_the_others(tmp_path):
    save_images(tmp_path, "ant/1.png", "bee/1.png", "dog/1.png")
    with pytest.raises(DataError, match=r"3 classes .* the model 4.* --labels"):
        labels_of(tmp_path, outputs=[port(1, 4)])
    assert list(labels_of(tmp_path, outputs=[port(1, 4)], label_offset=0).values()) == [0, 1, 2]
    assert len(labels_of(tmp_path, outputs=[port(1, 384)])) == 3


def test_yolo_boxes_with_named_classes_are_not_taken_for_a_header(tmp_path):
    save_images(tmp_path, "images/a.png")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("class x y w h\n1 0.5 0.5 0.5 0.5\n")
    assert labels_of(tmp_path)["a.png"].classes.tolist() == [1]
    (tmp_path / "labels/a.txt").write_text("cat 0.5 0.5 0.5 0.5\n")
    with pytest.raises(DataError, match="line 1: a field is not a number"):
        labels_of(tmp_path)


def test_the_order_of_ones_own_voc_classes_is_not_guessed(tmp_path):
    save_images(tmp_path, "JPEGImages/a.jpg")
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in ("nut", "bolt"))
    (tmp_path / "Annotations").mkdir()
    (tmp_path / "Annotations/a.xml").write_text(f"<annotation>{objects}</annotation>")
    with pytest.raises(DataError, match=r"classes\.txt"):
        labels_of(tmp_path)
    (tmp_path / "Annotations/classes.txt").write_text("nut\nbolt\n")
    assert labels_of(tmp_path)["a.jpg"].classes.tolist() == [0, 1]


def test_a_class_that_one_mask_holds_is_not_lost(tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(70)]
    for number, file in enumerate(files):
        Image.fromarray(np.array([[0, 255, 7 if number == 33 else 0]], np.uint8)).save(file)
    assert mask_reader(files)(files[33]).tolist() == [[0, 255, 7]]


def test_numbered_images_are_not_taken_for_numbered_folders(tmp_path):
    file = save_images(tmp_path, "0/0.png", "0/1.png", "1/2.png") / "l.csv"
    file.write_text("id,label\n0,5\n1,7\n2,5\n")
    assert list(labels_of(tmp_path, labels=file).values()) == [5, 7, 5]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 dog\n0 cat\n", ("cat", "dog")),
        ("cat\nlevel 0\n", ("cat", "level 0")),
        ("level 0\nlevel 1\n", ("level 0", "level 1")),
    ],
)
def test_the_classes_of_boxes(tmp_path, text, names):
    assert class_names(text, tmp_path / "classes.txt") == names
