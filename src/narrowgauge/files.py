"""Finding input files, and making scratch folders."""

import errno
import hashlib
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from narrowgauge import checkpoints, hub
from narrowgauge.errors import DataError, ModelError, NarrowgaugeError, OptionError

PathLike: TypeAlias = str | os.PathLike[str]

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a disk or a quota that is full."""


def locate(source: PathLike, what: str, error: type[NarrowgaugeError] = ModelError) -> Path:
    """The local file for a path or an `hf://` address.

    From the Hub, a `what` that ends in "model" comes with all that it needs, and data (whose
    `error` is DataError) may be a folder. An export's folder stands for its one model.
    """
    is_model = what.endswith("model")
    if os.fspath(source).startswith(hub.PREFIX):
        other = hub.fetch_data if error is DataError else hub.fetch_file
        try:
            return (hub.fetch_model if is_model else other)(os.fspath(source))
        except hub.HubError as cause:
            raise error(str(cause)) from cause
    path = Path(source).expanduser()
    if path.is_dir():
        if is_model and (name := checkpoints.only_model(path)):
            return path / name
        steps = checkpoints.folder_export_steps(path) if is_model else None
        raise error(f"The {what} {path} is a folder. {steps or 'Name the file inside it.'}")
    if not path.exists():
        raise error(f"The {what} {path} does not exist. Check the path.")
    return path


def sha256_of(*files: Path) -> str:
    """Return the SHA-256 of the files' bytes in turn. For one file, sha256sum prints the same."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as handle:
            while chunk := handle.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def bytes_in_folder(folder: Path) -> int:
    """Return the total size of the files in a folder, at any depth."""
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that, should this process be killed, a later one removes."""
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
            f"Cannot write a scratch model in {scratch.parent}: {reason}. "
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
