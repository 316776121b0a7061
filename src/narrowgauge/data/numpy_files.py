"""Reads .npz and .npy files one sample at a time. Nothing is unpickled."""

import math
import shutil
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from narrowgauge.data.arrays import ArraySamples
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.fitting import match_names
from narrowgauge.data.image_steps import Step
from narrowgauge.data.label_values import plain_labels
from narrowgauge.data.samples import Mask
from narrowgauge.data.spool import NoRoomError, scratch_room
from narrowgauge.errors import DataError
from narrowgauge.files import NO_ROOM
from narrowgauge.graph.tensor import Array, Port

LABEL_NAMES = ("labels", "label", "y", "targets", "target")

_ZIP_HEADER = struct.Struct("<26xHH")
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, TokenError, struct.error, zlib.error)
_MAPPING = threading.Lock()  # np.memmap moves the position of the file that it is given


class StoredArray:
    """An array in .npy form, of `size` bytes, at the file's present position."""

    def __init__(self, file: IO[bytes], size: int, name: str, one_sample: bool) -> None:
        start, self._file = file.tell(), file
        old = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)
        self.shape, self._by_column, self._dtype = header
        self._offset = file.tell()
        if self._dtype.hasobject or self._dtype.names:
            raise DataError(
                f"{name} holds Python objects or records, which are never unpickled. "
                "Save plain arrays: np.savez(file, input_name=array, labels=labels)."
            )
        if self._offset - start + math.prod(self.shape) * self._dtype.itemsize > size:
            raise EOFError("it is cut short")
        if self.shape[:1] == (0,) and not one_sample:
            raise DataError(f"{name} holds no samples: its shape is {list(self.shape)}.")

    def take(self, index: int | slice) -> Array:
        """Read one sample's part of the array. A scalar is the same for every sample."""
        if 0 in self.shape:  # an empty KV cache, say, has nothing to map
            return np.empty(self.shape, self._dtype)[index]
        # Mapped afresh each time: a lasting map would keep every page that it had read.
        with _MAPPING:
            order: Any = "F" if self._by_column else "C"
            mapped = np.memmap(self._file, self._dtype, "r", self._offset, self.shape or 1, order)
        return np.array(mapped[index if self.shape else 0])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn a failure to read a NumPy file into a DataError."""
    try:
        yield
    except (*_DAMAGE, zipfile.BadZipFile) as cause:
        if getattr(cause, "errno", None) in NO_ROOM:
            raise
        raise DataError(
            f"{path} is not a whole NumPy file ({cause}). Save it again with np.save or np.savez."
        ) from cause


def open_arrays(
    path: Path, resources: ExitStack, one_sample: bool = False
) -> dict[str, StoredArray]:
    """Open a NumPy file's arrays by name, unread. They last until `resources` closes."""
    with _reading(path):
        file = resources.enter_context(path.open("rb"))
        if file.peek(len(npy.MAGIC_PREFIX)).startswith(npy.MAGIC_PREFIX):
            return {path.stem: StoredArray(file, path.stat().st_size, str(path), one_sample)}
        with zipfile.ZipFile(file) as archive:
            members = [
                zip_info for zip_info in archive.infolist() if zip_info.filename.endswith(".npy")
            ]
            packed = sum(member.file_size for member in members if member.compress_type)
            if packed > (room := scratch_room()):
                raise NoRoomError(f"Unpacking {path}", room)
            return {
                member.filename.removesuffix(".npy"): StoredArray(
                    _unpacked(archive, member, resources)
                    if member.compress_type
                    else _at_member(file, member),
                    member.file_size,
                    f"{member.filename.removesuffix('.npy')} in {path}",
                    one_sample,
                )
                for member in members
            }


def _at_member(file: IO[bytes], member: zipfile.ZipInfo) -> IO[bytes]:
    file.seek(member.header_offset)
    file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
    return file


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, resources: ExitStack) -> IO[bytes]:
    """Unpack a compressed member of an archive into a scratch file."""
    scratch = resources.enter_context(tempfile.TemporaryFile(prefix="narrowgauge-"))  # noqa: SIM115
    with archive.open(member) as packed:
        shutil.copyfileobj(packed, scratch)
    scratch.seek(0)
    return scratch


