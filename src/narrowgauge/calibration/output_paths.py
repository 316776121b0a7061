"""Works out the path that --output or --output-dir asks for, and the format that it picks."""

from pathlib import Path

from narrowgauge import checkpoints, hub
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike
from narrowgauge.formats.detection import SUFFIXES


def output_for(model: Path, format: str, output: PathLike | None, folder: PathLike | None) -> Path:
    """Return the output of a model file, which by default is `<stem>_i8` in the current folder."""
    _refuse_both(output, folder)
    if folder is not None and names_a_model_file(folder):
        output = folder  # to most people, -o names a file
    if output is not None:
        return Path(output).expanduser()
    return Path(folder or "").expanduser() / f"{model.stem}_i8{SUFFIXES[format]}"


def folder_for(model: str, output: PathLike | None, folder: PathLike | None) -> Path:
    """Return the output of a model that is a folder."""
    _refuse_both(output, folder)
    original = Path(model).expanduser().resolve()
    if folder is None and Path.cwd().is_relative_to(original):
        folder = original.parent
    stem = original.name.partition("@")[0]
    place = Path(Path(folder or "") / f"{stem}_i8" if output is None else output).expanduser()
    if names_a_model_file(place):
        raise OptionError(f"{model} is a folder, so its output is one too, and not {place}.")
    return place.resolve() if place.name in ("", "..") or place.is_symlink() else place


def _refuse_both(output: PathLike | None, folder: PathLike | None) -> None:
    if output is not None and folder is not None:
        raise OptionError("Give --output or --output-dir, not both.")


def names_a_model_file(path: PathLike | None) -> bool:
    """Say whether the path ends in the suffix of a model format."""
    return Path(path or "").suffix.lower() in SUFFIXES.values()


def format_of(output: Path) -> str:
    """Return the format that an output's suffix picks."""
    for name, suffix in SUFFIXES.items():
        if output.suffix.lower() == suffix:
            return name
    raise OptionError(
        f"The output {output} must end in one of {', '.join(SUFFIXES.values())}, which "
        "picks its format."
    )


def folder_to_copy(name: str, model: Path, output: PathLike | None) -> Path | None:
    """Return the folder of the model's configs if the output is to be a folder with them too."""
    if names_a_model_file(output):
        return None
    if name.startswith(hub.PREFIX):
        return None if output is None else checkpoints.folder_around(model)
    folder = Path(name).expanduser()
    return folder if folder.is_dir() else None
