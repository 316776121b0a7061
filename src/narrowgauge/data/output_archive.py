"""Saves a model's outputs as an .npz file, without holding them in memory."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array


class _Column:
    """One output's values for all samples, kept in a scratch file."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.rows: list[tuple[np.dtype[Any], tuple[int, ...]]] = []

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Return the shape with the samples on the first axis, or None where they differ."""
        if len(set(self.rows)) > 1:
            return None
        first_shape = self.rows[0][1]
        return (len(self.rows), *(first_shape[1:] if first_shape[:1] == (1,) else first_shape))


class OutputArchive:
    """Collects each sample's outputs, and saves them at the end."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._columns: dict[str, _Column] = {}

    def add(self, outputs: Mapping[str, Array]) -> None:
        """Add one sample's outputs."""
        for name, value in outputs.items():
            array = _plain(name, value)
            file = self._scratch / f"output{len(self._columns)}"
            column = self._columns.setdefault(name, _Column(file))
            column.rows.append((array.dtype, array.shape))
            with column.file.open("ab") as spool:
                spool.write(array.tobytes())

    def save(self, path: Path) -> dict[str, tuple[str, tuple[int, ...] | None]]:
        """Write the archive, and return each output's type and shape."""
        with zipfile.ZipFile(path, "w") as archive:
            for name, column in self._columns.items():
                with column.file.open("rb") as spool:
                    _write(archive, name, column, spool)
        return {name: (str(saved.rows[0][0]), saved.shape) for name, saved in self._columns.items()}


def _plain(name: str, value: Any) -> Array:
    """Return an output as an array that needs no pickling, or refuse it."""
    if not isinstance(value, np.ndarray):
        raise ModelError(
            f"The output {name!r} is a sequence or a map, which an .npz file cannot hold. "
            "Export the model with tensors as outputs."
        )
    return value.astype(str) if value.dtype.kind == "O" else value


def _write(archive: zipfile.ZipFile, name: str, column: _Column, spool: IO[bytes]) -> None:
    """Write one output to the archive, as a single array or as one for each sample."""

    def entry(key: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> IO[bytes]:
        file = archive.open(f"{key}.npy", "w", force_zip64=True)
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        return file

    if shape := column.shape:
        with entry(name, column.rows[0][0], shape) as file:
            shutil.copyfileobj(spool, file)
        return
    for position, (dtype, own_shape) in enumerate(column.rows):
        with entry(f"{name}/{position}", dtype, own_shape) as file:
            file.write(spool.read(dtype.itemsize * int(np.prod(own_shape))))
