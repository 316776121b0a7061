"""Pairs the images of a folder with their labels, whatever form those take."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from narrowgauge.data.annotations import boxes, class_lists, lists, yolo
from narrowgauge.data.arrow_tables import ARROW_SUFFIXES
from narrowgauge.data.audio_files import AUDIO_SUFFIXES
from narrowgauge.data.dataset import Skipped
from narrowgauge.data.image_files import (
    are_photographs,
    find_files,
    find_images,
    image_size,
    mask_reader,
    read_target,
)
from narrowgauge.data.label_values import ClassName
from narrowgauge.data.samples import Annotations, Boxes, Mask, TargetImage
from narrowgauge.data.tables import SAMPLE_SUFFIXES, TextTable, is_numeric, key
from narrowgauge.data.text_files import parse_json, read_text
from narrowgauge.errors import DataError
from narrowgauge.terminal import some

YAML_SUFFIXES = (".yaml", ".yml")
NO_LABEL = "no label"

_IMAGE_FOLDERS = ("images", "JPEGImages")
_SPLITS = frozenset({"train", "val", "valid", "validation", "test", "images", "masks", "labels"})
_CLASS_LISTS = ("classes.txt", "labels.txt", "obj.names")

log = logging.getLogger(__name__)


@dataclass
class Listing:
    """Sample files with their labels and groups, and the files that were skipped."""

    images: list[Path]
    labels: list[Any] | None = None
    class_names: tuple[str, ...] | None = None
    skipped: list[Skipped] = field(default_factory=list)
    label_files: list[Path] = field(default_factory=list)
    groups: dict[Path, str] | None = None


def list_images(data: Path, labels: Path | None, columns: lists.Columns, find: bool) -> Listing:
    """List the images of a folder, file or data.yaml. With `find`, also look for their labels."""
    if data.suffix.lower() in YAML_SUFFIXES and data.is_file():
        images, labels = yolo.read_data_yaml(data).images(), labels or (data if find else None)
    elif data.is_file():
        images, find = [data], False
    else:
        data = next((data / name for name in _IMAGE_FOLDERS if (data / name).is_dir()), data)
        images = find_images(data)
    if labels and labels.is_dir() and not data.resolve().is_relative_to(labels.resolve()):
        inside = labels.resolve()
        images = [image for image in images if not image.resolve().is_relative_to(inside)]
    if not images:
        raise DataError(f"{data} holds no images. Name a folder with images, or a data file.")
    if labels is not None:
        return label_images(images, data, labels, columns)
    return _with_found_labels(images, data) if find else Listing(images)


def label_images(images: list[Path], root: Path, labels: Path, columns: lists.Columns) -> Listing:
    """Pair images with `labels`: a folder, a data.yaml, COCO JSON, or a class or label list."""
    if labels.is_dir():
        return _from_folder(images, labels)
    if labels.suffix.lower() in YAML_SUFFIXES:
        settings = yolo.read_data_yaml(labels)
        files = [yolo.label_file(image) for image in images]
        listing = _with_yolo(images, files, labels, settings.keypoints)
        listing.class_names = settings.class_names
        listing.label_files.append(labels)
        return listing
    text = "" if labels.suffix.lower() in ARROW_SUFFIXES else read_text(labels)
    if labels.suffix.lower() == ".json" and re.search(r'"(annotations|images)"\s*:\s*\[', text):
        return _joined(images, boxes.coco_annotations(parse_json(text, labels), labels), labels)
    if by_folder := with_class_list(images, root, text, labels):
        return by_folder
    table = lists.read_label_table(labels, columns)
    if table.width > 1:
        return with_label_list(images, table, columns)
    if not is_numeric(table.cells(0)):
        raise DataError(
            f"{labels} has one column, which is neither numbers nor the names of class folders. "
            f"Put a {_noun(images)}'s name and its label on each line."
        )
    return Listing(images, lists.labels_in_order(table, columns, len(images)))


def names_files(table: TextTable, files: list[Path]) -> bool:
    """Say whether a table gives labels by these files' names, rather than in their order."""
    stems = {_backwards(file.name)[0] for file in files}
    names = table.cells(lists.name_column(table))
    return table.width > 1 and any(_backwards(name)[0] in stems for name in names)


def with_label_list(files: list[Path], table: TextTable, columns: lists.Columns) -> Listing:
    """List the files that a table names, with their labels and groups."""
    return with_annotations(files, lists.labels_by_name(table, columns), table.path)


