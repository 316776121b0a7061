"""Flags that several commands share: from the declared options, or for the command line alone."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from typing import Annotated, Any, TypeVar

import typer

from narrowgauge.options.base import Flag, Options, flag_of

Function = TypeVar("Function", bound=Callable[..., None])

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def option(*names: str, help: str, panel: str | None = None, **more: Any) -> Any:
    """Declare a flag whose long names take underscores as well as hyphens."""
    underscored = [f"--{name[2:].replace('-', '_')}" for name in names if name.startswith("--")]
    spellings = dict.fromkeys([*names, *underscored])
    return typer.Option(*spellings, help=help, rich_help_panel=panel, **more)


def with_flags(*groups: Callable[..., object]) -> Callable[[Function], Function]:
    """Give a command the flags of each group, which it receives as `**keywords`.

    A group is an options class, or a function whose signature declares flags for the command line
    alone. The first to declare a parameter wins, so a command can give a flag other spellings.
    """

    def extend(command: Function) -> Function:
        parameters: dict[str, inspect.Parameter] = {}
        sources: tuple[Callable[..., object], ...] = (command, *groups)
        for source in sources:
            for parameter in _parameters(source):
                parameters.setdefault(parameter.name, parameter.replace(kind=_KEYWORD))
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: own.annotation for name, own in parameters.items()}
        return command

    return extend


def _parameters(group: Callable[..., object]) -> Iterator[inspect.Parameter]:
    if not (isinstance(group, type) and issubclass(group, Options)):
        own = inspect.signature(group).parameters.values()
        yield from (parameter for parameter in own if parameter.kind is not parameter.VAR_KEYWORD)
        return
    defaults = {field.name: field.default for field in fields(group)}
    for declaring in group.__mro__:
        heading = vars(declaring).get("HEADING", Options.HEADING)
        for name, hint in inspect.get_annotations(declaring).items():
            for flag in getattr(hint, "__metadata__", ()):
                yield _parameter(name, flag, defaults[name], heading)


def _parameter(name: str, flag: Flag, default: object, heading: str) -> inspect.Parameter:
    has_name = any(spelling.startswith("--") for spelling in flag.spellings)
    spellings = flag.spellings if has_name else (flag_of(name), *flag.spellings)
    shown = option(
        *spellings,
        help=flag.help,
        panel=heading,
        metavar=flag.metavar or None,
        show_default=flag.kind is not bool,
    )
    return inspect.Parameter(
        name,
        _KEYWORD,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[flag.kind | None, shown],
    )


Model = Annotated[str, typer.Argument(help="A model file, or hf://owner/repo/path/to/file.")]
Json = Annotated[bool, option("--json", help="Print one JSON document and nothing else.")]
Progress = Annotated[str, option("--progress", help="auto, bar, print or none.")]
ReportFile = Annotated[
    str | None,
    option(
        "--report",
        metavar="FILE",
        help="Also write a report: FILE.html, one page that opens offline, or FILE.md.",
        panel="Report",
    ),
]
Force = Annotated[
    bool, option("--force", help="Replace an output that narrowgauge did not write for this model.")
]


def progress_flag(progress: Progress = "auto") -> None:
    """Show progress by default, which a call from Python does not."""
