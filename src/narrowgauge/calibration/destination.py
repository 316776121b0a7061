"""Where a calibration's files go."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, check_output, staged
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.source import Source


def output_for(model: Path, format: str, output: PathLike | None, folder: PathLike | None) -> Path:
    """The path that --output or --output-dir asks for, or else `<stem>_i8` here."""
    if output is not None and folder is not None:
        raise OptionError("Give --output or --output-dir, not both.")
    if folder is not None and Path(folder).suffix.lower() in SUFFIXES.values():
        output = folder  # to most people, -o names a file
    if output is not None:
        return Path(output).expanduser()
    return Path(folder or "").expanduser() / f"{model.stem}_i8{SUFFIXES[format]}"


def folder_for(model: str, output: PathLike | None, folder: PathLike | None) -> Path:
    """The same for a model that is a folder."""
    if output is not None and folder is not None:
        raise OptionError("Give --output or --output-dir, not both.")
    stem = Path(model).expanduser().resolve().name.partition("@")[0]
    place = Path(Path(folder or "") / f"{stem}_i8" if output is None else output).expanduser()
    if place.suffix.lower() in SUFFIXES.values():
        raise OptionError(f"{model} is a folder, so its output is one too, and not {place}.")
    return place.resolve() if place.name in ("", "..") else place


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
    return sum(file.stat().st_size for file in model.parent.iterdir())


@dataclass(frozen=True)
class Destination:
    model: Path
    inputs: tuple[Path, ...]

    @classmethod
    def checked(cls, model: Path, inputs: Iterable[Path]) -> "Destination":
        found = cls(model, tuple(inputs))
        weights = [model.with_suffix(".bin")] if model.suffix.lower() == ".xml" else []
        for file in (model, found.plan, *weights):
            check_output(file, found.inputs)
        return found

    @property
    def plan(self) -> Path:
        return self.model.with_name(f"{self.model.stem}.plan.json")

    def marked(self, word: str, folder: Path | None = None) -> "Destination":
        name = f"{self.model.stem}.{word}{self.model.suffix}"
        return Destination((folder or self.model.parent) / name, self.inputs)

    def write(
        self, source: Source, plan: Plan, check: Callable[[Path], None] = lambda path: None
    ) -> int:
        """Write the model and its Plan, both or neither, and give the model's size.

        `check` gets the model before it takes its place, and may raise to keep it from there.
        """
        with staged(self.model, self.inputs) as path:
            source.write(plan, path)
            size = size_of(path)
            check(path)
            path.with_name(self.plan.name).write_text(plan.model_dump_json(), encoding="utf-8")
        return size
