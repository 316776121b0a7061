"""Reads YAML that remembers each key's line, and finds the files that it names."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from narrowgauge.data.text_files import MOST_YAML_BYTES, YamlLoader, parse_yaml, read_text
from narrowgauge.errors import DataError, OptionError

_MERGE = "tag:yaml.org,2002:merge"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, order=True)
class Place:
    """A line of a config or of a definitions file."""

    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Section(dict[str, Any]):
    """A YAML mapping that knows each key's place. After a merge, they may be in several files."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, Place] = {}
        self.repeated: dict[str, Place] = {}

    def place_of(self, key: str) -> Place:
        return self.places.get(key, self.place)

    def over(self, base: "Section") -> "Section":
        """Return this section's keys, and those of `base` that it lacks."""
        merged = Section(self.place)
        merged.update(base | self)
        merged.places = base.places | self.places
        merged.repeated = base.repeated | self.repeated
        return merged


class _Loader(YamlLoader):
    """Loads YAML mappings as Sections."""

    def place(self, node: yaml.Node) -> Place:
        return Place(self.file, node.start_mark.line + 1)

    def construct_section(self, node: yaml.MappingNode) -> Iterator[Section]:
        """Build a Section, and note any key that is repeated with another value."""
        section = Section(self.place(node))
        yield section
        for key, value in node.value:
            if key.tag == _MERGE:
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise OptionError(f"{self.place(key)}: a key must be plain text.")
            content = self.construct_object(value, deep=True)
            if key.value in section and section[key.value] != content:
                section.repeated[key.value] = self.place(key)
            section[key.value] = content
            section.places[key.value] = self.place(key)
        for base in self._merged(node):
            for name in base.keys() - section.keys():
                section[name], section.places[name] = base[name], base.place_of(name)

    def _merged(self, node: yaml.MappingNode) -> Iterator[Section]:
        """Yield the sections that a mapping merges in with `<<`."""
        for key, value in node.value:
            if key.tag == _MERGE:
                bases = self.construct_object(value, deep=True)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, Section):
                        raise OptionError(f"{self.place(key)}: << can only merge mappings.")
                    yield base


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_section)


def read_document(file: Path) -> Section:
    """Read a config or a definitions file, with the line of each key for messages."""
    try:
        return _parse(read_text(file, MOST_YAML_BYTES), file)
    except DataError as cause:
        raise OptionError(str(cause)) from cause


@lru_cache(maxsize=4)  # many configs share one long definitions file
def _parse(text: str, file: Path) -> Section:
    content = parse_yaml(text, file, _Loader)
    if not isinstance(content, Section):
        raise OptionError(
            f"{file} is not an Accuracy Checker file: it has no `models` or `datasets` list."
        )
    return content


@dataclass(frozen=True)
class Folders:
    """The folders that a config's data paths may start from, in order."""

    roots: Sequence[Path]
    used: list[Path] = field(default_factory=list)

    def _exact(self, written: str) -> Path | None:
        """Find a path as it is written, under the first root that has it."""
        paths = (root / Path(written).expanduser() for root in self.roots)
        existing = next((path for path in paths if path.exists()), None)
        if existing and existing.is_file():
            self.used.append(existing)
        return existing

    def _missing(self, written: str, place: Place) -> DataError:
        return DataError(
            f"{place}: {self.roots[0] / written} does not exist. "
            "Name the folder that the dataset's paths start from with --source."
        )

    def _instead(self, written: str, existing: Path) -> Path:
        _log.warning("There is no %s, so %s is used.", self.roots[0] / written, existing)
        return existing

    def find(self, written: str, place: Place) -> Path:
        """Find a path as written or, where a root is already inside it, by the rest of it."""
        if path := self._exact(written):
            return path
        parts = () if Path(written).is_absolute() else Path(written).parts
        for start in range(1, len(parts)):
            if path := self._exact(str(Path(*parts[start:]))):
                return self._instead(written, path)
        raise self._missing(written, place)

    def images(self, written: str, names: Sequence[str], place: Place) -> Path:
        """Find the images' folder as written, or else the only one nearby that has these images."""

        def holds(folder: Path) -> bool:
            return any((folder / name).is_file() for name in names)

        path, root = Path(written).expanduser(), self.roots[0]
        exact = [start / path for start in self.roots if (start / path).is_dir()]
        if holder := next(filter(holds, exact), None):
            return holder
        rests = [root.joinpath(*path.parts[start:]) for start in range(len(path.parts))]
        holders = set(filter(holds, {root, *rests, *root.glob("*/")}))
        if len(holders) == 1:
            return self._instead(written, holders.pop())
        if not exact:
            raise self._missing(written, place)
        return exact[0]  # reading it names the images that are missing
