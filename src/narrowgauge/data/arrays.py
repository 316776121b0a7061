"""Presents arrays as samples, wherever they are stored."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from narrowgauge.data.dataset import Dataset, SeenImage, hash_arrays
from narrowgauge.data.fitting import CHANNEL_COUNTS, check_finite, fit_all, image_layout
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.image_steps import StagedImage, Step
from narrowgauge.data.images import check_open_size, image_port, laid_out, preparing, seen
from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array, Port


class ArraySamples(Dataset):
    """Samples whose arrays `fetch` gives by input name. `steps` preprocess one as an image."""

    def __init__(
        self,
        count: int,
        fetch: Callable[[int], Mapping[str, Array]],
        ports: Sequence[Port],
        steps: Sequence[Step] | None,
    ) -> None:
        super().__init__()
        self._fetch, self._ports, self._steps = fetch, ports, steps
        self._fingerprints = [self._check(index) for index in range(count)]
        if count and steps is None:
            self._check_for_raw_pixels()

    def __len__(self) -> int:
        return len(self._fingerprints)

    def fingerprint(self, index: int) -> bytes:
        return self._fingerprints[index]

    def likenesses(self) -> Iterator[tuple[Hashable, SeenImage | None]]:
        first = self.prepare(0).inputs
        able = [port for port in self._ports if _holds_image(port, first[port.name])]
        if not able:
            return super().likenesses()
        images = (seen(sample, able[0]) for sample in self.read(range(len(self))))
        return zip(self._fingerprints, images, strict=True)

    def prepare(self, index: int) -> Sample:
        name, arrays = f"sample {index}", dict(self._fetch(index))
        details: dict[str, Any] = {}
        if self._steps is not None:
            port = image_port(self._ports)
            with preparing(name):
                image = _as_image(arrays[port.name])
                for step in self._steps:
                    image = step(image)
                check_open_size(image, port)
            arrays[port.name], details["geometry"] = laid_out(image, port), image.geometry
        inputs = fit_all(arrays, self._ports, name)
        return Sample(name, inputs, details=self._details(inputs) | details)

    def _check(self, index: int) -> bytes:
        """Check and fingerprint one sample up front, so that a bad one cannot end a long run."""
        arrays = self._fetch(index)
        if self._steps is None:
            fit_all(arrays, self._ports, f"sample {index}")
        for name, array in arrays.items() if self._steps is not None else ():
            check_finite(array, name, f"sample {index}")
        return hash_arrays(arrays)

    def _details(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """Work out the token mask and the image geometry that metrics need."""
        details: dict[str, Any] = {}
        for port in self._ports:
            array = inputs[port.name]
            if "attention_mask" in port.name and array.ndim == 2 and array.min(initial=0) >= 0:
                details.setdefault("token_mask", array > 0)
            elif array.ndim == 4 and (layout := image_layout(port)):
                size = array.shape[2:] if layout.channels_first else array.shape[1:3]
                details.setdefault("geometry", Geometry(size, size))
        return details

    def _check_for_raw_pixels(self) -> None:
        """Refuse integer pixels, which need preprocessing as files do. Floats are fed as given."""
        arrays = self._fetch(0)
        for port in self._ports:
            array = arrays[port.name]
            if len(port.shape or ()) != 4 or not image_layout(port) or port.dtype.kind != "f":
                continue
            is_in_range = array.size and array.min() >= 0 and 32 < array.max() <= 255
            if not is_in_range or (array % 1).any():
                continue
            advice = (
                "If the model wants them normalised, give --preprocess; if not, --preprocess raw."
            )
            if array.dtype.kind in "iu":
                raise DataError(
                    f"The data for {port.name} is {array.dtype} pixels from 0 to 255, and the "
                    f"model takes {port.dtype}. {advice}"
                )
            logging.getLogger(__name__).warning(
                "The data for %s looks like pixels from 0 to 255, and is fed as it is. %s",
                port.name,
                advice,
            )


def _holds_image(port: Port, array: Array) -> bool:
    """Say whether an array is an image. One with no channel axis is more often audio features."""
    layout = image_layout(port)
    if array.dtype.kind not in "fiu" or not array.size:
        return False
    return bool(layout and layout.channels == 3) or (
        array.ndim == 4 and bool(layout or not port.shape)
    )


def _as_image(array: Array) -> StagedImage:
    """Arrange an array as height, width and channels, or refuse it if it is no image."""
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, -1)
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] not in CHANNEL_COUNTS:
        raise DataError(f"--preprocess needs an image, and its shape is {list(array.shape)}")
    return StagedImage.of(np.ascontiguousarray(np.atleast_3d(array)[..., :3]))