def with_annotations(files: list[Path], annotations: Annotations, source: Path) -> Listing:
    """List the files that the annotations name, with their labels and groups."""
    listing = _joined(files, annotations, source)
    if annotations.groups is not None:
        listing.groups = _match(files, annotations.groups)[0]
    if all(label is None for label in listing.labels or ()):
        listing.labels = None
    return listing


def _class_folders(images: list[Path], root: Path) -> list[str]:
    """Name each image's top folder, which is empty for one that lies in none."""
    paths = [image.relative_to(root).parts for image in images if image.is_relative_to(root)]
    return [parts[0] if len(parts) > 1 else "" for parts in paths]


def _with_found_labels(images: list[Path], root: Path) -> Listing:
    """Pair the images with whatever labels lie where a known layout puts them."""
    files = [yolo.label_file(image) for image in images]
    if any(file.exists() and file.parent.resolve() != image.parent.resolve()
           for file, image in zip(files, images, strict=True)):  # fmt: skip
        return _with_yolo(images, files, root)
    if (root.parent / "Annotations").is_dir() and root.name == "JPEGImages":
        return _from_folder(images, root.parent / "Annotations")
    return with_class_folders(images, root)


def with_class_folders(images: list[Path], root: Path) -> Listing:
    """Label the images by their top folders, if there are several."""
    folders = _class_folders(images, root)
    names = set(folders) - {""}
    if len(names) < 2:
        return Listing(images)
    if {name.lower() for name in names} <= _SPLITS:
        raise DataError(
            f"The folders in {root} ({some(sorted(names))}) look like parts of a data set, not "
            "classes. Name one of them as --data, or give --labels none to use all."
        )
    return _by_folder(images, [int(f) if f.isdecimal() else None for f in folders]
                      if all(name.isdecimal() for name in names)
                      else [ClassName(folder) or None for folder in folders])  # fmt: skip


def _by_folder(images: list[Path], labels: list[Any]) -> Listing:
    """List the images that have a class, and skip those in no class folder."""
    pairs = list(zip(images, labels, strict=True))
    return Listing(
        [image for image, label in pairs if label is not None],
        [label for label in labels if label is not None],
        skipped=[Skipped(p.name, "in no class folder") for p, label in pairs if label is None],
    )


def with_class_list(images: list[Path], root: Path, text: str, file: Path) -> Listing | None:
    """Label the images by their top folders, if the file's `text` lists those folders."""
    folders = _class_folders(images, root)
    classes = class_lists.folder_classes(text, file, set(folders) - {""})
    stems = {key(image.stem) for image in images}
    if classes is None or (
        # An `id,label` list of numbered images names numbered folders as well.
        len(stems) == len(images) > len(set(folders))
        and stems <= {key(name) for name, _ in classes}
    ):
        return None
    names = tuple(name for name, _ in sorted(classes, key=lambda numbered: numbered[1]))
    if sorted(number for _, number in classes) == list(range(len(classes))):
        by_key: dict[str, Any] = {key(name): ClassName(name) for name in names}
    else:  # with gaps, or counting from 1: they are labels like any other numbers
        by_key, names = {key(name): number for name, number in classes}, ()
    listing = _by_folder(images, [by_key[key(folder)] if folder else None for folder in folders])
    return replace(listing, class_names=names or None, label_files=[file])


def _class_names(folder: Path) -> tuple[str, ...] | None:
    """Read a class list in this folder or the one above, if there is one."""
    for file in (place / name for place in (folder, folder.parent) for name in _CLASS_LISTS):
        if file.is_file():
            return class_lists.class_names(read_text(file), file)
    return None


def _from_folder(images: list[Path], folder: Path) -> Listing:
    """Pair the images with a folder of VOC files, YOLO texts, masks or target images."""
    if files := find_files(folder, [".xml"]):
        return _joined(images, boxes.read_voc(files, _class_names(folder)), folder)
    texts = [file for file in find_files(folder, [".txt"]) if file.name not in _CLASS_LISTS]
    if text_files := _match(images, {file.with_suffix("").as_posix(): file for file in texts})[0]:
        listing = _with_yolo(images, [text_files.get(image) for image in images], folder)
        listing.class_names = _class_names(folder)
        return listing
    own = {image.resolve() for image in images}
    if files := [file for file in find_images(folder) if file.resolve() not in own]:
        named = {
            re.sub(r"[_-](mask|seg|label|gt)$", "", file.with_suffix("").as_posix()): file
            for file in files
        }
        labels: dict[str, Any]
        if are_photographs(files):
            labels = {name: TargetImage(partial(read_target, file)) for name, file in named.items()}
        else:
            read = mask_reader(files)
            labels = {name: Mask(partial(read, file), file) for name, file in named.items()}
        return _joined(images, Annotations(labels, _class_names(folder), files), folder)
    raise DataError(f"{folder} holds no YOLO text, VOC XML, masks or target images.")


