"""Where a calibration's files go."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.files import (
    PathLike,
    bytes_in_folder,
    check_output,
    check_output_folder,
    staged,
    staged_folder,
)
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.formats.folder import companions_among, copy_companions, names_in
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.source import Source


def output_for(model: Path, format: str, output: PathLike | None, folder: PathLike | None) -> Path:
    """The path that --output or --output-dir asks for, or else `<stem>_i8` here."""
    _refuse_both(output, folder)
    if folder is not None and Path(folder).suffix.lower() in SUFFIXES.values():
        output = folder  # to most people, -o names a file
    if output is not None:
        return Path(output).expanduser()
    return Path(folder or "").expanduser() / f"{model.stem}_i8{SUFFIXES[format]}"


def folder_for(model: str, output: PathLike | None, folder: PathLike | None) -> Path:
    """The same for a model that is a folder."""
    _refuse_both(output, folder)
    original = Path(model).expanduser().resolve()
    if folder is None and Path.cwd().is_relative_to(original):
        folder = original.parent
    stem = original.name.partition("@")[0]
    place = Path(Path(folder or "") / f"{stem}_i8" if output is None else output).expanduser()
    if place.suffix.lower() in SUFFIXES.values():
        raise OptionError(f"{model} is a folder, so its output is one too, and not {place}.")
    return place.resolve() if place.name in ("", "..") else place


def _refuse_both(output: PathLike | None, folder: PathLike | None) -> None:
    if output is not None and folder is not None:
        raise OptionError("Give --output or --output-dir, not both.")


def check_folder(
    output: Path, original: Path, names: Collection[str], inputs: Iterable[Path]
) -> None:
    """Every export has the same file names, so another model's is told by its config."""
    check_output_folder(output, names, [original, *inputs])
    config = output / "config.json"
    is_other = config.is_file() and config.read_bytes() != (original / config.name).read_bytes()
    if is_other and not plan_beside(output).exists():
        raise OptionError(f"The output folder {output} holds another model. Name a new folder.")


def plan_beside(folder: Path) -> Path:
    """Not inside it, so that the folder holds just what the original does."""
    return folder.with_name(f"{folder.name}.plan.json")


def format_of(output: Path) -> str:
    """The format that an output's suffix picks."""
    for name, suffix in SUFFIXES.items():
        if output.suffix.lower() == suffix:
            return name
    raise OptionError(
        f"The output {output} must end in one of {', '.join(SUFFIXES.values())}, which "
        "picks its format."
    )


def size_of(model: Path) -> int:
    """With its weights, for a model that is alone in its folder."""
    return bytes_in_folder(model.parent)


def is_whole_folder(model: object, output: PathLike | None) -> bool:
    """Whether the folder of one model is to come out as a folder, with its configs."""
    is_folder = isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir()
    return is_folder and Path(output or "").suffix.lower() not in SUFFIXES.values()


@dataclass(frozen=True)
class Destination:
    model: Path
    inputs: tuple[Path, ...]
    original: Path | None = None
    """A folder whose other files go with the model, into a folder of its own."""

    @classmethod
    def checked(
        cls, model: Path, inputs: Iterable[Path], original: Path | None = None
    ) -> "Destination":
        found = cls(model, tuple(inputs), original)
        if original:
            check_folder(model.parent, original, names_in(original), found.inputs)
        weights = [model.with_suffix(".bin")] if model.suffix.lower() == ".xml" else []
        for file in (model, found.plan, *weights):
            check_output(file, found.inputs)
        return found

    @property
    def plan(self) -> Path:
        if self.original:
            return plan_beside(self.model.parent)
        return self.model.with_name(f"{self.model.stem}.plan.json")

    def marked(self, word: str, folder: Path | None = None) -> "Destination":
        place = self.model.parent if self.original else self.model.with_suffix("")
        name = f"{place.name}.{word}{self.model.suffix}"
        return Destination((folder or place.parent) / name, self.inputs)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield where to write the model. It takes its place, whole, on success."""
        if not self.original:
            with staged(self.model, self.inputs) as path:
                yield path
            return
        with staged_folder(self.model.parent) as folder:
            yield folder / self.model.name
            copy_companions(self.original, companions_among(names_in(self.original)), folder)

    def write(
        self, source: Source, plan: Plan, check: Callable[[Path], None] = lambda path: None
    ) -> int:
        """Write the model and its Plan, both or neither, and give the model's size.

        `check` gets the model before it takes its place, and may raise to keep it from there.
        """
        with self.staged() as path:
            source.write(plan, path)
            size = size_of(path)
            check(path)
            replace(self, model=path).plan.write_text(plan.model_dump_json(), encoding="utf-8")
        return size
