"""Reads YOLO text labels, and the data.yaml that may come with them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from narrowgauge.data.geometry import Size
from narrowgauge.data.image_files import find_images
from narrowgauge.data.samples import Boxes
from narrowgauge.data.tables import number
from narrowgauge.data.text_files import numbered_lines, read_text, read_yaml
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

_OVERHANG = 1.1  # tools let boxes reach a little past the edge


def read_yolo(file: Path, size: Size, keypoints: tuple[int, int] | None = None) -> Boxes:
    """Read one image's objects, in its pixels.

    With `keypoints`, their count and the numbers for each, those follow each box. Otherwise a
    longer line is a polygon.
    """
    rows: list[Array] = []
    for line, text in numbered_lines(read_text(file)):
        cells = re.split(r"\s*;\s*|,?\s+" if re.search(r"[\s;]", text) else ",", text.strip(",;"))
        values = [number(cell.strip('"').replace(",", ".")) for cell in cells]
        is_header = not rows and all(value is None for value in values)
        if text.startswith("#") or is_header:
            continue
        rows.append(np.array(values, float))
        if fault := _fault(rows[-1], keypoints):
            raise DataError(
                f"{file}, line {line}: {fault}. A YOLO label is a class, then the centre's x and "
                "y, the width and the height, as fractions of the image. Keypoints after those "
                "need `kpt_shape` in the data.yaml."
            )
    classes, scale = np.array([row[0] for row in rows]), np.array(size[::-1])
    outlines = [_outline(row[1:5] if keypoints else row[1:]) * scale for row in rows]
    boxes = np.array([[*outline.min(axis=0), *outline.max(axis=0)] for outline in outlines])
    if all(len(row) == 5 for row in rows):
        return Boxes(boxes, classes)
    if keypoints:
        points = np.array([np.resize(row[5:], keypoints) for row in rows])
        points[..., :2] *= scale
        return Boxes(boxes, classes, keypoints=points)
    most = max(map(len, outlines))
    padded = [np.pad(outline, [(0, most - len(outline)), (0, 0)], "edge") for outline in outlines]
    return Boxes(boxes, classes, outlines=np.array(padded))


def _outline(numbers: Array) -> Array:
    """Return a polygon's points, or the four corners of a box that is given by centre and size."""
    points = numbers.reshape(-1, 2)
    if len(points) > 2:
        return points
    return np.asarray(points[0] + points[1] / 2 * [(-1, -1), (1, -1), (1, 1), (-1, 1)])


def _fault(row: Array, keypoints: tuple[int, int] | None) -> str | None:
    """Say what is wrong with one line of labels, or return None."""
    if np.isnan(row).any():
        return "a field is not a number"
    if keypoints and len(row) != 5 + keypoints[0] * keypoints[1]:
        return f"it has {len(row)} fields, which is not a box and {keypoints[0]} keypoints"
    if not keypoints and (len(row) < 5 or len(row) % 2 == 0):
        return f"it has {len(row)} fields"
    if row[0] < 0 or row[0] % 1:
        return f"the class is {row[0]:g}"
    fractions = row[1:5] if keypoints else row[1:]
    return "a value lies outside 0 to 1" if np.abs(fractions).max() > _OVERHANG else None


def label_file(image: Path) -> Path:
    """Return the path of an image's labels: under `labels` in place of `images`, or beside it."""
    parts = image.absolute().with_suffix(".txt").parts
    if "images" in parts:
        last = len(parts) - 1 - parts[::-1].index("images")
        if (apart := Path(*parts[:last], "labels", *parts[last + 1 :])).exists():
            return apart
    return image.with_suffix(".txt")


@dataclass(frozen=True)
class DataYaml:
    """What a data.yaml says about its images and classes."""

    path: Path
    root: Path
    places: Sequence[str]
    class_names: tuple[str, ...] | None
    training_places: Sequence[str]
    keypoints: tuple[int, int] | None

    def training_images(self) -> list[Path]:
        """List the `train` images that are not also the others, if they have been downloaded."""
        with suppress(DataError):
            others = set(self.images())
            listed = (image for place in self.training_places for image in self._images_in(place))
            return [image for image in listed if image not in others]
        return []

    def images(self) -> list[Path]:
        if not self.places:
            raise DataError(f"{self.path} names no `val`, `test` or `train` images. Add one.")
        return [image for place in self.places for image in self._images_in(place)]

    def _images_in(self, place: str) -> list[Path]:
        """List the images in a folder or a list file that the data.yaml names."""
        place = place.replace("\\", "/")
        # Exported sets keep a `path` or a `../` that was true where they were made.
        here = self.path.parent
        options = [here / self.root / place, here.parent / self.root / place, here / place]
        path = next((o for o in (*options, here / place.removeprefix("../")) if o.exists()), None)
        if path is None:
            raise DataError(f"{self.path} names {options[0]}, which does not exist. Check `path`.")
        if path.is_dir():
            return find_images(path)
        return [path.parent / line for _, line in numbered_lines(read_text(path))]


def read_data_yaml(path: Path) -> DataYaml:
    """Read the class names, and the place of the `val` images, or else of `test` or `train`."""
    config = read_yaml(path)
    if not isinstance(config, dict) or not {"names", "val", "test", "train"} & set(config):
        raise DataError(f"{path} is not a YOLO data.yaml: it has no `val` or `names`.")
    places = config.get("val") or config.get("test") or config.get("train") or []
    names = config.get("names")
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index), index) for index in range(len(names))]
    match config.get("kpt_shape"):
        case None:
            keypoints = None
        case [int(count), int(numbers)] if count > 0 and numbers in (2, 3):
            keypoints = count, numbers
        case shape:
            raise DataError(f"{path} has the kpt_shape {shape}. Write it as [17, 3], or [17, 2].")
    return DataYaml(
        path,
        Path(str(config.get("path") or "")),
        _listed(places),
        tuple(map(str, names)) if isinstance(names, list) else None,
        _listed(config.get("train") or []),
        keypoints,
    )


def _listed(places: object) -> list[str]:
    return [str(place) for place in (places if isinstance(places, list) else [places])]