def _keypoints_nearby(folder: Path) -> tuple[int, int] | None:
    """Read `kpt_shape` from the data.yaml of the data set that a folder is a part of."""
    for place in (folder, *folder.absolute().parents[:2]) if folder.is_dir() else ():
        with suppress(DataError):
            return yolo.read_data_yaml(place / "data.yaml").keypoints
    return None


def _with_yolo(
    images: list[Path],
    files: Sequence[Path | None],
    source: Path,
    keypoints: tuple[int, int] | None = None,
) -> Listing:
    """Read each image's YOLO labels. One without a file of labels has no objects."""
    listing, labels, bare = Listing([]), [], []
    keypoints = keypoints or _keypoints_nearby(source)
    for image, file in zip(images, files, strict=True):
        try:
            size = image_size(image)
        except DataError as error:
            listing.skipped.append(Skipped(image.name, str(error)))
            continue
        listing.images.append(image)
        if file and file.exists():
            labels.append(yolo.read_yolo(file, size, keypoints))
            listing.label_files.append(file)
        else:
            labels.append(Boxes([], []))  # type: ignore[arg-type]
            bare.append(image.name)
    if bare and not listing.label_files:
        raise DataError(f"No YOLO label was found for {source}. Name their folder as --labels.")
    if bare:
        log.warning("%d images have no label file and count as empty: %s.", len(bare), some(bare))
    listing.labels = labels
    return listing


def _noun(files: list[Path]) -> str:
    return "clip" if files and files[0].suffix.lower() in AUDIO_SUFFIXES else "image"


def _joined(images: list[Path], annotations: Annotations, source: Path) -> Listing:
    """Pair the images with annotations by name, and skip those that have no partner."""
    label_of, absent = _match(images, annotations.labels)
    noun = _noun(images)
    if not label_of:
        raise DataError(
            f"{source} labels none of the {noun}s: it names {some(annotations.labels, 2)}, and "
            f"they are called {some((image.name for image in images), 2)}. Check --labels."
        )
    kept = [image for image in images if image in label_of]
    skipped = [Skipped(image.name, NO_LABEL) for image in images if image not in label_of]
    folder = f"{source.as_posix()}/"
    skipped += [Skipped(name.removeprefix(folder), f"labelled, but no {noun}") for name in absent]
    labels = [label_of[image] for image in kept]
    return Listing(kept, labels, annotations.class_names, skipped, annotations.files)


def _match(images: list[Path], labels: dict[str, Any]) -> tuple[dict[Path, Any], list[str]]:
    """Give each label to the image whose path ends most like its name. Also list the rest."""
    by_ending: dict[tuple[str, ...], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for image in images:
        parts = _backwards(str(image.absolute()))
        for depth in range(1, len(parts) + 1):
            by_ending[parts[:depth]][image.name].append(image)
    matched: dict[Path, Any] = {}
    best: dict[Path, tuple[int, bool]] = {}
    names: dict[Path, str] = {}
    absent = []
    for name, label in labels.items():
        parts = _backwards(name)
        depth = next((n for n in range(len(parts), 0, -1) if parts[:n] in by_ending), 0)
        if not depth:
            absent.append(name)
            continue
        alike = by_ending[parts[:depth]]
        exact = alike.get(re.split(r"[\\/]", name)[-1])
        options = exact or [path for same in alike.values() for path in same[:2]]
        likeness, image = (depth, bool(exact)), options[0]
        if len(options) > 1 or best.get(image) == likeness:
            noun = _noun(images)
            raise DataError(
                f"The label for {name} could belong to more than one {noun}, or {image} has "
                f"two. Put each {noun}'s folder in its name, or name one folder of labels."
            )
        if likeness > best.get(image, (0, False)):
            matched[image], best[image] = label, likeness
            names[image], name = name, names.get(image, "")
        absent += filter(None, [name])  # the one that fits less well
    return matched, absent


def _backwards(name: str) -> tuple[str, ...]:
    """Split a path into its stem and then each folder above it, ignoring case."""
    *folders, last = re.split(r"[\\/]+", unicodedata.normalize("NFKC", name).casefold().strip())
    stem, dot, suffix = last.rpartition(".")
    return (stem if dot + suffix in SAMPLE_SUFFIXES else last, *reversed(folders))