def stored_labels(stored: StoredArray) -> list[Any]:
    """Read a label from each row. Planes of whole numbers are masks, read only when needed."""
    if len(stored.shape) >= 3 and stored.take(0).dtype.kind in "iub":
        return [Mask(partial(_plane, stored, index)) for index in range(stored.shape[0])]
    return plain_labels(list(np.atleast_1d(stored.take(slice(None)))))


def _plane(stored: StoredArray, index: int) -> Array:
    return np.squeeze(stored.take(index))


def _group_array(stored: dict[str, StoredArray], group: str | int, path: Path) -> Array:
    """Read the array that `--group-column` names."""
    if str(group) not in stored:
        raise DataError(
            f"{path} has no array {group!r} for --group-column. It has: {', '.join(stored)}."
        )
    return stored[str(group)].take(slice(None))


def _group_name(value: Array) -> str:
    return " ".join(np.ravel(value).astype(str))


def _inputs(
    stored: dict[str, StoredArray], ports: Sequence[Port], group: str | int | None, path: Path
) -> dict[str, str]:
    """Name each input's array. The array of groups feeds only an input of its own name."""
    taken = {port.name for port in ports}
    return match_names([n for n in stored if n != group or n in taken], ports, str(path))


def open_numpy_file(
    path: Path, ports: Sequence[Port], steps: Sequence[Step] | None, group: str | int | None
) -> Dataset:
    """Open a file that holds all the samples. `group` names the array of their groups."""
    with ExitStack() as resources:
        stored = open_arrays(path, resources)
        groups = None if group is None else np.atleast_1d(_group_array(stored, group, path))
        inputs = {port.name for port in ports}
        label_name = next((n for n in LABEL_NAMES if n in stored and n not in inputs), None)
        labels = stored.pop(label_name) if label_name and len(stored) > 1 else None
        names = _inputs(stored, ports, group, path)
        counts = {name: stored[name].shape[0] for name in names.values() if stored[name].shape}
        if labels is not None:
            counts[str(label_name)] = labels.shape[0] if labels.shape else 1
        if groups is not None:
            counts[str(group)] = len(groups)
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise DataError(
                f"The arrays in {path} differ in their number of samples: {lengths}. "
                "Put the samples on the first axis of each."
            )
        samples = ArraySamples(
            max(counts.values(), default=1),
            lambda index: {port: stored[name].take(index) for port, name in names.items()},
            ports,
            steps,
        )
        samples.labels = None if labels is None else stored_labels(labels)
        if groups is not None:
            samples.named_groups.append([_group_name(value) for value in groups])
        samples.files.append(path)
        samples.resources.enter_context(resources.pop_all())
        return samples


def open_numpy_folder(
    files: Sequence[Path],
    ports: Sequence[Port],
    steps: Sequence[Step] | None,
    group: str | int | None,
) -> Dataset:
    """Open files that hold one sample each."""

    def fetch(index: int) -> dict[str, Array]:
        with ExitStack() as resources:
            stored = open_arrays(files[index], resources, one_sample=True)
            names = _inputs(stored, ports, group, files[index])
            return {port: stored[name].take(slice(None)) for port, name in names.items()}

    def group_of(file: Path, name: str | int) -> str:
        with ExitStack() as resources:
            return _group_name(
                _group_array(open_arrays(file, resources, one_sample=True), name, file)
            )

    groups = [] if group is None else [[group_of(file, group) for file in files]]
    samples = ArraySamples(len(files), fetch, ports, steps)
    samples.named_groups += groups
    samples.sample_files = files
    samples.files += files
    return samples


def read_labels(path: Path, resources: ExitStack) -> list[Any]:
    """Read a NumPy file's labels from the array that is named so, or else from its only one."""
    stored = open_arrays(path, resources)
    names = [name for name in LABEL_NAMES if name in stored] or list(stored)
    if not names or (len(names) > 1 and names[0] not in LABEL_NAMES):
        raise DataError(f"{path} has no array called labels. Save them under that name.")
    return stored_labels(stored[names[0]])
