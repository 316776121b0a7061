"""Finds and decodes image files."""

import logging
import os
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from narrowgauge.data.geometry import Size
from narrowgauge.data.image_steps import MAX_PIXELS, check_pixels
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

# The formats are named, so that no file reaches a Pillow plug-in that starts another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .jp2 .avif "  # noqa: SIM905
    ".heic .heif".split()  # Pillow cannot read these two; listed so that they are reported
)
_JPEG_END = b"\xff\xd9"
_QUARTER_TURNS = (5, 6, 7, 8)
_MASKS_TO_JUDGE_BY = 32
_MOST_MASK_COLOURS = 64


def find_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """List the files with these suffixes by name, without hidden ones or archivers' litter."""

    def refuse(cause: OSError) -> None:
        raise DataError(f"Cannot read the folder {cause.filename}: {cause.strerror}.") from cause

    files = []
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        real = here.resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX", "@eaDir"))
            and not real.is_relative_to((here / name).resolve())  # a link that leads in a circle
        ]
        files += [here / name for name in names if not name.startswith(".")]
    wanted = (file for file in files if file.suffix.lower() in suffixes)
    return sorted(wanted, key=lambda file: file.parts)


def find_images(folder: Path) -> list[Path]:
    """List every file under a folder that has an image's suffix, readable or not."""
    return find_files(folder, IMAGE_SUFFIXES)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image. Any failure becomes a DataError whose text follows the file's name."""
    try:
        if not path.is_file():
            raise DataError("no such file")
        with Image.open(path, formats=_readable_formats()) as image:
            check_pixels((image.height, image.width))
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as cause:
        raise DataError(f"over the limit of {MAX_PIXELS:,} pixels") from cause
    except UnidentifiedImageError as cause:
        raise DataError("not an image in a known format") from cause
    except (OSError, SyntaxError, ValueError, EOFError) as cause:
        raise DataError(getattr(cause, "strerror", None) or str(cause)) from cause


def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def why_unreadable(path: Path) -> str | None:
    """Say what is wrong with an image file, or return None. It reads as little as it can."""
    try:
        with warnings.catch_warnings(action="ignore"), _opened(path) as image:
            if image.format == "PNG":
                image.verify()
            elif image.format != "JPEG" or not _ends_whole(path):
                image.load()
    except DataError as error:
        return str(error)
    return None


def _ends_whole(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-len(_JPEG_END), os.SEEK_END)
        return file.read() == _JPEG_END


def pixel_count(path: Path) -> int:
    """Return the number of pixels in an image file, from its header alone."""
    with _opened(path) as image:
        return image.width * image.height


def image_size(path: Path) -> Size:
    """Return the upright image's height and width, from its header alone."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.width, image.height) if turned else (image.height, image.width)


def rgb_pixels(image: Image.Image) -> Array:
    """Return an image's pixels upright, in 8-bit RGB, without alpha."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise DataError("floating-point pixels have no fixed range; save them as .npy")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def decode_pillow(path: Path) -> Array:
    """Decode an image file with Pillow, upright and in RGB."""
    with _opened(path) as image:
        return rgb_pixels(image)


def decode_opencv(path: Path) -> Array:
    """Decode an image file with OpenCV, in BGR, as `cv2.imread` does."""
    with _opened(path):  # for the limit on its size
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise DataError("OpenCV cannot decode it; use the reader pillow_imread")
    return pixels


def are_photographs(files: Sequence[Path]) -> bool:
    """Say whether these files hold more shades than masks hold classes."""
    for file in random.Random(0).sample(files, min(len(files), _MASKS_TO_JUDGE_BY)):
        with suppress(DataError), _opened(file) as image:  # reading it as a label names the fault
            if image.mode != "P" and not image.mode.startswith("I"):
                most = min(_MOST_MASK_COLOURS, max(8, image.width * image.height // 2))
                if image.getcolors(most) is None:
                    return True
    return False


def read_target(path: Path) -> Array:
    """Read a target image as RGB, or as one channel if the file is grey."""
    try:
        with _opened(path) as image:
            return rgb_pixels(image)[..., : 1 if Image.getmodebase(image.mode) == "L" else 3]
    except DataError as error:
        raise DataError(f"Cannot use the target image {path}: {error}.") from error


def mask_reader(files: Sequence[Path]) -> Callable[[Path], Array]:
    """Choose how to read these masks. 255 is ignored, but is class 1 in black and white ones."""
    seen: set[int] = set()
    for file in files:  # all of them: a class that few masks hold would be taken for background
        seen.update(np.unique(read_mask(file)).tolist())
        if not seen <= {0, 255}:
            return read_mask
    if 255 not in seen:
        return read_mask
    logging.getLogger(__name__).warning("The masks are black and white, so white is class 1.")
    return lambda file: (read_mask(file) > 127).astype(np.uint8)


def read_mask(path: Path) -> Array:
    """Read class indices from a grey or palette image."""
    try:
        with _opened(path) as image:
            if image.format == "JPEG":
                raise DataError("JPEG changes class indices; save masks as PNG")
            mask = np.asarray(ImageOps.exif_transpose(image))
            if mask.ndim == 3 and mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
                raise DataError("it holds colours; save class indices as a grey or palette PNG")
    except DataError as error:
        raise DataError(f"Cannot use the mask {path}: {error}.") from error
    mask = mask[..., 0] if mask.ndim == 3 else mask
    return (mask > 0).astype(np.uint8) if mask.dtype == bool else mask
