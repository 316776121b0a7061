"""Presents image files as samples."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data.dataset import Dataset, SeenImage, Skipped, hash_arrays
from narrowgauge.data.fitting import fit_all, image_layout
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.image_files import pixel_count, why_unreadable
from narrowgauge.data.image_steps import StagedImage, Step
from narrowgauge.data.limits import MOST_PIXELS_AT_ONCE
from narrowgauge.data.samples import Sample
from narrowgauge.data.spool import GIB, NoRoomError, Slot, Spool
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array, Port, shape_text

CACHE_LIMIT = 8 * GIB


def image_port(ports: Sequence[Port]) -> Port:
    """Find the input that the image feeds."""
    able = [port for port in ports if port.shape is None or image_layout(port)]
    if not able:
        takes = ", ".join(f"{port.name} {shape_text(port.shape or ())}" for port in ports)
        raise DataError(
            f"The data is images, but the model takes {takes or 'no input'}. "
            "Give its inputs as an .npz file, or with --reader."
        )
    return max(able, key=lambda port: len(port.shape or ()))


def laid_out(image: StagedImage, port: Port) -> Array:
    """Return the pixels with their channels where the input has them, or first if unknown."""
    layout = image_layout(port)
    if layout and not layout.channels_first:
        return image.pixels
    return np.moveaxis(image.pixels, -1, 0)


def _has_open_size(port: Port) -> bool:
    layout = image_layout(port)
    return not (layout and layout.height and layout.width)


def check_open_size(image: StagedImage, port: Port) -> None:
    """Raise a DataError with a reason if the model takes any size and this one is too large."""
    height, width = image.size
    if _has_open_size(port) and height * width > MOST_PIXELS_AT_ONCE:
        raise DataError(
            f"the model would get {width}×{height} pixels, over the limit of "
            f"{MOST_PIXELS_AT_ONCE:,}; resize it with --preprocess"
        )


def seen(sample: Sample, port: Port) -> SeenImage:
    """Return the image that a sample feeds to this input."""
    array = sample.inputs[port.name]
    pixels = array[(0,) * (array.ndim - 3)] if array.ndim >= 3 else np.atleast_3d(array)
    layout = image_layout(port)
    first = layout.channels_first if layout else len(pixels) <= pixels.shape[-1]
    rest = {name: array for name, array in sample.inputs.items() if name != port.name}
    rest.pop("pixel_mask", None)
    return SeenImage(
        np.moveaxis(pixels, 0, -1) if first else pixels, hash_arrays(rest) if rest else b""
    )


@contextmanager
def preparing(sample: str) -> Iterator[None]:
    """Add the sample's name to the bare reason that a decoder or a step fails with."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot prepare {sample}: {str(error).rstrip('.')}.") from error


class ImageSamples(Dataset):
    """Image files as samples. Those that cannot be read are skipped up front."""

    def __init__(
        self,
        files: Sequence[Path],
        labels: Sequence[Any] | None,
        decoder: Callable[[Path], Array],
        steps: Sequence[Step],
        ports: Sequence[Port],
        extra_inputs: Callable[[StagedImage], Mapping[str, Array]] | None = None,
    ) -> None:
        super().__init__()
        self._decoder, self._steps, self._extra_inputs = decoder, steps, extra_inputs
        self._ports, self._port = ports, image_port(ports)
        faults = [why_unreadable(file) or self._why_too_large(file) for file in files]
        kept = [index for index, fault in enumerate(faults) if fault is None]
        self.sample_files = [files[index] for index in kept]
        self._root = _common_folder(files)
        self.files = list(files)
        self.labels = None if labels is None else [labels[index] for index in kept]
        self.skipped = [
            Skipped(self._name(file), fault)
            for file, fault in zip(files, faults, strict=True)
            if fault
        ]
        self._fingerprints: dict[int, bytes] = {}
        self._cached: dict[int, tuple[Slot, Geometry, int]] = {}
        self._cache_full = False
        self._cache = Spool(CACHE_LIMIT)
        self.resources.callback(self._cache.close)

    def __len__(self) -> int:
        return len(self.sample_files)

    def fingerprint(self, index: int) -> bytes:
        if index not in self._fingerprints:
            with preparing(str(self.sample_files[index])):
                self._decode(index)
        return self._fingerprints[index]

    def likenesses(self) -> Iterator[tuple[Hashable, SeenImage | None]]:
        for index, sample in enumerate(self.read(range(len(self)))):
            yield self.fingerprint(index), seen(sample, self._port)

    def prepare(self, index: int) -> Sample:
        file = self.sample_files[index]
        with preparing(str(file)):
            image, done = self._recall(index) if index in self._cached else self._decode(index)
            for step in self._steps[done:]:
                image = step(image)
            check_open_size(image, self._port)
        name = self._name(file)
        inputs = fit_all(self._arrays(image), self._ports, name)
        return Sample(name, inputs, details={"path": file, "geometry": image.geometry})

    def _why_too_large(self, file: Path) -> str | None:
        """Prepare a very large image now, to skip it if no step shrinks it for the model."""
        if not _has_open_size(self._port) or pixel_count(file) <= MOST_PIXELS_AT_ONCE:
            return None
        try:
            image = StagedImage.of(self._decoder(file))
            for step in self._steps:
                image = step(image)
            check_open_size(image, self._port)
        except DataError as error:
            return str(error)
        return None

    def _name(self, file: Path) -> str:
        return "/".join(file.parts[self._root :])

    def _recall(self, index: int) -> tuple[StagedImage, int]:
        slot, geometry, done = self._cached[index]
        return StagedImage(self._cache.get(slot), geometry), done

    def _decode(self, index: int) -> tuple[StagedImage, int]:
        """Decode and shrink an image, and cache that. Also return how many steps it has had."""
        image, done = StagedImage.of(self._decoder(self.sample_files[index])), 0
        self._fingerprints[index] = hash_arrays({"": image.pixels})
        kept = image, done
        for step in self._steps:
            before, image, done = image, step(image), done + 1
            if image.size != before.size or image.pixels.nbytes <= kept[0].pixels.nbytes:
                kept = image, done
        self._remember(index, *kept)
        return image, done

    def _remember(self, index: int, image: StagedImage, done: int) -> None:
        """Cache an image that has had `done` steps, unless the cache is full."""
        if self._cache_full:
            return
        try:
            self._cached[index] = self._cache.put(image.pixels), image.geometry, done
        except NoRoomError:
            self._cache_full = True
            logging.getLogger(__name__).warning(
                "The cache is full after %d images; the others are decoded each time.",
                len(self._cached),
            )

    def _arrays(self, image: StagedImage) -> dict[str, Array]:
        """Build all the model's inputs for one image."""
        arrays = {self._port.name: laid_out(image, self._port)}
        arrays.update(self._extra_inputs(image) if self._extra_inputs else {})
        for port in self._ports:
            if port.name in arrays:
                continue
            if port.name != "pixel_mask":
                raise DataError(
                    f"Images feed {self._port.name}, but the model also takes {port.name}. "
                    "Give all its inputs as an .npz file, or with --reader."
                )
            fixed = (port.shape or (None, None))[-2:]
            size = fixed[0] or image.size[0], fixed[1] or image.size[1]
            inside = np.ones((1, 1), np.uint8)
            arrays[port.name] = image.geometry.mask_to_network(inside, size, fill=0)
        return arrays


def _common_folder(files: Sequence[Path]) -> int:
    """Count the leading folders that all the paths share."""
    levels = list(zip(*(file.parent.parts for file in files), strict=False))
    return next((depth for depth, level in enumerate(levels) if len(set(level)) > 1), len(levels))
