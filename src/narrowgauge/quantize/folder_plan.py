"""The Plan of a folder: how each weight matrix is encoded, whichever files hold it."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import ConfigDict, Field, PositiveInt, field_validator

from narrowgauge.document import Document, Record
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.encodings import BY_NAME, Encoding
from narrowgauge.quantize.plan import Packed

_SLAB = 2**19
"""This many weights are worked on at once, since fresh memory costs more than the arithmetic."""
TINY = 1e-20
FUSE_NORMS, FUSE_ATTENTION = "fuse-norms", "fuse-attention"


class MatrixPlan(Record):
    """How one weight matrix is quantized.

    stored = round(weight × smoothing ÷ scale) + offset, and the input is divided by the smoothing.
    `block` is the group size.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    encoding: str
    block: PositiveInt
    smoothing: Packed | None = None
    scales: Packed | None = None
    """The scales, as (outputs, groups).

    Without them, each group's largest weight gets the lowest integer.
    """
    rounding_offsets: bytes | None = None
    """What GPTQ adds to rounding to nearest: an int8 for each weight, as (outputs, inputs), in
    zlib.
    """

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in BY_NAME:
            raise ValueError(f"{name!r} is not an encoding that this release knows")
        return name


class AudioTrim(Record):
    """Which positions of its window a speech encoder keeps. All but `stride` count positions."""

    positions: PositiveInt
    """The whole window."""
    stride: PositiveInt
    """The frames of features to a position."""
    margin: PositiveInt
    """What is kept after the sound ends."""
    tail: PositiveInt
    """What is kept at the window's end."""
    floor: PositiveInt
    """The least that is kept at the window's start."""
    longest: PositiveInt
    """A longer sound gets the whole window."""


class FolderPlan(Document):
    """Every decision about one folder. Layers that are not listed stay in float."""

    format_version: Literal[1, 2] = 1
    """The lowest version whose readers ignore nothing in it: 2 with a `trim` or a `platform`."""
    folder_sha256: str
    rewrites: tuple[str, ...]
    standard_operators: bool = False
    layers: dict[str, MatrixPlan]
    trim: AudioTrim | None = Field(None, exclude_if=lambda value: value is None)
    platform: str | None = Field(None, exclude_if=lambda value: value is None)
    """The platform whose file names the folder gets, where they differ from the original's."""

    @field_validator("rewrites")
    @classmethod
    def _are_known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in set(names) - {FUSE_NORMS, FUSE_ATTENTION}:
            raise ValueError(f"{name!r} is not a rewrite that this release knows")
        return names


@dataclass(frozen=True)
class Encoded:
    """A matrix as a writer stores it. Its arrays have a row for each output."""

    encoding: Encoding
    integers: Array
    scales: Array
    smoothing: Array | None

    @property
    def block(self) -> int:
        return int(self.integers.shape[1] // self.scales.shape[1])

    def restored(self, rows: slice | Array) -> Array:
        """Return the dequantized weights of these outputs."""
        weights = self.integers[rows] * np.repeat(self.scales[rows], self.block, axis=1)
        return np.asarray(weights if self.smoothing is None else weights / self.smoothing)


def limits_of(encoding: Encoding) -> tuple[int, int]:
    """Return the lowest and highest integer.

    Groups use the extra negative one, by signed scales.
    """
    highest = 2 ** (encoding.bits - 1) - 1
    return -highest - bool(encoding.blocks), highest


def slabs(matrix: Array, size: int = _SLAB) -> Iterator[slice]:
    """Yield slices of the matrix's rows, a few at a time."""
    step = max(1, size // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def plain_scales(weights: Array, block: int, encoding: Encoding) -> Array:
    """Return the scales of rounding to nearest, which clip nothing, as (outputs, groups)."""
    blocks = weights.reshape(len(weights), -1, block)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[..., None], axis=2)[..., 0]
    scales = (peaks if encoding.blocks else -np.abs(peaks)) / np.float32(limits_of(encoding)[0])
    return np.where(np.abs(scales) > TINY, scales, np.float32(TINY))


def nearest(weights: Array, scales: Array, encoding: Encoding) -> Array:
    """Round weights that are already smoothed to the nearest integers, as int8."""
    steps = weights.reshape(*scales.shape, -1) / scales[..., None]
    whole = np.clip(np.rint(steps, out=steps), *limits_of(encoding), out=steps)
    return np.asarray(whole.astype(np.int8).reshape(weights.shape))


def smoothed(weights: Array, smoothing: Array | None) -> Array:
    """Return the weights times their smoothing, in float32 with each row contiguous."""
    rows = np.ascontiguousarray(weights, np.float32)
    return rows if smoothing is None else np.asarray(rows * smoothing)


def pack_offsets(offsets: Array) -> bytes:
    """Compress rounding offsets.

    They are like noise, so Huffman coding alone is as good and quicker.
    """
    packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return packer.compress(offsets.data) + packer.flush()


def encode(weights: Array, plan: MatrixPlan) -> Encoded:
    """Apply a Plan to (outputs, inputs). Raises ValueError where it is not this matrix's."""
    encoding, (outputs, inputs) = BY_NAME[plan.encoding], weights.shape
    shape = outputs, inputs // plan.block
    for part, wanted in ((plan.scales, shape), (plan.smoothing, (inputs,))):
        if part is not None and (part.shape, part.dtype) != (wanted, np.float32):
            raise ValueError("its scales have another shape or type")
    if plan.block != encoding.block_for(inputs):
        raise ValueError("its blocks have another size")
    scales, integers = np.empty(shape, np.float32), np.empty(weights.shape, np.int8)
    for rows in slabs(weights):
        part = smoothed(weights[rows], plan.smoothing)
        given = plan.scales
        scales[rows] = plain_scales(part, plan.block, encoding) if given is None else given[rows]
        integers[rows] = nearest(part, scales[rows], encoding)
    if plan.rounding_offsets:
        try:
            offsets = zlib.decompressobj().decompress(plan.rounding_offsets, integers.size + 1)
        except zlib.error as cause:
            raise ValueError("its rounding offsets are damaged") from cause
        integers += np.frombuffer(offsets, np.int8).reshape(integers.shape)
    return Encoded(encoding, integers, scales, plan.smoothing)
