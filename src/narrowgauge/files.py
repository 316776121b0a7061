"""Finding input files, and writing outputs whole or not at all."""

import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from narrowgauge import checkpoints, hub
from narrowgauge.errors import DataError, ModelError, NarrowgaugeError, OptionError

PathLike: TypeAlias = str | os.PathLike[str]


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


def check_output(output: Path, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any work is done, an output that is an input or cannot be written."""
    if output.is_dir():
        raise OptionError(f"The output {output} is a folder. Name a file.")
    for source in inputs:
        if output.exists() and Path(source).exists() and output.samefile(source):
            raise OptionError(f"The output {output} is also an input. Choose another name.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OptionError(f"Cannot write {output}: {folder} is not a writable folder.")


@contextmanager
def staged(output: Path, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a scratch path with the output's name, and move it into place on success.

    Files written beside it (external weights, a .bin) are moved too, the named one last.
    """
    inputs = tuple(inputs)
    check_output(output, inputs)
    scratch = None
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = _own_folder(output.parent, ".narrowgauge")
        yield scratch / output.name
        written = sorted(scratch.iterdir(), key=lambda file: file.name == output.name)
        for file in written:
            check_output(output.with_name(file.name), inputs)
        for file in written:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            file.replace(output.with_name(file.name))
    except OSError as cause:
        raise OptionError(
            f"Cannot write {output}: {cause.strerror or cause}. Choose another place for it."
        ) from cause
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)


def bytes_in_folder(folder: Path) -> int:
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


def check_output_folder(output: Path, names: Collection[str], inputs: Iterable[Path]) -> None:
    """Refuse a folder whose replacement by one with these files would lose anything else."""
    place = output.resolve()
    for source in map(Path.resolve, inputs):
        if source.is_relative_to(place) or place.is_relative_to(source):
            raise OptionError(f"The output {output} overlaps the input {source}. Choose another.")
    if output.exists() and not output.is_dir():
        raise OptionError(f"The output {output} is a file, but a folder is to be written.")
    found = (each.relative_to(output).as_posix() for each in output.rglob("*") if not each.is_dir())
    for name in sorted(set(found) - set(names)):
        raise OptionError(
            f"The output folder {output} holds {name}, which is no part of this model. "
            "Name a new folder."
        )
    check_output(place.with_name(f"{place.name}.part"))


@contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder, which on success takes the output's place in one step.

    Files written beside it are moved too, just before.
    """
    place, scratch = output.resolve(), None
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        scratch = _own_folder(place.parent, ".narrowgauge")
        (folder := scratch / place.name).mkdir()
        yield folder
        for file in filter(Path.is_file, scratch.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        beside = list(filter(Path.is_file, scratch.iterdir()))
        if place.exists():  # no rename replaces a folder that holds files
            place.replace(scratch / f"{place.name}.old")
        for file in beside:
            file.replace(place.with_name(file.name))
        folder.replace(place)
    except OSError as cause:
        raise OptionError(
            f"Cannot write {output}: {cause.strerror or cause}. Choose another place for it."
        ) from cause
    finally:
        if scratch is not None:
            if (old := scratch / f"{place.name}.old").exists() and not place.exists():
                old.replace(place)
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that, should this process be killed, a later one removes."""
    try:
        folder = _own_folder(Path(tempfile.gettempdir()), "narrowgauge")
    except OSError as cause:
        raise OptionError(
            f"Cannot make a scratch folder: {cause.strerror or cause}. "
            "Free some space, or set TMPDIR to another folder."
        ) from cause
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _own_folder(parent: Path, word: str) -> Path:
    """Named after this process, so that those of dead ones can be told and removed."""
    place = platform.node()
    with suppress(OSError):  # containers may share a folder and a name, but not process numbers
        place += str(Path("/proc/self/ns/pid").readlink())
    prefix = f"{word}-{zlib.crc32(place.encode()):08x}-"
    for left in parent.glob(f"{prefix}*"):
        import psutil

        owner = left.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(left, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent))
