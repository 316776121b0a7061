"""How an option is declared: as a field of a frozen dataclass, with its flag beside it.

The keywords of each function and the flags of each command are both made from these fields.
This module and the declarations import nothing heavy, so that `--help` is quick.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self


class Flag:
    """An option on the command line. It is named after its field, unless `spellings` has a name."""

    def __init__(self, help: str, metavar: str = "", *spellings: str, kind: Any = str) -> None:
        self.help, self.metavar, self.spellings, self.kind = help, metavar, spellings, kind


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """A group of options. A command's options inherit from every group that it takes."""

    HEADING: ClassVar[str] = "Options"
    """The section of `--help` that lists the flags which this very class declares."""

    def __post_init__(self) -> None:
        """Refuse values that cannot be right, before any work starts."""

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, by name."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in pairs if _differs(value, field.default)}

    @classmethod
    def among(cls, options: "Options", **changes: Any) -> Self:
        """Return this group's share of other options, with some of them changed."""
        own = {field.name for field in fields(cls)}
        return cls(**{key: value for key, value in options.given().items() if key in own} | changes)


def flag_of(name: str) -> str:
    """Return the flag for a keyword, for a message."""
    return f"--{name.replace('_', '-')}"


def _differs(value: Any, default: Any) -> bool:
    if value is None or (isinstance(value, list | tuple) and not value):
        return False
    if value is False and default is None:
        return False
    return not (isinstance(value, str | int | float) and value == default)
