"""Keeps arrays in a scratch file instead of in memory."""

import shutil
import tempfile
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

GIB = 2**30
SCRATCH_LIMIT = 32 * GIB


def scratch_room(limit: int = SCRATCH_LIMIT) -> int:
    """Return the bytes that one scratch file may take, at most half of the free space."""
    return min(limit, shutil.disk_usage(tempfile.gettempdir()).free // 2)


class NoRoomError(DataError):
    """Raised when the scratch file cannot take another array."""

    def __init__(self, what: str, room: int) -> None:
        super().__init__(
            f"{what} would take more than {room / GIB:.1f} GiB of scratch space in "
            f"{tempfile.gettempdir()} (the limit is {SCRATCH_LIMIT // GIB} GiB, or half of what is "
            "free). Use fewer samples, or set TMPDIR to a folder with more room."
        )


@dataclass(frozen=True, slots=True)
class Slot:
    """Where a spool keeps one array."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spool:
    """A scratch file of arrays. It has no name, so it goes away even if the process is killed."""

    def __init__(self, limit: int = SCRATCH_LIMIT) -> None:
        self._file = tempfile.TemporaryFile(prefix="narrowgauge-")  # noqa: SIM115
        self._room = scratch_room(limit)
        self._used = 0
        self._lock = threading.Lock()

    def put(self, array: Array) -> Slot:
        """Store an array, and return the slot by which `get` finds it."""
        with self._lock:
            if self._used + array.nbytes > self._room:
                raise NoRoomError("The samples", self._room)
            slot = Slot(self._used, array.dtype, array.shape)
            try:
                self._file.seek(slot.offset)
                self._file.write(array.tobytes())
                self._file.flush()
            except OSError as cause:
                raise NoRoomError("The samples", self._used) from cause
            self._used += array.nbytes
            return slot

    def get(self, slot: Slot) -> Array:
        array = np.empty(slot.shape, slot.dtype)
        with self._lock:
            self._file.seek(slot.offset)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def close(self) -> None:
        with self._lock:
            self._file.close()
