"""Turns a config's sections into typed entries, and collects what is wrong with them."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from narrowgauge.accuracy_checker.document import Place, Section
from narrowgauge.errors import OptionError


def listed(value: Any) -> Any:
    """Parse a list that is written as `(1, 2, 3)`, as `1,2,3`, or as one bare value."""
    if isinstance(value, str):
        return [part.strip() for part in value.strip("()[] ").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


Numbers = Annotated[tuple[float, ...], BeforeValidator(listed), Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Entry(BaseModel):
    """A launcher, adapter, converter, step or metric. Its fields are the parameters it supports."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    _place: Place = PrivateAttr()

    @property
    def place(self) -> Place:
        return self._place


class Sized(Entry):
    """An entry that may give a size, as `size` or as `dst_height` and `dst_width`."""

    size: PositiveInt | None = None
    dst_height: PositiveInt | None = None
    dst_width: PositiveInt | None = None

    @model_validator(mode="after")
    def _both_sides(self) -> Self:
        if self.size is None and (self.dst_height is None) != (self.dst_width is None):
            raise ValueError("give dst_height and dst_width together, or size")
        return self

    @property
    def target(self) -> tuple[int, int] | None:
        """Return the height and width, if they are given."""
        if self.size:
            return self.size, self.size
        return (self.dst_height, self.dst_width) if self.dst_height and self.dst_width else None


class AlwaysSized(Sized):
    """An entry that must give a size."""

    @model_validator(mode="after")
    def _has_size(self) -> Self:
        if self.target is None:
            raise ValueError("give size, or dst_height and dst_width")
        return self

    @property
    def sides(self) -> tuple[int, int]:
        assert self.target is not None
        return self.target


E = TypeVar("E", bound=Entry)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Suggest a close spelling for an unknown name, or else list all the known ones."""
    names = sorted(known)
    if close := difflib.get_close_matches(name.lower(), names, 1, 0.85):
        return f"Did you mean {close[0]}?"
    return f"Supported: {', '.join(names)}." if names else "It takes none."


class Parser:
    """Parses entries. Each method returns None, or leaves an item out, after noting a problem."""

    def __init__(self) -> None:
        self.problems: set[tuple[Place, str]] = set()

    def note(self, place: Place, problem: str) -> None:
        self.problems.add((place, problem))

    def finish(self) -> None:
        """Raise one error that lists every problem noted, if there are any."""
        lines = [f"{place}: {problem}" for place, problem in sorted(self.problems)]
        if len(lines) > 1:
            lines.insert(0, f"{len(lines)} things in the config cannot be used:")
        if lines:
            raise OptionError("\n  ".join(lines))

    def sections(self, parent: Section, key: str, required: bool = False) -> list[Section]:
        """Return the list of sections under a key."""
        items = parent.get(key) or []
        if not isinstance(items, list) or not all(isinstance(item, Section) for item in items):
            self.note(parent.place_of(key), f"`{key}` must be a list of `- key: value` entries.")
            return []
        if required and not items:
            self.note(parent.place_of(key), f"`{key}` is missing or empty.")
        return items

    def only_keys(self, section: Section, known: Iterable[str], owner: str) -> None:
        """Note each key that is unknown or repeated."""
        for key in section.keys() - set(known):
            hint = suggestion(key, known)
            self.note(section.place_of(key), f"{owner} does not support `{key}`. {hint}")
        self._repeats(section)

    def build(self, kind: type[E], section: Section, owner: str, skip: Iterable[str]) -> E | None:
        """Validate a section as an entry of this kind, without the keys in `skip`."""
        self._repeats(section)
        try:
            entry = kind.model_validate({key: section[key] for key in section.keys() - set(skip)})
        except ValidationError as error:
            for detail in error.errors():
                key = str(detail["loc"][0]) if detail["loc"] else ""
                self.note(section.place_of(key), _explain(detail, kind, owner))
            return None
        entry._place = section.place
        return entry

    def typed(
        self,
        table: Mapping[str, type[E]],
        section: Section,
        what: str,
        key: str = "type",
        skip: Iterable[str] = (),
    ) -> E | None:
        """Parse a section as the kind of entry that its `key` names in the table."""
        name = section.get(key)
        if not isinstance(name, str):
            self.note(section.place_of(key), f"the {what} needs a name in `{key}`.")
            return None
        if name not in table:
            hint = suggestion(name, table)
            self.note(section.place_of(key), f"the {what} `{name}` is not supported. {hint}")
            return None
        kind = table[name]
        skip = skip if key in kind.model_fields else (key, *skip)
        return self.build(kind, section, f"the {what} `{name}`", skip)

    def child(
        self, table: Mapping[str, type[E]], parent: Section, key: str, what: str, by: str = "type"
    ) -> E | None:
        """Parse the entry under `key`, which may be just its name."""
        section = parent[key]
        if not isinstance(section, Section):
            section = Section(parent.place_of(key))
            section[by] = parent[key]
        return self.typed(table, section, what, by)

    def for_each(
        self, table: Mapping[str, type[E]], parent: Section, key: str, what: str
    ) -> tuple[E, ...]:
        """Parse each entry of the list under `key`."""
        entries = (self.typed(table, section, what) for section in self.sections(parent, key))
        return tuple(entry for entry in entries if entry is not None)

    def _repeats(self, section: Section) -> None:
        for key, place in section.repeated.items():
            self.note(place, f"`{key}` is given twice, with different values. Keep one.")


def _explain(detail: ErrorDetails, kind: type[Entry], owner: str) -> str:
    """Put one of pydantic's validation errors into the config's own terms."""
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "extra_forbidden":
        hint = suggestion(key, kind.model_fields) if len(detail["loc"]) == 1 else ""
        return f"{owner} does not support `{key}`. {hint}".strip()
    if detail["type"] == "missing":
        return f"{owner} needs `{key}`."
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not key:
        return f"{owner}: {reason}."
    return f"{owner} cannot use `{key}: {str(detail['input'])[:60]}`: {reason}."
