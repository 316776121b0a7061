"""Defines the converters, which read a data set's annotation files into labels by image."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np
from defusedxml import ElementTree

from narrowgauge.accuracy_checker.document import Folders
from narrowgauge.accuracy_checker.entries import Entry
from narrowgauge.data.annotations.boxes import VOC_CLASSES, coco_annotations, read_voc
from narrowgauge.data.annotations.lists import read_label_list
from narrowgauge.data.image_files import decode_pillow, find_images, read_mask
from narrowgauge.data.images import preparing
from narrowgauge.data.samples import IGNORED, Boxes, Mask
from narrowgauge.data.text_files import read_json, read_text
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array


@contextmanager
def _reading(file: Path, kind: str) -> Iterator[None]:
    """Turn a failure to read an annotation file into a DataError."""
    try:
        yield
    except (ElementTree.ParseError, OSError, LookupError, ValueError, TypeError) as cause:
        reason = f"it has no {cause}" if isinstance(cause, KeyError) else cause
        raise DataError(f"Cannot read {file} as {kind}: {reason}.") from cause


class Converter(Entry):
    """The base of the converters."""

    task: ClassVar[str] = "detection"

    images_dir: str | None = None
    """It is accepted and unused, since images are read from the dataset's data_source."""

    def convert(self, folders: Folders) -> Mapping[str, Any]:
        raise NotImplementedError


class ImageNet(Converter):
    """Reads a list of image names with class numbers."""

    task = "classification"

    annotation_file: str
    has_background: bool = False
    # These only name the classes.
    labels_file: str | None = None
    dataset_meta_file: str | None = None

    def convert(self, folders: Folders) -> dict[str, int]:
        file = folders.find(self.annotation_file, self.place)
        listed = read_label_list(file)
        if not all(isinstance(label, int) for label in listed.values()):
            raise DataError(f"Each line of {file} must give an image and its class's number.")
        # Caffe's lists name an image inside an archive, as val.zip@image.JPEG.
        return {
            name.rpartition("@")[2].replace("\\", "/").lstrip("/"): label + self.has_background
            for name, label in listed.items()
        }


class Coco(Converter):
    """Reads COCO's JSON annotations."""

    annotation_file: str
    has_background: bool = False
    use_full_label_map: bool = False
    sort_annotations: bool = True

    def convert(self, folders: Folders) -> dict[str, Boxes]:
        file = folders.find(self.annotation_file, self.place)
        content = read_json(file)
        labels = coco_annotations(content, file).labels
        numbers = {
            id: id if self.use_full_label_map else position + self.has_background
            for position, id in enumerate(int(category["id"]) for category in content["categories"])
        }
        images = content["images"]
        if self.sort_annotations:
            images = sorted(images, key=lambda image: str(image["id"]).zfill(32))

        def renumbered(boxes: Boxes) -> Boxes:
            ids = np.take(boxes.category_ids or (), boxes.classes).tolist()
            return replace(boxes, classes=np.array([numbers[id] for id in ids]), category_ids=None)

        return {image["file_name"]: renumbered(labels[image["file_name"]]) for image in images}


class Wider(Converter):
    """Reads the WIDER FACE list of boxes."""

    annotation_file: str
    label_start: int = 1

    def convert(self, folders: Folders) -> dict[str, Boxes]:
        file = folders.find(self.annotation_file, self.place)
        lines = [line.strip() for line in read_text(file).splitlines() if line.strip()]
        starts = [
            position
            for position, line in enumerate(lines)
            if re.search(r"\.[a-z]{3,4}$", line, re.I)
        ]
        labels = {}
        for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
            with _reading(file, f"WIDER annotations, at {lines[start]}"):
                count, rows = int(lines[start + 1]), lines[start + 2 : end]
                # An image with no faces still has one row, of zeros.
                if len(rows) not in (count, count or 1):
                    raise ValueError(f"it announces {count} faces and lists {len(rows)}")
                boxes = np.array([row.split()[:4] for row in rows[:count]], float).reshape(count, 4)
            boxes[:, 2:] += boxes[:, :2]
            labels[lines[start]] = Boxes(boxes, np.full(count, self.label_start))
        return labels


class Cvat(Converter):
    """Reads CVAT's XML boxes."""

    annotation_file: str
    labels_file: str | None = None
    has_background: bool = True

    def convert(self, folders: Folders) -> dict[str, Boxes]:
        file = folders.find(self.annotation_file, self.place)
        with _reading(file, "CVAT annotations"):
            root = ElementTree.fromstring(read_text(file).lstrip())
            names = [label.findtext("name") or "" for label in root.iterfind("meta//label")]
            numbers = self._numbers(folders, [name for name in names if name])
            return {
                PurePosixPath(image.attrib["name"]).name: _cvat_boxes(image, numbers)
                for image in root.iter("image")
            }

    def _numbers(self, folders: Folders, names: list[str]) -> dict[str, int]:
        """Number the labels, as the labels file says or else in the order listed."""
        if self.labels_file is None:
            if not names:
                raise ValueError("it lists no labels")
            return {name: number for number, name in enumerate(names, int(self.has_background))}
        file = folders.find(self.labels_file, self.place)
        with _reading(file, 'a labels file, {"labels": {"name": number}}'):
            return {name: int(number) for name, number in dict(read_json(file)["labels"]).items()}


