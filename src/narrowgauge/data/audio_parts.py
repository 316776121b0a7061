"""Reads the parts of long recordings in any order, and decodes each recording only once.

A compressed file cannot be entered in the middle and give the same samples. So the first request
for a part decodes the whole recording into a scratch file, from which the others are then served.
"""

import weakref
from functools import cache
from pathlib import Path

from narrowgauge.data.audio import naming_clip
from narrowgauge.data.audio_files import decode_parts
from narrowgauge.data.dataset import hash_arrays
from narrowgauge.data.spool import GIB, NoRoomError, Slot, Spool
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

CACHE_LIMIT = 8 * GIB


class _Cache:
    """Decoded parts by their fingerprints, so that none can be stale."""

    def __init__(self) -> None:
        self.spool = Spool(CACHE_LIMIT)
        self.slots: dict[bytes, Slot] = {}
        weakref.finalize(self, self.spool.close)


@cache
def _cache() -> _Cache:
    """Return this process's cache. Passages are sent to workers, so they cannot carry one."""
    return _Cache()


def forget_parts() -> None:
    """Free the scratch file."""
    _cache.cache_clear()


def part_fingerprint(part: Array) -> bytes:
    """Return the hash by which `read_part` finds this part."""
    return hash_arrays({"sound": part})


def read_part(path: Path, rate: int, length: int, fingerprint: bytes) -> Array:
    """Return the part with this fingerprint, of those that `decode_parts` gives."""
    known = _cache()
    if slot := known.slots.get(fingerprint):
        return known.spool.get(slot)
    wanted = None
    with naming_clip(path):
        for part in decode_parts(path, rate, length):
            own = part_fingerprint(part)
            _remember(own, part)
            if own == fingerprint:
                wanted = part
        if wanted is None:
            raise DataError("it has changed since the command started")
    return wanted


def _remember(fingerprint: bytes, part: Array) -> None:
    """Keep a decoded part in the scratch file."""
    known = _cache()
    try:
        if fingerprint not in known.slots:
            known.slots[fingerprint] = known.spool.put(part)
    except NoRoomError:
        # Start afresh, since the recording at hand is the likeliest to be asked for next.
        forget_parts()
