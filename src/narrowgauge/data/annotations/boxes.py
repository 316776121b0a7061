"""Reads boxes from COCO JSON and Pascal VOC XML."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from narrowgauge.data.label_values import distinct_names
from narrowgauge.data.samples import Annotations, Boxes
from narrowgauge.data.tables import key, number
from narrowgauge.data.text_files import read_text
from narrowgauge.errors import DataError
from narrowgauge.terminal import some

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


def coco_annotations(document: Any, path: Path) -> Annotations:
    """Collect each image's boxes from parsed COCO JSON. Classes are numbered in order of id."""
    try:
        categories = {
            int(category["id"]): str(category["name"]) for category in document["categories"]
        }
        ids = tuple(sorted(categories))
        objects = defaultdict(list)
        for annotation in document["annotations"]:
            if int(annotation["category_id"]) not in categories:
                raise ValueError(f"category {annotation['category_id']} is not in `categories`")
            objects[str(annotation["image_id"])].append(annotation)
        labels = {
            str(image["file_name"]): _boxes(objects[str(image["id"])], ids)
            for image in document["images"]
        }
        if strays := objects.keys() - {str(image["id"]) for image in document["images"]}:
            raise ValueError(f"image {min(strays)} has objects and is not in `images`")
    except (KeyError, TypeError, ValueError) as cause:
        reason = f"{cause} is missing" if isinstance(cause, KeyError) else cause
        raise DataError(
            f"{path} is not COCO detection JSON: {reason}. "
            "It needs `images`, `categories`, and `annotations` with a `bbox` each."
        ) from cause
    return Annotations(labels, tuple(categories[category_id] for category_id in ids), [path])


def _boxes(objects: list[dict[str, Any]], ids: tuple[int, ...]) -> Boxes:
    """Convert one image's COCO annotations into Boxes."""
    xywh = np.array([annotation["bbox"] for annotation in objects], float).reshape(len(objects), 4)
    if not np.isfinite(xywh).all():
        raise ValueError(f"a box of image {objects[0]['image_id']} lacks a number")
    areas = zip(objects, xywh[:, 2] * xywh[:, 3], strict=True)
    return Boxes(
        np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]),
        np.searchsorted(ids, [int(annotation["category_id"]) for annotation in objects]),
        crowd=np.array([int(annotation.get("iscrowd") or 0) for annotation in objects]),
        area=np.array(
            [
                own if annotation.get("area") is None else annotation["area"]
                for annotation, own in areas
            ]
        ),
        category_ids=ids,
    )


class _Object(NamedTuple):
    """One annotated object in a VOC file."""

    name: str
    box: list[float]
    difficult: bool


def read_voc(files: Sequence[Path], class_names: Sequence[str] | None = None) -> Annotations:
    """Read boxes by each XML file's own name, since the `filename` inside is often stale."""
    objects = {file: _objects(file) for file in files}
    used = distinct_names(
        voc_object.name for in_image in objects.values() for voc_object in in_image
    )
    names = tuple(class_names or _usual_order(used))
    positions = {key(name): index for index, name in enumerate(names)}
    if unknown := sorted(name for name in used if key(name) not in positions):
        raise DataError(f"The XML files use classes that the class list lacks: {some(unknown)}.")
    labels = {
        file.with_suffix("").as_posix(): Boxes(
            np.array([voc_object.box for voc_object in in_image]),
            np.array([positions[key(voc_object.name)] for voc_object in in_image]),
            difficult=np.array([voc_object.difficult for voc_object in in_image]),
        )
        for file, in_image in objects.items()
    }
    return Annotations(labels, names, list(files))


def _usual_order(used: Sequence[str]) -> Sequence[str]:
    """Number the classes as Pascal VOC does, or refuse if their order cannot be known."""
    names = VOC_CLASSES if {key(name) for name in used} <= set(VOC_CLASSES) else used
    if len(names) > 1 and names != VOC_CLASSES:
        raise DataError(
            f"The XML files name classes ({some(names)}) but not their numbers. List them in the "
            "model's order in a classes.txt beside the XML files, or give --labels none."
        )
    if len(used) < len(VOC_CLASSES):
        logging.getLogger(__name__).warning(
            "The classes were numbered as: %s. If the model's order differs, list its classes in a "
            "classes.txt beside the XML files.",
            some(names),
        )
    return names


def _objects(file: Path) -> list[_Object]:
    """Parse the objects in one VOC file."""
    try:
        root = ElementTree.fromstring(read_text(file).lstrip())
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        return [_object(element) for element in root.findall("object")]
    except (ElementTree.ParseError, ValueError) as cause:
        raise DataError(f"{file} is not VOC XML: {cause}. Correct or remove it.") from cause


def _object(element: Element) -> _Object:
    """Parse one <object> element."""
    name = element.findtext("name", "").strip()
    sides = [element.findtext(f"bndbox/{side}", "") for side in ("xmin", "ymin", "xmax", "ymax")]
    box = [value for side in sides if (value := number(side)) is not None]
    if not name or len(box) < 4:
        raise ValueError("an <object> lacks its <name>, or a number in its <bndbox>")
    box[:2] = box[0] - 1, box[1] - 1  # VOC counts pixels from 1, and includes both ends
    return _Object(name, box, element.findtext("difficult", "").strip().lower() in ("1", "true"))
