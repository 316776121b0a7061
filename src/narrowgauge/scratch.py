"""Scratch folders that outlast no process, and clear messages when they are full."""

import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from narrowgauge.errors import OptionError


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Should this process be killed, a later one removes it."""
    try:
        folder = own_folder(Path(tempfile.gettempdir()), "narrowgauge")
    except OSError as cause:
        raise OptionError(
            f"Cannot make a scratch folder: {cause.strerror or cause}. "
            "Free some space, or set TMPDIR to another folder."
        ) from cause
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing_scratch(scratch: Path, *other_failures: type[Exception]) -> Iterator[None]:
    """Turn a failure to write into the scratch folder into a message that names the fix."""
    failures: tuple[type[Exception], ...] = (OSError, *other_failures)
    try:
        yield
    except failures as cause:
        reason = getattr(cause, "strerror", None) or str(cause).strip().splitlines()[-1]
        raise OptionError(
            f"Cannot write a scratch file in {scratch.parent}: {reason}. "
            "Free some space, or set TMPDIR to another folder."
        ) from cause


def own_folder(
    parent: Path, word: str, may_remove: Callable[[Path], bool] = lambda folder: True
) -> Path:
    """Make a private folder that is named after this process, and remove those of dead ones."""
    place = platform.node()
    with suppress(OSError):  # containers may share a folder and a name, but not process numbers
        place += str(Path("/proc/self/ns/pid").readlink())
    prefix = f"{word}-{zlib.crc32(place.encode()):08x}-"
    leftovers = list(parent.glob(f"{prefix}*"))
    folder = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent))
    for leftover in leftovers:
        import psutil

        process = leftover.name.removeprefix(prefix).partition("-")[0]
        with suppress(OSError):  # another run may be removing it too
            is_dead = process.isdecimal() and not psutil.pid_exists(int(process))
            if is_dead and leftover.lstat().st_uid == folder.stat().st_uid and may_remove(leftover):
                shutil.rmtree(leftover, ignore_errors=True)
    return folder