def _cvat_boxes(image: Any, numbers: Mapping[str, int]) -> Boxes:
    """Read the boxes of one <image> element."""
    boxes = [box.attrib for box in image.iter("box") if box.get("label") in numbers]
    return Boxes(
        np.array([[box[side] for side in ("xtl", "ytl", "xbr", "ybr")] for box in boxes], float),
        np.array([numbers[box["label"]] for box in boxes]),
        difficult=np.array([int(box.get("occluded", 0)) for box in boxes]),
    )


class _Voc(Converter):
    """The base of the converters for Pascal VOC, whose image set lists the samples."""

    imageset_file: str
    dataset_meta_file: str | None = None

    def stems(self, folders: Folders) -> list[str]:
        return read_text(folders.find(self.imageset_file, self.place)).split()

    def usual_folder(self, folders: Folders, name: str) -> Path:
        return folders.find(self.imageset_file, self.place).absolute().parent.parent.parent / name

    def images(self, folders: Folders) -> dict[str, str]:
        """Return the images' file names by stem, where their folder is known."""
        if self.images_dir:
            return _by_stem(folders.find(self.images_dir, self.place))
        usual = self.usual_folder(folders, "JPEGImages")
        return _by_stem(usual) if usual.is_dir() else {}

    @contextmanager
    def meta(self, folders: Folders) -> Iterator[dict[str, Any]]:
        """Read the dataset's metadata, and blame that file for any failure inside the block."""
        if self.dataset_meta_file is None:
            yield {}
            return
        file = folders.find(self.dataset_meta_file, self.place)
        with _reading(file, "dataset metadata"):
            yield dict(read_json(file))


class VocDetection(_Voc):
    """Reads Pascal VOC's boxes."""

    annotations_dir: str
    has_background: bool = True

    def convert(self, folders: Folders) -> dict[str, Boxes]:
        with self.meta(folders) as meta:
            names = dict(enumerate(meta.get("labels", VOC_CLASSES), int(self.has_background)))
            names = {int(key): name for key, name in dict(meta.get("label_map", names)).items()}
        folder = folders.find(self.annotations_dir, self.place)
        stems = list(dict.fromkeys(self.stems(folders)))
        annotations = read_voc([folder / f"{stem}.xml" for stem in stems], tuple(names.values()))
        images, numbers = self.images(folders), np.array(list(names))
        # The reader gives the far edge of the last pixel, and `include_boundaries` adds that.
        return {
            images.get(stem, f"{stem}.jpg"): replace(
                boxes, xyxy=boxes.xyxy - (0, 0, 1, 1), classes=numbers[boxes.classes]
            )
            for stem, boxes in zip(stems, annotations.labels.values(), strict=True)
        }


class VocSegmentation(_Voc):
    """Reads Pascal VOC's masks."""

    task = "segmentation"

    mask_dir: str | None = None

    def convert(self, folders: Folders) -> dict[str, Mask]:
        with self.meta(folders) as meta:
            colours = np.array(meta.get("segmentation_colors", ()), int).reshape(-1, 3)
        written = self.mask_dir or str(self.usual_folder(folders, "SegmentationClass"))
        folder = folders.find(written, self.place)
        images, masks, labels = self.images(folders), _by_stem(folder), {}
        for stem in self.stems(folders):
            if stem not in masks:
                raise DataError(
                    f"{self.imageset_file} lists {stem}, which has no mask in {folder}."
                )
            read = partial(_classes, folder / masks[stem], colours)
            labels[images.get(stem, f"{stem}.jpg")] = Mask(read)
        return labels


def _by_stem(folder: Path) -> dict[str, str]:
    names = (file.relative_to(folder) for file in find_images(folder))
    return {name.with_suffix("").as_posix(): name.as_posix() for name in names}


def _classes(file: Path, colours: Array) -> Array:
    """Read a mask as class numbers, from its colours where they are listed."""
    if not len(colours):
        return read_mask(file)
    with preparing(str(file)):
        pixels = decode_pillow(file)
    classes = np.full(pixels.shape[:2], IGNORED)
    for number, colour in enumerate(colours):
        classes[(pixels == colour).all(axis=-1)] = number
    return classes
